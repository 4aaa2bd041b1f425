"""The commands that the GPU benchmark runs, and how each command's results become rows of the table."""

import json
import re
import sys
import tomllib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from lookalike.data.synthetic import generate
from lookalike.storage.atomic import atomic_path

_ROOT = Path(__file__).absolute().parents[2]
_TESTS = _ROOT / "tests/training/test_cuda.py"
# The data set and the backbone of each run.
_RUNS = {
    "default": ("ham10000", "dinov2-small"),
    "adsl": ("ham10000", "resnet50.tv_in1k"),
    "a-grouping": ("birds", "resnet50.tv_in1k"),
    "diva": ("birds", "resnet50.tv_in1k"),
}
PARTS = ("tests", "speed", *_RUNS)
_DATA = {
    "ham10000": ("ham10000/metadata.csv", "--label", "dx", "--group", "lesion_id"),
    "birds": ("birds", "--unseen-classes"),
}
# For random weights: timm's model of the same shape, and a tiny one.
_STAND_INS = {"dinov2-small": ("vit_small_patch14_dinov2", "test_vit"), "resnet50.tv_in1k": ("resnet50", "test_resnet")}
_METRICS = {"recall_at_1": "R@1", "balanced_recall_at_1": "balanced R@1", "map_at_r": "MAP@R", "nmi": "NMI"}


@dataclass(frozen=True)
class Piece:
    name: str
    command: list
    read: Callable[[str], list]
    """From what it printed to rows of a title and a result."""
    resumes: bool = False


def pieces_of(options):
    parts, pieces = options.parts or PARTS, []
    if "tests" in parts:
        for name in re.findall(r"^def (test_\w+)", _TESTS.read_text(encoding="utf-8"), re.MULTILINE):
            command = [sys.executable, "-m", "pytest", "-q", "--color=no", f"{_TESTS}::{name}"]
            pieces.append(Piece(name, command, partial(_test_rows, name)))
    if "speed" in parts:
        repeats = "1" if options.smoke else "2"
        command = [sys.executable, _ROOT / "benchmarks/speed", "training", "--repeats", repeats]
        pieces.append(Piece("speed", command, _speed_rows))
    return pieces + [_run(name, options) for name in _RUNS if name in parts]


def _run(name, options):
    (data, backbone), out = _RUNS[name], options.out / "runs" / name
    source = [options.data / _DATA[data][0], *_DATA[data][1:]] if options.data else [_generated(options)]
    weights = options.weights / backbone if options.weights else _random_weights(backbone, options)
    flags = [] if name == "default" else ["--method", name, "--recipe", "paper"]
    if options.smoke:
        flags += ["--steps", "6", "--image-size", "32"]
    elif options.epochs and name != "default":
        flags += ["--epochs", str(options.epochs)]
    command = [sys.executable, "-m", "lookalike", "run", *source, "-o", out, "--backbone", weights, *flags, "--resume"]
    title = f"`{name}` on {f'`{data}`' if options.data else 'generated images'}"
    return Piece(name, command, partial(_run_rows, title, out), resumes=True)


def _generated(options):
    return generate(options.out / "generated", cases=60 if options.smoke else 1000)


def _random_weights(backbone, options):
    """In a folder, so that they are frozen and cached as published ones are."""
    import timm

    from lookalike.networks.devices import seeded

    if not (folder := options.out / "weights" / backbone).exists():
        with atomic_path(folder) as temporary, seeded(0, "weights"):
            model = timm.create_model(_STAND_INS[backbone][options.smoke])
            timm.models.save_for_hf(model, temporary, safe_serialization=True)
    return folder


def _test_rows(name, printed):
    """pytest's own counts, so that a skipped test does not read as passed."""
    return [[name.removeprefix("test_").replace("_", " "), printed.splitlines()[-1].partition(" in ")[0]]]


def _speed_rows(printed):
    found = re.findall(r"^(.*(?:images/s|lookalike against.*)): (\d.*)$", printed, re.MULTILINE)
    return [[f"ResNet-50: {title}", value] for title, value in found]


def _run_rows(title, run, printed):
    metrics, facts = (json.loads((run / name).read_bytes()) for name in ("metrics.json", "lookalike-run.json"))
    config, history = tomllib.loads((run / "config.toml").read_text(encoding="utf-8")), facts["history"]
    steps, seconds = (sum(past[key] for past in history) for key in ("steps", "step_seconds"))
    speed = steps * config["batch"]["classes"] * config["batch"]["per_class"] / seconds
    scores = ", ".join(f"{shown} {100 * metrics[key]:.1f}" for key, shown in _METRICS.items())
    size, precision = " × ".join(map(str, config["views"]["image_size"])), config["hardware"]["precision"]
    work = f"{steps:,} steps at {size} in {precision}, {speed:,.0f} images/s, {facts['seconds'] / 60:.1f} minutes"
    return [[title, f"{scores}; K = {len(history[-1]['sizes'])}; {work}"]]
