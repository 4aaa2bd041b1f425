"""The cases that made a run's model, and finding them, their copies and their patients in other data."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from lookalike.cache.survey import survey
from lookalike.checks.duplicates import mark_duplicates
from lookalike.config.ancestors import UNKNOWN_ANCESTOR, Ancestors
from lookalike.config.options import Split
from lookalike.config.settings import Config
from lookalike.console import muted, note
from lookalike.data.cases import files_of
from lookalike.data.dataset import Case, Dataset
from lookalike.data.labels.text import folded
from lookalike.data.patients import rename_coinciding_groups, share_picture_with_same_id, with_known_groups
from lookalike.data.split_file import read_split
from lookalike.errors import LookalikeError, counted
from lookalike.evaluation.run_evaluation import OTHER
from lookalike.io.archives import file_of
from lookalike.storage.cache import Cache
from lookalike.storage.run_folder import RunFolder

CALIBRATION = "calibration"
"""The split name of the images that a run was recalibrated to. They are left out of other data as training images are.
"""
_EARLIER = "earlier"
"""The split name of the images that a model had learned before its run began, by way of `--start-from`."""


class SeenCases:
    """The cases of a run and of the runs that it started from, with their groups in the form that other data use."""

    def __init__(self, run: RunFolder, config: Config, other: Dataset) -> None:
        self._run, self._other = run, other
        own = read_split(run.split).cases if run.marker.exists() else []
        self._ancestors = Ancestors.of(config.start_from)
        self._by_run = [with_known_groups(cases, other.cases) for cases in _cases_by_run(own, self._ancestors)]
        self._cases = [case for cases in self._by_run for case in cases]
        splits = ["train", CALIBRATION, _EARLIER] + ["val"] * config.budget.refit
        self.trained = [case for case in self._cases if case.split in splits]
        """The cases that the model was trained on or recalibrated to."""

    def unseen_rows(self, on: Split | None) -> tuple[np.ndarray, int]:
        """Return the rows of the other data that the run did not train on, and the number that it did train on."""
        other = self._other
        if not self._cases:
            other.warn(
                "This model came without the list of its training images, so they cannot be left out. If these data "
                "include any of them, the metrics are too high."
            )
        elif not self._ancestors.is_complete:
            other.warn(UNKNOWN_ANCESTOR)
        split_of = {case.digest: case.split for case in self._cases}
        chosen = [row for row, case in enumerate(other.cases) if on in (None, case.split or split_of.get(case.digest))]
        learned = {case.digest for case in self.trained}
        rows = np.array([row for row in chosen if other.cases[row].digest not in learned], dtype=int)
        # An image that was trained on as part of a case may return on its own, or as part of another case.
        if files := {file for case in self.trained if case.images for file in files_of(case.input)}:
            rows = rows[[files.isdisjoint(files_of(other.cases[row].input)) for row in rows]]
        if left_out := len(chosen) - len(rows):
            note(f"Leaving out {counted(left_out, 'image')} that the run trained on.")
        if on is None:
            scored = [other.cases[row] for row in rows]
            warn_of_validation_images(other, scored, self._cases, "To leave them out, pass --on test.")
        return rows, left_out

    def add_trained(self, digests: set[str], model: str) -> None:
        """Count the cases with these digests as `trained` too. They may lie in the run's split or in its gallery."""
        cases = [case for case in self._cases if case.digest in digests]
        if (remaining := digests - {case.digest for case in cases}) and self._run.gallery.exists():
            from lookalike.gallery.store import Gallery  # Imported late, since LanceDB is slow to load.

            if Gallery.exists(self._run.gallery):
                added = [
                    Case(Path(case.path), case.label, case.group, digest=case.digest, images=case.images)
                    for case in Gallery(self._run.gallery, model).cases_with("digest", sorted(remaining))
                ]
                cases += with_known_groups(added, self._other.cases)
        self.trained += cases

    def leaks(self, cases: list[Case]) -> np.ndarray:
        """Return whether each case shares a group or a duplicate with a training or validation image of the run.

        The `cases` are a subset of the other data. A case that is itself a validation image of the run counts as leaked
        only if it is tied to a training image, as with `--on val`.
        """
        *of_ancestors, own = self._by_run if self.trained else [[]]
        in_splits = {case.path for case in self._cases}
        own = own + [case for case in self.trained if case.path not in in_splits]  # `add_trained` may have added some.
        run_cases = [case for of_run in (*of_ancestors, own) for case in rename_coinciding_groups(of_run, self._other)]
        learned = {case.path for case in self.trained}
        trained = [case for case in run_cases if case.path in learned]
        validated = [case for case in run_cases if case.split == "val"]
        pictures, digests = {case.digest: case.duplicate_of for case in run_cases}, {case.digest for case in validated}
        cases = [replace(case, duplicate_of=pictures.get(case.digest) or case.duplicate_of) for case in cases]

        def are_tied_to(seen: list[Case]) -> np.ndarray:
            groups = Dataset([*cases, *seen]).groups()
            return np.isin(groups[: len(cases)], groups[len(cases) :])

        is_validated = np.array([case.digest in digests for case in cases], bool)
        return are_tied_to(trained) | (are_tied_to(validated) & ~is_validated)


