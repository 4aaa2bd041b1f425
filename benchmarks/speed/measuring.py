"""Running each contestant in a fresh process, in turns, and printing the spread."""

import multiprocessing
import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import astuple, dataclass
from typing import Any

GALLERY_SIZES = (300, 20_000)
# With a named backbone no learner is added, so every release trains the same network.
BRIEFLY = ("--backbone", "facebook/dinov2-small", "--image-size", "126x154", "--steps", 20)


@dataclass(frozen=True)
class Measured:
    value: Any
    gigabytes: float


def apart(function, *arguments):
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as process:
        return process.submit(_measured, function, *arguments).result()


def _measured(function, *arguments):
    return Measured(function(*arguments), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6)


def in_turns(contestants, repeats):
    """`contestants` maps a name to a function and its arguments. Turns share any drift of the machine among all."""
    results = {name: [] for name in contestants}
    for _ in range(repeats):
        for name, call in contestants.items():
            results[name].append(apart(*call))
    return results


def report(title, values):
    spread = f" ({min(values):.4g} to {max(values):.4g}, n = {len(values)})" if len(values) > 1 else ""
    print(f"{title}: {statistics.median(values):.4g}{spread}", flush=True)


def ratios(first, second):
    return [one.value / other.value for one, other in zip(first, second, strict=True)]


@dataclass(frozen=True)
class Usage:
    seconds: float
    cpu_seconds: float
    gigabytes: float


def python(*arguments, **environment):
    """Run Python as a whole process, and return what it used."""
    started, command = time.perf_counter(), [sys.executable, *map(str, arguments)]
    with tempfile.TemporaryFile("w+") as errors:
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=errors, env=os.environ | environment)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            errors.seek(0)
            raise SystemExit(f"This failed: {' '.join(command)}\n{errors.read()[-2000:]}")
    return Usage(time.perf_counter() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1e6)


def command(*arguments, **environment):
    return python("-m", "lookalike", *arguments, **environment)


def report_usage(title, usages):
    seconds, cpu_seconds, gigabytes = map(statistics.median, zip(*map(astuple, usages), strict=True))
    print(f"{title}: {seconds:.2f} s, {cpu_seconds:.2f} s of CPU, {gigabytes:.2f} GB", flush=True)


def run_to_use(options, work):
    """Return a copy of `--run` that has its graph, or else a run that is briefly trained on busi."""
    if options.run:
        shutil.copytree(options.run, work / "run", ignore=shutil.ignore_patterns("caches.json", "checkpoint.*"))
        command("predict", work / "run", min((options.data / "ham10000/images").iterdir()))
    else:
        command("run", options.data / "busi.csv", "-o", work / "run", *BRIEFLY)
    return work / "run"


def with_gallery_of(size, run, work):
    """Return a copy of the run whose gallery is cut, or filled up with noisy copies, to `size` cases, and one case."""
    return apart(_with_gallery_of, size, run, work / f"gallery-{size}").value


def _with_gallery_of(size, run, folder):
    from large_page import fill

    from lookalike.api.opening import open_encoder
    from lookalike.gallery.store import Gallery
    from lookalike.storage.run_folder import RunFolder

    copy, identity = RunFolder(shutil.copytree(run, folder)), open_encoder(run, "cpu").identity
    shutil.rmtree(copy.gallery)
    cases = (whole := Gallery(RunFolder(run).gallery, identity)).cases()[:size]
    encoded, previews = whole.contents([case.id for case in cases])
    Gallery.open_or_create(copy.gallery, identity, encoded).put(cases, encoded, previews, are_new=True)
    for file in whole.folder.glob("*.safetensors"):
        shutil.copy(file, copy.gallery)
    fill(copy, size)
    return folder, cases[0]


def folder_of_images(options, work, count):
    """Return a folder with links to the first `count` images of ham10000, or to `--most-images` if that is fewer."""
    (folder := work / f"images-{count}").mkdir()
    for image in sorted((options.data / "ham10000/images").iterdir())[: min(count, options.most_images)]:
        (folder / image.name).symlink_to(image.resolve())
    return folder
