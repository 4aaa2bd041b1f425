import gc
import json
import os
import shutil
from dataclasses import dataclass
from multiprocessing import forkserver
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, stalled
from threadpoolctl import threadpool_limits
from volumes import write_studies

import lookalike
from lookalike.api import opening
from lookalike.cli import main
from lookalike.data.synthetic import generate
from lookalike.inference.graph import RECORD_FILE
from lookalike.networks.opening import graph_in
from lookalike.segment.maps import AttentionMaps
from lookalike.segment.sam import Sam
from lookalike.segment.simple import otsu
from lookalike.segment.unet import stretched
from lookalike.training import trainer


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch, threadpool_limits(1):
        patch.setenv("LOOKALIKE_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("LOOKALIKE_PATIENT_KEY", "a key for tests")
        # The networks here are so small that a second thread only costs time.
        patch.setenv("OMP_NUM_THREADS", "1")
        torch.set_num_threads(1)
        # Otherwise each full collection walks through all that PyTorch and transformers have defined.
        gc.freeze()
        patch.setenv("PYTHONPATH", str(ROOT / "tests/startup"), prepend=os.pathsep)
        # Waiting for the disk guards only against a power cut. What a killed process wrote is kept without it.
        patch.setattr(os, "fsync", lambda file: None)
        yield


@pytest.fixture(scope="session", autouse=True)
def preloaded_forks():
    """All tests share one fork server, which the first of them to need it starts. With the shorter list of modules that
    `compare` gives it, each forked process would import for longer than it trains."""
    training = ["lookalike.api.training", "lookalike.cli", "sklearn.cluster", "sklearn.linear_model"]
    forkserver.set_forkserver_preload([*training, "httpx", "pytest"])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(forkserver, "set_forkserver_preload", lambda names: None)
        yield


@pytest.fixture(scope="session", autouse=True)
def no_new_graphs():
    """Tracing a tiny model takes as long as training it. So a model runs in PyTorch unless it has a graph already, as
    `finished_run` and its copies do, or unless the test asks for `new_graphs`."""

    def graph_if_stored(folder, *arguments):
        return graph_in(folder, *arguments) if (folder / RECORD_FILE).exists() else None

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(opening, "graph_in", graph_if_stored)
        yield


@pytest.fixture
def new_graphs(monkeypatch):
    monkeypatch.setattr(opening, "graph_in", graph_in)


@pytest.fixture(scope="session")
def table(tmp_path_factory):
    """120 generated images: 60 groups of two, in four classes."""
    return generate(tmp_path_factory.mktemp("data") / "cases", cases=60)


@pytest.fixture(scope="session")
def tiny_dinov2(tmp_path_factory):
    """A folder of random weights in the published format."""
    from transformers import Dinov2Config, Dinov2Model

    folder = tmp_path_factory.mktemp("weights") / "tiny-dinov2"
    torch.manual_seed(0)
    config = Dinov2Config(hidden_size=32, num_hidden_layers=3, num_attention_heads=2, image_size=56, patch_size=14)
    Dinov2Model(config).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def quick(tiny_dinov2):
    """Options of `lookalike.train` for a training that takes about a second."""
    return {"backbone": str(tiny_dinov2), "image_size": "42x56", "steps": 12, "dim": 32}


@pytest.fixture(scope="session")
def quick_flags(quick):
    return [item for key, value in quick.items() for item in (f"--{key.replace('_', '-')}", str(value))]


@pytest.fixture(scope="session")
def finished_run(table, quick_flags, tmp_path_factory):
    """Shared, so copy it before changing it."""
    out = tmp_path_factory.mktemp("runs") / "run"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(opening, "graph_in", graph_in)
        main(["run", str(table), "-o", str(out), "--subspaces", "2", "--set", "fall_back=false", *quick_flags])
    return out


@pytest.fixture(scope="session")
def studies_run(quick, tmp_path_factory):
    """A model of studies with two sequences, seen in three planes. The studies lie beside the run."""
    folder, settings = tmp_path_factory.mktemp("studies"), {"fall_back": False, "views": {"sections": 2}}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("lookalike.report.page.report_plots", lambda *_: {})
        options = quick | {"image_size": 28, "steps": 4, "settings": settings}
        return lookalike.run(write_studies(folder / "studies"), folder / "run", **options).path


@pytest.fixture(scope="session")
def masks(table):
    return table.parent / "masks"


@pytest.fixture(scope="session")
def segmented_run(finished_run, masks, tmp_path_factory):
    """Shared too. The tiny model's attention is random, so darkness stands in for it."""

    def darkness(self, images, labels):
        return stretched(-torch.tensor(np.array([image.convert("L").resize((24, 18)) for image in images])).float())

    run = shutil.copytree(finished_run, tmp_path_factory.mktemp("runs") / "segmented")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(AttentionMaps, "__call__", darkness)
        lookalike.load(run).segment.train(masks, steps=60, encoder="none", settings={"width": 4, "rate": 0.02})
    return run


@pytest.fixture
def stand_in_for_sam(monkeypatch):
    """SAM is a download. This marks the darker part of a box, and a small square at each click."""

    def outline(self, grey, prompt):
        left, top, right, bottom = (round(128 * edge) for edge in prompt.box or (0, 0, 0, 0))
        logits, inside = np.full((128, 128), -8.0), grey[top:bottom, left:right]
        if inside.size:
            logits[top:bottom, left:right] = np.where(inside <= otsu(inside), 8, -8)
        for x, y, is_inside in prompt.clicks:
            logits[round(128 * y) - 4 :, round(128 * x) - 4 :][:8, :8] = 8 if is_inside else -8
        return logits

    monkeypatch.setattr(Sam, "__init__", lambda self, device: None)
    monkeypatch.setattr(Sam, "embed", lambda self, image: np.asarray(image.convert("L").resize((128, 128))))
    monkeypatch.setattr(Sam, "outline", outline)


@pytest.fixture
def stalling_validation(monkeypatch):
    monkeypatch.setattr(trainer, "validate", stalled(trainer.validate))


@pytest.fixture
def undrawn_plots(monkeypatch):
    """Drawing a report's plots takes longer than all else in a tiny run."""
    for page in ("page", "masks", "comparison"):
        monkeypatch.setattr(f"lookalike.report.{page}.publish", lambda plot, stem: "")


@pytest.fixture
def no_plots(monkeypatch):
    """Not even built, as suits data that other tests plot."""
    monkeypatch.setattr("lookalike.report.page.report_plots", lambda *_: {})


@pytest.fixture
def own_run(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "run")


@pytest.fixture(scope="session")
def pictures(table):
    return sorted((table.parent / "images").iterdir())


@pytest.fixture
def real_data():
    if not os.environ.get("LOOKALIKE_DATA"):
        pytest.skip("LOOKALIKE_DATA is not set")
    return Path(os.environ["LOOKALIKE_DATA"]).resolve()


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)

    def refused(self, *words):
        assert self.code == 2, self.err
        message = self.err[self.err.index("Error") :]
        for word in words:
            assert word in message
        assert "Traceback" not in self.err


@pytest.fixture
def command(capfd):
    def call(*arguments):
        capfd.readouterr()
        try:
            main([str(argument) for argument in arguments])
            code = 0
        except SystemExit as stop:
            code = stop.code
        return Outcome(code, *capfd.readouterr())

    return call
