import re
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

import httpx
import numpy as np
import pydicom
import torch
from PIL import Image
from safetensors.torch import load_file
from scipy.ndimage import gaussian_filter

from lookalike.config.plan import resolve_length, resolve_model
from lookalike.config.request import make_request
from lookalike.config.rules import DataSummary
from lookalike.data.reading import read_dataset
from lookalike.data.settings import DataSettings
from lookalike.networks.building import build_network
from lookalike.networks.devices import Runtime
from lookalike.storage.run_folder import RunFolder

ROOT = Path(__file__).parents[1]
DICOM_FILES = Path(pydicom.__file__).parent / "data/test_files"


def block(page, language):
    return re.search(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.DOTALL)[1]


def touch(root, *names):
    files = [root / name for name in names]
    for folder in {file.parent for file in files}:
        folder.mkdir(parents=True, exist_ok=True)
    for file in files:
        file.touch()


def read(source, **options):
    return read_dataset(DataSettings(source=str(source), **options))


def listing(dataset):
    return [(sample.path.name, sample.label, sample.group or sample.split) for sample in dataset.cases]


def scene(seed, size=(96, 72)):
    """A picture with shapes at several scales, as a photograph has."""
    rng = np.random.default_rng(seed)
    layers = [sigma * gaussian_filter(rng.normal(size=(*size[::-1], 3)), (sigma, sigma, 1)) for sigma in (1, 3, 9)]
    return Image.fromarray((128 + 110 * sum(layers)).clip(0, 255).astype(np.uint8))


def write_dicom(path, pixels, colours="MONOCHROME2", **tags):
    file = pydicom.Dataset()
    file.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    file.set_pixel_data(pixels, colours, 8 * pixels.itemsize)
    file.update(tags)
    path.parent.mkdir(parents=True, exist_ok=True)
    file.save_as(path, enforce_file_format=True)
    return path


SPLITTING = {"budget.rounds": 8, "schedule.patience": 1, "schedule.threshold": 0.3, "schedule.recovery_rounds": 0}


def as_flags(settings):
    return [item for key, value in settings.items() for item in ("--set", f"{key}={str(value).lower()}")]


def stalled(validate):
    """Validation NMI never rises, so that the plateau rule must fire."""

    def stalling(*arguments):
        metrics, chosen = validate(*arguments)
        return metrics | {"nmi": 0.5}, chosen

    return stalling


def weights(run):
    return load_file(run / "model/weights.safetensors")


def history(run):
    return list(map(asdict, RunFolder(run).read_manifest().history))


def torchrun(processes, *arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", processes]
    address = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    return subprocess.run(
        list(map(str, [*launcher, *address, *arguments])), capture_output=True, text=True, timeout=300
    )


@contextmanager
def serving(command, **options):
    """Yields the printed address, with its token, of a server that runs in a process of its own."""
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options) as server:
        try:
            said = []
            for line in server.stderr:
                said.append(line)
                if found := re.search(r"http://127\S+", line):
                    break
            else:
                raise AssertionError("".join(said))
            yield found[0]
        finally:
            server.terminate()


def client_at(address):
    """For an address that `serving` gave."""
    base, _, token = address.partition("?token=")
    return httpx.Client(base_url=base, headers={"authorization": f"Bearer {token}"}, timeout=60, trust_env=False)


def summary(classes="ab", train=100, val=10, side=300):
    return DataSummary(train, val, 0, list(classes), np.full((train + val, 2), side))


def planned(overrides, data=None):
    """The plan for a CPU."""
    request = make_request({"data": {"source": "."}, "budget": {"steps": 1}} | overrides)
    data, runtime = data or summary(), Runtime(torch.device("cpu"), "float32")
    plan = resolve_model(request, data, runtime)
    return resolve_length(plan, plan.networks(), data, runtime, seconds_spent=0, evaluates=False, uncached_share=1)


def network_for(overrides, classes="ab"):
    plan = planned(overrides, summary(classes))
    return build_network(plan.network, plan.find_backbone().weights)
