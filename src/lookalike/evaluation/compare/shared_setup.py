"""What all cells share. It is settled once and stored, so that a continued comparison stays comparable."""

import hashlib
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lookalike.errors import LookalikeError, some_of
from lookalike.metrics.retrieval import Embedded
from lookalike.models.building import build_network, build_untrained
from lookalike.models.embedding import encode_rows
from lookalike.planning.config import Config
from lookalike.planning.options import Split
from lookalike.planning.request import configure, layered
from lookalike.planning.speed import measure_speeds
from lookalike.settings import Table, flatten
from lookalike.storage.atomic import is_unfinished, remove
from lookalike.storage.cache import Cache
from lookalike.storage.run_folder import LOCK
from lookalike.storage.versions import read_json, write_json
from lookalike.training.data import TrainingData, gather

MARKER = "lookalike-comparison.json"
DEFAULT_STEPS = 500
_SHARE_OF_A_CELL_FOR_STEPS = 0.5
_FEWEST_STEPS = 10


@dataclass(frozen=True)
class SharedSetup:
    overrides: Table
    """The user's shared settings, with the backbone, the image size and the steps filled in."""
    config: Config
    data: TrainingData

    def untrained_queries(self, on: Split, cache: Cache) -> Embedded:
        data, rows = self.data, self.data.dataset.rows(on)
        network = build_untrained(self.config, data.source).to(data.runtime.device)
        vectors = encode_rows(network, data.images, rows, data.runtime, cache).vectors
        labels = np.unique(data.dataset.labels(), return_inverse=True)[1]
        return Embedded(vectors, labels[rows], data.examples.groups[rows])


def check_folder(out: Path) -> None:
    if out.is_file() or (
        out.exists()
        and not (out / MARKER).exists()
        and any(e.name != LOCK and not is_unfinished(e) for e in out.iterdir())
    ):
        raise LookalikeError(f"{out} already exists and is not a comparison. Choose another -o.")


def settle(out: Path, overrides: Table, first: Table, cells: int, cache: Cache, overwrite: bool) -> SharedSetup:
    """`first` is the first variant, by which epochs and minutes are turned into steps."""
    stored = read_json(out / MARKER, "comparison") if (out / MARKER).exists() and not overwrite else None
    if stored and stored["asked"] != overrides:
        before, now = flatten(stored["asked"]), flatten(overrides)
        changed = sorted(key for key in before | now if before.get(key) != now.get(key))
        raise LookalikeError(
            f"{out} was made with other settings: {some_of(changed)}. Choose another -o, or pass --overwrite."
        )

    has_length = any(key in overrides.get("budget", {}) for key in ("minutes", "epochs", "steps", "round_steps"))
    length = {} if has_length or overrides.get("recipe") == "paper" else {"budget": {"steps": DEFAULT_STEPS}}
    config = configure(layered(stored["settled"] if stored else layered(overrides, length), first))
    data = gather(config, cache)
    samples = [(sample.digest, sample.label, sample.group, sample.split) for sample in data.dataset.samples]
    digest = hashlib.sha256(repr(samples).encode()).hexdigest()
    if stored and stored["data"] != digest:
        raise LookalikeError(f"The data have changed since {out} began. Choose another -o, or pass --overwrite.")

    steps = _steps(config, data, cells)
    size = list(config.views.image_size or ())
    settled = layered(
        overrides,
        {"backbone": {"name": config.backbone.name}, "views": {"image_size": size}, "budget": {"steps": steps}},
    )
    if not stored:
        remove(out / "cells")
        write_json(out / MARKER, "comparison", {"asked": overrides, "settled": settled, "data": digest})
    return SharedSetup(stored["settled"] if stored else settled, config, data)


def _steps(config: Config, data: TrainingData, cells: int) -> int:
    budget, dataset = config.budget, data.dataset
    network = build_network(config, data.source, data.classes).to(data.runtime.device)
    limits = [budget.steps, budget.epochs and budget.epochs * math.ceil(len(dataset.rows("train")) / config.batch.size)]
    if budget.minutes and not budget.round_steps:
        speeds = measure_speeds(network, data.runtime, training=True)
        seconds = (60 * budget.minutes - 2 * len(dataset) * speeds.frozen) / cells * _SHARE_OF_A_CELL_FOR_STEPS
        affordable = int(seconds / (speeds.training * config.batch.size))
        if affordable < _FEWEST_STEPS:
            dataset.warn(f"{budget.minutes:g} minutes are too few for {cells} cells on these data. Raise --minutes.")
        limits.append(max(affordable, _FEWEST_STEPS))
    return min(limit for limit in limits if limit)
