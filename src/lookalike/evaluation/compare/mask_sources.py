"""The rows of ADSL's table VI, and how each gets its maps."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from lookalike.data.patients import with_known_groups
from lookalike.data.split_file import read_split
from lookalike.errors import LookalikeError
from lookalike.evaluation.compare.code import code_digest
from lookalike.models.backbones.sources import locate
from lookalike.models.saving import load_network
from lookalike.planning.config import read_config
from lookalike.planning.options import JobOptions, TrainOptions
from lookalike.planning.segmenter import SegmentSettings
from lookalike.segment.attention import AttentionMaps
from lookalike.segment.baselines.arl import Arl
from lookalike.segment.baselines.classifiers import Baseline, GatedClassifier, GradCam
from lookalike.segment.baselines.edam import Edam
from lookalike.segment.baselines.training import train_baseline
from lookalike.segment.proxies import MapSource
from lookalike.segment.setup import SegmenterSetup
from lookalike.settings import Table, flatten, updated
from lookalike.storage.run_folder import RunFolder

_BASELINES: dict[str, tuple[str, type[Baseline]]] = {
    "attention": ("Attention", GatedClassifier),
    "grad-cam": ("Grad-CAM", GradCam),
    "arl": ("ARL", Arl),
    "edam": ("EDAM", Edam),
}
_METHODS = {"adsl": "ADSL", "a-grouping": "A-grouping"}
Train = Callable[[None, Path, TrainOptions, Table], RunFolder]
"""The `train` command."""
SOURCES = [*_BASELINES, *_METHODS, "supervised"]


@dataclass(frozen=True)
class Row:
    title: str
    make: Callable[[], MapSource] | None
    """None for the upper bound, which has true masks in place of maps."""


def checked_sources(names: Sequence[str]) -> list[str]:
    if unknown := [name for name in names if name not in SOURCES]:
        raise LookalikeError(f"Unknown source {unknown[0]!r}. Choose from: {', '.join(SOURCES)}.")
    return list(names) or SOURCES


def rows_of(
    names: list[str],
    classifiers: list[str],
    run: RunFolder,
    setup: SegmenterSetup,
    out: Path,
    options: JobOptions,
    train: Train,
) -> list[Row]:
    trainer, rows = setup.trainer, []
    backbone = setup.network.description.architecture.name.rpartition("/")[2]
    pretrained = setup.network.description.backbone.pretrained

    def baseline(kind: type[Baseline], classifier: str) -> MapSource:
        return train_baseline(kind, locate(classifier, pretrained), trainer, deadline_of(trainer.settings))

    def method(name: str) -> MapSource:
        network = setup.network
        if name != network.description.method:
            network = load_network(_sibling(name, run, out, trainer.settings, options, train).model)
        # A-grouping's attention sums to 1 over the positions, so most of it lies below the lowest threshold.
        settings = updated(trainer.settings, scale_maps=True) if name == "a-grouping" else trainer.settings
        return AttentionMaps(network, settings, trainer.runtime)

    if len({Path(classifier).name for classifier in classifiers}) < len(classifiers):
        raise LookalikeError("Two of --classifiers have the same name, and would share a row. Rename one folder.")
    for name in names:
        if name in _BASELINES:
            title, kind = _BASELINES[name]
            for classifier in classifiers[: 1 if kind in (Arl, Edam) else None]:
                rows.append(Row(f"{title}, {Path(classifier).name}", partial(baseline, kind, classifier)))
        elif name in _METHODS:
            rows.append(Row(f"{_METHODS[name]}, {backbone}", partial(method, name)))
        else:
            rows.append(Row("True masks (upper bound)", None))
    return rows


def deadline_of(settings: SegmentSettings) -> float:
    return time.monotonic() + settings.seconds


def _sibling(
    method: str, run: RunFolder, out: Path, settings: SegmentSettings, options: JobOptions, train: Train
) -> RunFolder:
    """A run of another method on the same split, backbone and views, so that it shares their caches."""
    if run.read_manifest().withdrawn:
        raise LookalikeError(f"Images were withdrawn from {run.path}, so its split cannot be repeated. Train it again.")
    table = read_config(run.config).table()
    backbone = {key: table["backbone"][key] for key in ("name", "pretrained", "stage", "frozen")}
    shared = flatten({"recipe": table["recipe"], "data": table["data"], "views": table["views"], "backbone": backbone})
    own = TrainOptions(
        method=method,
        seed=settings.seed,
        minutes=settings.minutes,
        epochs=settings.epochs,
        steps=settings.steps,
        device=options.get("device"),
        cache_dir=options.get("cache_dir"),
        resume=True,
    )
    sibling = train(None, out / "runs" / f"{method}-{code_digest().hex()[:8]}", own, shared)
    own_samples = read_split(run.split).cases
    if with_known_groups(read_split(sibling.split).cases, own_samples) != own_samples:
        raise LookalikeError(f"The data have changed since {run.path} was trained. Restore them, or train it again.")
    return sibling