def _cases_by_run(own: list[Case], ancestors: Ancestors) -> list[list[Case]]:
    """Return the cases that shaped the model in each of a run's ancestors, and lastly the run's `own` cases.

    An ancestor's case is left out if a later run used it in the same way.
    """
    by_run, uses = [own], {(case.digest, case.split) for case in own}
    for cases in ancestors.cases:
        further = [case for case in cases if uses.isdisjoint({(case.digest, case.split), (case.digest, "train")})]
        uses |= {(case.digest, case.split) for case in further}
        by_run.insert(0, [replace(case, split=_EARLIER) if case.split == "train" else case for case in further])
    return by_run


def warn_of_validation_images(dataset: Dataset, scored: list[Case], run_cases: list[Case], advice: str) -> None:
    """Warn if any of the `scored` cases are validation images of the run, which were used to choose its model."""
    digests = {case.digest for case in run_cases if case.split == "val"}
    if validated := sum(case.digest in digests for case in scored):
        dataset.warn(
            f"{validated:,} of these images are in the run's validation split, which chose the model, so their "
            f"results are optimistic. {advice}"
        )


def check_split_is_unseen(config: Config, on: Split) -> None:
    """Refuse to score the validation split of a model that was refitted on that split."""
    if on == "val" and config.budget.refit:
        raise LookalikeError(
            "A refitted model has trained on the validation split, so it can only be scored --on test."
        )


def with_training_cases(
    given: Dataset, new: list[Case], trained: list[Case], config: Config, cache: Cache
) -> tuple[Dataset, int]:
    """Return a data set of the run's training cases followed by the `new` cases, and the number of copies left out.

    A new case is left out if it is a near copy of a case that the run trained on.
    """
    present = in_spelling_of(new, [case for case in trained if file_of(case.path).exists()])
    both = Dataset([replace(case, duplicate_of="") for case in (*present, *new)])
    if present and new:
        with muted():
            mark_duplicates(both, survey(both, config.views.window, cache).thumbnails)
    readable = [case for case in both.cases if case.split != OTHER]
    if new and len(readable) < len(trained):
        given.warn(
            f"{len(trained) - len(readable):,} of the run's {len(trained):,} training images can no longer be "
            "read, so near copies of them cannot be found and left out. If the images have moved, use `lookalike "
            "relocate`."
        )
    if given.same_patients is None and share_picture_with_same_id(
        readable, (case for case in both.cases if case.split == OTHER)
    ):
        given.same_patients = True
    pictures = {case.duplicate_of for case in readable} - {""}
    kept = [
        case for case in (both.cases if present else new) if case.split == OTHER and case.duplicate_of not in pictures
    ]
    if copies := len(new) - len(kept):
        note(f"Leaving out {counted(copies, 'near copy', 'near copies')} of images that the run trained on.")
    return replace(given, cases=[*(case for case in readable if case.split == "train"), *kept]), copies


def in_spelling_of(new: list[Case], cases: list[Case]) -> list[Case]:
    """Return `cases` with their labels spelt as in the `new` cases, so that `MEL` and `mel` are one class."""
    spellings = {folded(label): label for label in {case.label for case in new}}
    return [replace(case, label=spellings.get(folded(case.label), case.label)) for case in cases]
