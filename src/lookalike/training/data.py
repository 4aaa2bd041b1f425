"""The data of a training: read, inspected and split, and then numbered."""

from dataclasses import dataclass

import numpy as np

from lookalike.console import note
from lookalike.data.checks.duplicates import duplicate_sets
from lookalike.data.checks.inspection import Inspection, inspect_dataset
from lookalike.data.dataset import SPLITS, Dataset
from lookalike.data.reading import read_dataset
from lookalike.data.splits import assign_splits, check_classes
from lookalike.errors import some_of
from lookalike.planning.config import Config
from lookalike.planning.rules.image_size import ImageSizeRule
from lookalike.storage.cache import Cache


@dataclass(frozen=True)
class Examples:
    train: np.ndarray
    val: np.ndarray
    """Rows of the data set."""
    labels: np.ndarray
    groups: np.ndarray
    """Numbers, by row. The training classes come first."""

    @classmethod
    def of(cls, dataset: Dataset, classes: list[str]) -> "Examples":
        labels = dataset.labels().tolist()
        numbers = {name: number for number, name in enumerate([*classes, *sorted(set(labels) - set(classes))])}
        numbered = np.array([numbers[name] for name in labels])
        return cls(dataset.rows("train"), dataset.rows("val"), numbered, dataset.groups())


def read_and_split(request: Config, cache: Cache, size_rule: ImageSizeRule | None = None) -> Inspection:
    """It writes nothing into the run, so a mistake found here costs nothing.

    With `size_rule`, the images that it decodes are also cached at the size which the model will probably have.
    """
    dataset = read_dataset(request.data)
    views = (size_rule.asked or size_rule.choose) if size_rule else None
    inspection = inspect_dataset(dataset, request.views.window, cache, views)
    dataset.check_skipped()
    check_classes(dataset, request.data.source)
    assign_splits(dataset, request.data)
    if sets := duplicate_sets(dataset):
        note(f"{sum(map(len, sets)):,} images are duplicates, in {len(sets):,} sets. Each set counts as one group.")
    classes = sorted(set(dataset.labels().tolist()))
    counts = ", ".join(f"{len(dataset.rows(split)):,} {split}" for split in SPLITS)
    note(f"{len(dataset):,} images in {len(classes):,} classes ({some_of(classes, 4)}): {counts}.")
    return inspection
