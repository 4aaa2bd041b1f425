"""The rows of ADSL's table VI, and how each gets its maps."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from lookalike.data.split_file import read_split
from lookalike.errors import LookalikeError
from lookalike.models.backbones.sources import locate
from lookalike.models.saving import load_network
from lookalike.segment.attention import AttentionMaps
from lookalike.segment.proxies import MapSource
from lookalike.segment.rivals.arl import Arl
from lookalike.segment.rivals.classifiers import GatedClassifier, GradCam, Rival
from lookalike.segment.rivals.edam import Edam
from lookalike.segment.rivals.training import train_rival
from lookalike.segment.settings import SegmentSettings
from lookalike.settings import flatten
from lookalike.storage.run_folder import RunFolder
from lookalike.training.config import read_config
from lookalike.workflows.options import SegmentOptions, TrainOptions
from lookalike.workflows.segment.preparing import Ground
from lookalike.workflows.train import train

_RIVALS: dict[str, tuple[str, type[Rival]]] = {
    "attention": ("Attention", GatedClassifier),
    "grad-cam": ("Grad-CAM", GradCam),
    "arl": ("ARL", Arl),
    "edam": ("EDAM", Edam),
}
_METHODS = {"adsl": "ADSL", "a-grouping": "A-grouping"}
SOURCES = [*_RIVALS, *_METHODS, "supervised"]


@dataclass(frozen=True)
class Row:
    title: str
    make: Callable[[], MapSource] | None
    """None for the upper bound, which has true masks in place of maps."""


def rows_of(
    names: list[str], classifiers: list[str], run: RunFolder, ground: Ground, out: Path, options: SegmentOptions
) -> list[Row]:
    learner, rows = ground.learner, []
    backbone = ground.network.description.architecture.name.rpartition("/")[2]
    pretrained = ground.network.description.backbone.pretrained

    def rival(kind: type[Rival], classifier: str) -> MapSource:
        return train_rival(kind, locate(classifier, pretrained), learner, deadline_of(learner.settings))

    def method(name: str) -> MapSource:
        own = name == ground.network.description.method
        network = ground.network if own else load_network(_sibling(name, run, out, learner.settings, options).model)
        return AttentionMaps(network, learner.settings, learner.runtime)

    if len({Path(classifier).name for classifier in classifiers}) < len(classifiers):
        raise LookalikeError("Two of --classifiers have the same name, and would share a row. Rename one folder.")
    for name in names:
        if name in _RIVALS:
            title, kind = _RIVALS[name]
            for classifier in classifiers[: 1 if kind in (Arl, Edam) else None]:
                rows.append(Row(f"{title}, {Path(classifier).name}", partial(rival, kind, classifier)))
        elif name in _METHODS:
            rows.append(Row(f"{_METHODS[name]}, {backbone}", partial(method, name)))
        else:
            rows.append(Row("True masks (upper bound)", None))
    return rows


def deadline_of(settings: SegmentSettings) -> float:
    return time.monotonic() + settings.seconds


def _sibling(method: str, run: RunFolder, out: Path, settings: SegmentSettings, options: SegmentOptions) -> RunFolder:
    """A run of another method on the same split, backbone and views, so that it shares their caches."""
    table = read_config(run.config).table()
    backbone = {key: table["backbone"][key] for key in ("name", "pretrained", "stage", "frozen")}
    shared = flatten({"recipe": table["recipe"], "data": table["data"], "views": table["views"], "backbone": backbone})
    own = TrainOptions(
        method=method,
        seed=settings.seed,
        minutes=settings.minutes,
        epochs=settings.epochs,
        steps=settings.steps,
        device=options.device,
        cache_dir=options.cache_dir,
        resume=True,
    )
    sibling = train(None, out / "runs" / method, own, shared)
    if read_split(sibling.split).samples != read_split(run.split).samples:
        raise LookalikeError(f"The data have changed since {run.path} was trained. Restore them, or train it again.")
    return sibling
