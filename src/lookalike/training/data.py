"""The data of a training: read, inspected and split, and then numbered."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from lookalike.console import muted, note
from lookalike.data.checks.duplicates import duplicate_sets
from lookalike.data.checks.inspection import Inspection, inspect_dataset
from lookalike.data.dataset import SPLITS, Dataset, Unlabelled
from lookalike.data.reading import read_dataset, read_unlabelled
from lookalike.data.split_file import read_split
from lookalike.data.splits import assign_splits, check_classes
from lookalike.errors import some_of
from lookalike.planning.config import Config
from lookalike.planning.rules.image_size import ImageSizeRule
from lookalike.settings import updated
from lookalike.storage.cache import Cache
from lookalike.storage.run_folder import RunFolder


@dataclass(frozen=True)
class Examples:
    train: np.ndarray
    val: np.ndarray
    """Rows of the data set."""
    labels: np.ndarray
    groups: np.ndarray
    """Numbers, by row. The training classes come first."""
    is_fold: bool = False
    """If so, the validation images may lack classmates among themselves, and are searched among all."""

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
    dataset = _read(request)
    dataset.unlabelled = read_unlabelled(request.data, dataset)
    if size_rule:
        size_rule.expect(len(dataset.unlabelled), has_few_labels=False)
    views = (size_rule.asked or size_rule.choose) if size_rule else None
    inspection = inspect_dataset(dataset, request.views.window, cache, views)
    dataset.check_skipped()
    _split(dataset, request)
    if size_rule:
        size_rule.expect(len(dataset.unlabelled), has_few_labels=not len(dataset.rows("val")))
    if sets := duplicate_sets(dataset):
        note(f"{sum(map(len, sets)):,} images are duplicates, in {len(sets):,} sets. Each set counts as one group.")
    if classes := dataset.classes():
        counts = ", ".join(f"{len(dataset.rows(split)):,} {split}" for split in SPLITS)
        more = f" {len(dataset.unlabelled):,} more have no label." * bool(dataset.unlabelled)
        note(f"{len(dataset):,} images in {len(classes):,} classes ({some_of(classes, 4)}): {counts}.{more}")
    else:
        note(f"{len(dataset):,} images without labels.")
    return inspection


def _read(request: Config) -> Dataset:
    """Without training, labels that are too few to be scored count as none."""
    if request.trains:
        return read_dataset(request.data)
    with suppress(Unlabelled):
        with muted():
            sizes = Counter(read_dataset(request.data).labels().tolist())
        if sum(count > 1 for count in sizes.values()) > 1:
            return read_dataset(request.data)
    dataset = read_dataset(request.data, labelled=False)
    dataset.samples = [replace(sample, label="") for sample in dataset.samples]
    return dataset


def _split(dataset: Dataset, request: Config) -> None:
    settings = request.data
    if not dataset.classes():
        has_train = any(sample.split == "train" for sample in dataset.samples)
        dataset.set_splits([sample.split if has_train else "train" for sample in dataset.samples])
        return
    check_classes(dataset, settings.source)
    start = RunFolder(request.start_from or "")
    if request.start_from and start.split.exists() and not settings.split_from:
        # So that no image which the model has learned comes to test it.
        seen = {sample.digest for sample in read_split(start.split).samples}
        if any(sample.digest in seen for sample in dataset.samples):
            settings = updated(settings, split_from=request.start_from)
    elif request.start_from and not settings.split_from:
        dataset.warn("A model alone does not say which images it learned. If some are among these, they leak.")
    assign_splits(dataset, settings)
