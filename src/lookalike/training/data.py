"""The data of a training: read, inspected and split, and then numbered."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from lookalike.checks.duplicates import is_held_out
from lookalike.checks.inspection import Inspection, inspect_dataset
from lookalike.config.effort import ImageSizeRule
from lookalike.config.request import method_of, run_of
from lookalike.config.settings import Config
from lookalike.console import muted, note
from lookalike.data.dataset import SPLITS, Case, Dataset, Unlabelled, duplicate_sets
from lookalike.data.labels import Classes, Labels
from lookalike.data.patients import with_known_groups
from lookalike.data.reading import is_plain_folder, read_dataset, read_unlabelled
from lookalike.data.settings import DataSettings
from lookalike.data.split_file import read_split
from lookalike.data.splits import advice_on_found_groups, assign_splits, can_hold_out, check_classes
from lookalike.errors import some_of
from lookalike.settings import updated
from lookalike.storage.cache import Cache
from lookalike.storage.run_folder import RunFolder


@dataclass(frozen=True)
class Examples:
    train: np.ndarray
    val: np.ndarray
    """Rows of the data set."""
    truth: Labels
    groups: np.ndarray
    """By row. The training classes come first."""
    is_fold: bool = False
    """If so, the validation images may lack classmates among themselves, and are searched among all."""

    @classmethod
    def of(cls, dataset: Dataset, classes: list[str]) -> "Examples":
        return cls(dataset.rows("train"), dataset.rows("val"), dataset.numbered(classes), dataset.groups())

    @property
    def labels(self) -> np.ndarray:
        return self.truth.numbers


def read_and_split(request: Config, cache: Cache, size_rule: ImageSizeRule | None = None) -> Inspection:
    """It writes nothing into the run, so a mistake found here costs nothing.

    With `size_rule`, the images that it decodes are also cached at the size which the model will probably have.
    """
    dataset = _read(request)
    dataset.unlabelled = read_unlabelled(request.data, dataset)
    if size_rule:
        size_rule.has_cases = dataset.has_cases
        size_rule.expect(len(dataset.unlabelled), has_few_labels=False)
    views = (size_rule.asked or size_rule.choose) if size_rule else None
    inspection = inspect_dataset(dataset, request.views.window, cache, views)
    dataset.check_skipped()
    _split(dataset, request)
    if size_rule:
        size_rule.expect(len(dataset.unlabelled), has_few_labels=not len(dataset.rows("val")))
    if sets := duplicate_sets(dataset):
        note(f"{sum(map(len, sets)):,} images are duplicates, in {len(sets):,} sets. Each set counts as one group.")
    what = f"cases of {inspection.images_in_cases:,} images" if inspection.images_in_cases else "images"
    if classes := dataset.classes():
        counts = ", ".join(f"{len(dataset.rows(split)):,} {split}" for split in SPLITS)
        more = f" {len(dataset.unlabelled):,} more have no label." * bool(dataset.unlabelled)
        note(
            f"{len(dataset):,} {what} in {len(classes):,} {dataset.kind.name} ({some_of(classes, 4)}): {counts}.{more}"
        )
    else:
        note(f"{len(dataset):,} {what} without labels.")
    return inspection


def _read(request: Config) -> Dataset:
    """Without training, labels that are too few to be scored count as none."""
    settings = request.data
    ignores_labels = settings.folder_labels is False and is_plain_folder(Path(settings.source))
    if request.trains:
        if ignores_labels:
            raise Unlabelled(
                f"With --no-folder-labels, {settings.source} has no labels. To use its folders, pass --folder-labels."
            )
        return read_dataset(settings)
    with suppress(Unlabelled):
        with muted():
            dataset = Dataset([]) if ignores_labels else read_dataset(settings)
        if dataset.cases and can_hold_out(dataset, np.arange(len(dataset))):
            if settings.folder_labels is None and is_plain_folder(Path(settings.source)):
                note("The folders' names count as labels. If they name patients, pass --no-folder-labels.")
            return read_dataset(settings)
        if len(dataset.classes()) > 1 and dataset.groups_were_found:
            advice = advice_on_found_groups(dataset)
            note(f"The classes have too few groups to be scored, so the labels are not used.{advice}")
    dataset = read_dataset(settings, labelled=False)
    dataset.cases, dataset.kind = [replace(case, label="") for case in dataset.cases], Classes()
    return dataset


def _split(dataset: Dataset, request: Config) -> None:
    settings = request.data
    if not dataset.classes():
        has_train = any(case.split == "train" for case in dataset.cases)
        dataset.set_splits([case.split if has_train else "train" for case in dataset.cases])
        return
    check_classes(dataset, settings.source)
    if request.start_from:
        _split_after(run_of(request.start_from), dataset, settings, has_learned=bool(method_of(request.start_from)))
    else:
        assign_splits(dataset, settings)


def _split_after(start: RunFolder, dataset: Dataset, settings: DataSettings, has_learned: bool) -> None:
    """Keep that run's split for its images and its patients, so that nothing that it learned comes to test it."""
    earlier = read_split(start.split).cases if start.split.exists() else []
    if has_learned and not earlier and not settings.split_from:
        dataset.warn("A model alone does not say which images it learned. If some are among these, they leak.")
    keeps_split = has_learned or (any(map(is_held_out, earlier)) and not settings.test_fold)
    if keeps_split and not settings.split_from and _overlap(earlier, dataset.cases):
        settings = updated(settings, split_from=str(start.path))
        if settings.ignores_given_split:
            note("Despite --split none, the images of the run to start from keep their split, as its model knows them.")
    assign_splits(dataset, settings)
    if not has_learned:
        return
    learned, has_folds = {one.digest for one in earlier if one.split == "train"}, not len(dataset.rows("val"))
    if count := sum(one.digest in learned and (has_folds or one.split != "train") for one in dataset.cases):
        dataset.warn(
            f"The model to start from has learned {count:,} of the images that are held out, so the metrics and the "
            "probabilities of `predict` are too confident. For honest ones, train without --start-from."
        )


def _overlap(earlier: list[Case], cases: list[Case]) -> bool:
    """Whether they share an image or a group."""
    with muted():
        known = {key for one in with_known_groups(earlier, cases) for key in (one.digest, one.group) if key}
    return any(one.digest in known or one.group in known for one in cases)
