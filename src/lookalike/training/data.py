"""Reading, inspecting and splitting the data set of a training."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from lookalike.checks.duplicates import is_held_out
from lookalike.checks.inspection import Inspection, inspect_dataset
from lookalike.config.ancestors import Ancestors, method_of, run_of
from lookalike.config.effort import ImageSizeRule
from lookalike.config.settings import Config
from lookalike.console import muted, note
from lookalike.data.dataset import SPLITS, Case, Dataset, Unlabelled, duplicate_sets
from lookalike.data.labels import Classes, Labels
from lookalike.data.patients import with_known_groups
from lookalike.data.reading import check_kind_is_meant, is_plain_folder, read_dataset, read_unlabelled
from lookalike.data.settings import DataSettings
from lookalike.data.split_file import read_split
from lookalike.data.splits import advice_on_found_groups, assign_splits, can_hold_out, check_classes
from lookalike.errors import counted, some_of
from lookalike.settings import updated
from lookalike.storage.cache import Cache
from lookalike.storage.run_folder import RunFolder


@dataclass(frozen=True)
class Examples:
    """The training and validation rows of a data set, with the labels and groups of all its rows."""

    train: np.ndarray
    """The row numbers of the training cases in the data set."""
    val: np.ndarray
    """The row numbers of the validation cases in the data set."""
    truth: Labels
    """The labels of all rows of the data set. The classes of the training split have the lowest class numbers."""
    groups: np.ndarray
    """The group of each row of the data set."""
    is_fold: bool = False
    """Whether `val` is one fold of a cross-validation. A fold may hold only one image of a class, so its images are
    searched among the training and validation images together."""

    @classmethod
    def of(cls, dataset: Dataset, classes: list[str]) -> "Examples":
        return cls(dataset.rows("train"), dataset.rows("val"), dataset.numbered(classes), dataset.groups())

    @property
    def labels(self) -> np.ndarray:
        return self.truth.numbers


def read_and_split(request: Config, cache: Cache, size_rule: ImageSizeRule | None = None) -> Inspection:
    """Read, inspect and split the data set of a request.

    Nothing is written into the run folder, so an error here leaves an existing run intact. With `size_rule`, the
    decoded images are also cached at the size that the model will probably use.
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
    if duplicates := duplicate_sets(dataset):
        note(
            f"{sum(map(len, duplicates)):,} images are duplicates, in {counted(len(duplicates), 'set')}. Each set of "
            "duplicates counts as one group, and a split that lookalike makes keeps each group together."
        )
    unit = f"cases of {inspection.images_in_cases:,} images" if inspection.images_in_cases else "images"
    if classes := dataset.classes():
        counts = ", ".join(f"{len(dataset.rows(split)):,} {split}" for split in SPLITS)
        unlabelled_note = f" {len(dataset.unlabelled):,} more have no label." * bool(dataset.unlabelled)
        note(
            f"{len(dataset):,} {unit} in {len(classes):,} {dataset.kind.class_noun} ({some_of(classes, 4)}): "
            f"{counts}.{unlabelled_note}"
        )
    else:
        note(f"{len(dataset):,} {unit} without labels.")
    return inspection


def _read(request: Config) -> Dataset:
    """Read the data set of a request.

    If the request trains nothing, the labels are used only if there are enough to hold out and score some images.
    """
    settings = request.data
    ignores_labels = settings.folder_labels is False and is_plain_folder(Path(settings.source))
    if request.trains:
        if ignores_labels:
            raise Unlabelled(
                f"With --no-folder-labels, {settings.source} has no labels to train on. To use the names of its "
                "folders as labels, pass --folder-labels."
            )
        return read_dataset(settings)
    with suppress(Unlabelled):
        with muted():
            dataset = Dataset([]) if ignores_labels else read_dataset(settings)
        if dataset.cases and can_hold_out(dataset, np.arange(len(dataset))):
            if settings.folder_labels is None and is_plain_folder(Path(settings.source)):
                note(
                    "The folders' names count as labels. If the folders are named after patients, pass "
                    "--no-folder-labels."
                )
            return read_dataset(settings)
        if len(dataset.classes()) > 1 and dataset.groups_were_found:
            advice = advice_on_found_groups(dataset)
            note(
                f"The classes have too few groups to be scored on held-out images, so the labels are not used.{advice}"
            )
    dataset = read_dataset(settings, labelled=False)
    dataset.cases, dataset.kind = [replace(case, label="") for case in dataset.cases], Classes()
    return dataset


def _split(dataset: Dataset, request: Config) -> None:
    settings = request.data
    if not dataset.classes():
        has_train = any(case.split == "train" for case in dataset.cases)
        dataset.set_splits([case.split if has_train else "train" for case in dataset.cases])
        return
    check_kind_is_meant(dataset, settings)
    check_classes(dataset, settings.source)
    if request.start_from:
        _split_like_earlier_run(
            run_of(request.start_from), dataset, settings, has_learned=bool(method_of(request.start_from))
        )
    else:
        assign_splits(dataset, settings)


def _split_like_earlier_run(start: RunFolder, dataset: Dataset, settings: DataSettings, has_learned: bool) -> None:
    """Split the data set so that the images and patients of the run `start` stay in the splits that they had there.

    Otherwise the new model could be tested on images that the earlier model was trained on.
    """
    earlier = read_split(start.split).cases if start.split.exists() else []
    if has_learned and not earlier and not settings.split_from:
        dataset.warn(
            "The model given to --start-from has no run folder, so its training images are unknown. If any of them "
            "are among the new validation or test images, the metrics will be too high."
        )
    keeps_split = has_learned or (any(map(is_held_out, earlier)) and not settings.test_fold)
    if keeps_split and not settings.split_from and _share_an_image_or_group(earlier, dataset.cases):
        settings = updated(settings, split_from=str(start.path))
        if settings.ignores_given_split:
            note(
                "Despite --split none, the images that were in the --start-from run keep their earlier split, so that "
                "the model is not tested on images that it has already learned."
            )
    assign_splits(dataset, settings)
    if not has_learned:
        return
    learned = {case.digest for cases in Ancestors.of(str(start.path)).cases for case in cases if case.split == "train"}
    has_folds = not len(dataset.rows("val"))
    if count := sum(case.digest in learned and (has_folds or case.split != "train") for case in dataset.cases):
        dataset.warn(
            f"The model given to --start-from has learned {count:,} of the images that are held out for validation or "
            "testing. The metrics will be too high, and the probabilities of `predict` too confident. To avoid that, "
            "train without --start-from."
        )


def _share_an_image_or_group(earlier: list[Case], cases: list[Case]) -> bool:
    with muted():
        known = {key for case in with_known_groups(earlier, cases) for key in (case.digest, case.group) if key}
    return any(case.digest in known or case.group in known for case in cases)
