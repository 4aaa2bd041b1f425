"""A data set: a list of cases with their labels, groups and splits."""

import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import scipy

from lookalike.console import note, warn
from lookalike.data.cases import CaseFiles, case_input_of
from lookalike.data.labels import Classes, LabelKind, Labels
from lookalike.errors import LookalikeError, Message, counted, some_of
from lookalike.io.faults import NO_PIXELS, NOT_AN_IMAGE, is_intact_non_image

SPLITS = ("train", "val", "test")
_SPLIT_SPELLINGS = {"training": "train", "valid": "val", "validation": "val", "dev": "val", "testing": "test"}
_SPLIT_SPELLINGS |= {"imagestr": "train", "imagests": "test"}  # The folders of the Medical Segmentation Decathlon.


class Unlabelled(LookalikeError):
    """Raised when labels are needed and the data have none."""


class UnnamedLabels(Unlabelled):
    """Raised when a column of the table seems to hold labels, but the user did not name it with --label."""


@dataclass(frozen=True, slots=True)
class Case:
    """One entry of a data set: a single image, or several that get one embedding. An empty field means unknown."""

    path: Path
    label: str = ""
    group: str = ""
    split: str = ""
    digest: str = ""
    """A hash of the content of the case's files. It is empty until the files have been read."""
    duplicate_of: str = ""
    """A digest that all duplicates of one picture share. It is empty if the case has no duplicate."""
    images: str = ""
    """The list of files of a case of many images, as `CaseFiles.text`. It is empty for a single image."""

    @property
    def input(self) -> Path | CaseFiles:
        return case_input_of(self.path, self.images)


@dataclass
class Dataset:
    """The cases that were read from a folder or a table, with what was skipped and the warnings that arose."""

    cases: list[Case]
    skipped: dict[str, str] = field(default_factory=dict)
    """The reason why each file or id could not be used as a case, by its name."""
    warnings: list[Message] = field(default_factory=list)
    kept: dict[Path, dict[str, str]] = field(default_factory=dict)
    """For each image's path, its values in the table columns that the user named with --keep-columns."""
    has_group_column: bool = False
    """Whether the groups came from a table's column or from --group-pattern."""
    grouped_by: str = ""
    """Where the groups came from, such as "the column lesion_id". It holds no id, so a report may show it."""
    groups_were_found: bool = False
    """Whether lookalike found some of the groups itself, in a source that the user did not name."""
    id_columns: dict[str, dict[Path, str]] = field(default_factory=dict)
    """The table's columns that may give groups, as each file's value by column title.

    It is emptied once the groups are set.
    """
    running_numbers: set[str] = field(default_factory=set)
    """The groups whose id is a short serial number, such as P017, which another clinic may also use."""
    same_patients: bool | None = None
    """Whether an id that occurs both here and in a run means one patient. If None, the data decide."""
    passed_over: Counter[str] = field(default_factory=Counter)
    """The number of files that were skipped because they are not images, by type, such as masks.

    Unlike the files in `skipped`, they are not a problem.
    """
    inner_folder: Path | None = None
    """The subfolder that the user probably meant, if the given folder only wraps that subfolder."""
    without_label: int = 0
    """The number of rows or files that were left out because they have no label."""
    unlabelled: list[Case] = field(default_factory=list)
    """The images without a label, which go into a run's gallery. They are not in `cases`."""
    kind: LabelKind = field(default_factory=Classes)
    finding_columns: list[str] = field(default_factory=list)
    """The titles of the columns of findings, if the table has one column for each finding.

    Any finding without a column is unknown in these data.
    """
    case_names: dict[Path, str] = field(default_factory=dict)
    """Each image's value in the --case column. A run never stores these values, since they may name patients."""

    @property
    def has_cases(self) -> bool:
        """Whether every entry is a case of many images, and none is a plain single image."""
        return bool(self.cases) and all(case.images for case in self.cases)

    def inputs(self) -> list[Path | CaseFiles]:
        return [case.input for case in self.cases]

    @property
    def without_pixels(self) -> int:
        """The number of DICOM files that were skipped for having no pixels, such as directories and reports."""
        return self.passed_over[_file_type(NO_PIXELS)]

    @property
    def has_groups(self) -> bool:
        return any(case.group for case in self.cases)

    def __len__(self) -> int:
        return len(self.cases)

    def warn(self, text: str, names: Iterable[object] = (), limit: int = 8) -> None:
        """Print a warning once, and keep it for the report.

        File names, group ids and table values must go in `names` and never in `text`, so that reports can leave them
        out.
        """
        if (message := Message(text, names, limit)) not in self.warnings:
            self.warnings.append(message)
            warn(message)

    def rows(self, split: str) -> np.ndarray:
        """Return the indices of the cases in this split."""
        return np.flatnonzero([case.split == split for case in self.cases])

    def labels(self) -> np.ndarray:
        return np.array([case.label for case in self.cases])

    def classes(self, split: str | None = None) -> list[str]:
        return self.kind.classes(case.label for case in self.cases if split in (None, case.split))

    def numbered(self, classes: Sequence[str] = ()) -> Labels:
        """Return the labels as numbers. A model's `classes`, if given, get the first numbers."""
        return self.kind.numbered([case.label for case in self.cases], classes)

    def memberships(self, rows: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Return two parallel arrays, of row indices and class names, with an entry for each class of each case.

        A case with several findings has several entries. `rows` limits the result to those cases.
        """
        chosen = range(len(self)) if rows is None else rows.tolist()
        pairs = [(row, part) for row in chosen for part in self.kind.parts(self.cases[row].label)]
        return np.array([row for row, _ in pairs], np.int64), np.array([part for _, part in pairs], str)

    def groups_of_classes(self, rows: np.ndarray | None = None) -> Counter[str]:
        """Count, for each class, the groups in which it occurs. `rows` limits the count to those cases."""
        members, classes = self.memberships(rows)
        return Counter(label for label, _ in set(zip(classes.tolist(), self.groups()[members].tolist(), strict=True)))

    def groups(self) -> np.ndarray:
        """Return a group number for each case. Cases get one number if a shared group or a duplicate links them."""
        groups = group_codes(case.group for case in self.cases)
        return connected(groups, group_codes(case.duplicate_of or case.digest for case in self.cases))

    def set_splits(self, splits: Sequence[str] | np.ndarray) -> None:
        names = (sys.intern(str(split)) for split in splits)  # Without interning, each case holds a copy.
        self.cases = [replace(case, split=name) for case, name in zip(self.cases, names, strict=True)]

    def set_digests(self, digests: Sequence[str], unreadable: dict[str, str]) -> None:
        """Move the `unreadable` cases to `skipped`, and give the remaining cases the `digests` in order."""
        readable = (case for case in self.cases if str(case.path) not in unreadable)
        self.cases = [replace(entry, digest=digest) for entry, digest in zip(readable, digests, strict=True)]
        self.skipped |= unreadable

    def drop_skipped(self) -> None:
        self.cases = [case for case in self.cases if str(case.path) not in self.skipped]
        self.check_skipped()

    def pass_over(self, kinds: dict[str, str]) -> None:
        """Count files that are skipped because they are not images, and print a note.

        `kinds` maps each file's name to its type.
        """
        if kinds:
            self.passed_over.update(kinds.values())
            files = counted(len(kinds), "file that is not an image", "files that are not images")
            note(f"Skipping {files} ({_list_counts(Counter(kinds.values()))}), such as {min(kinds)}.")

    def count_passed_over(self) -> None:
        """Move the files that are intact but are not images from `skipped` to the counts in `passed_over`."""
        names = [name for name, reason in self.skipped.items() if is_intact_non_image(reason)]
        self.pass_over({name: _file_type(self.skipped.pop(name)) for name in names})

    def check_skipped(self) -> None:
        """Warn of the unreadable files, or raise if they are so many that the cause is probably systematic."""
        self.count_passed_over()
        if not self.skipped:
            if self.passed_over and not self.cases:
                raise LookalikeError(
                    f"None of the files is an image ({_list_counts(self.passed_over)}). Check the path."
                )
            return
        total = len(self) + len(self.skipped)
        names = (f"{name} ({reason})" for name, reason in self.skipped.items())
        summary = f"{len(self.skipped)} of {counted(total, 'image')} could not be read"
        if len(self.skipped) > max(3, 0.1 * total) or not self.cases:
            raise LookalikeError(
                f"{summary}, too many to go on: {some_of(names, 10)}. Repair or remove them, or check --images."
            )
        self.warn(f"{summary} and are skipped.", names, limit=10)


def class_counts(dataset: Dataset) -> Counter[tuple[str, str]]:
    """Count the cases for each pair of class and split."""
    return Counter((name, case.split) for case in dataset.cases for name in dataset.kind.parts(case.label))


def duplicate_sets(dataset: Dataset) -> list[list[int]]:
    """Return the row indices of each set of cases that show the same picture."""
    return rows_sharing(dataset, "duplicate_of")


def rows_sharing(dataset: Dataset, field: str) -> list[list[int]]:
    """Return the row indices of each set of two or more cases that have the same non-empty value in this field."""
    rows = defaultdict(list)
    for row, case in enumerate(dataset.cases):
        if key := getattr(case, field):
            rows[key].append(row)
    return [members for members in rows.values() if len(members) > 1]


def differing(dataset: Dataset, sets: list[list[int]], field: str) -> list[list[int]]:
    """Return those `sets` of rows whose cases disagree in this field, such as the label or the split."""
    return [rows for rows in sets if len({getattr(dataset.cases[row], field) for row in rows} - {""}) > 1]


def _file_type(reason: str) -> str:
    """Return the type of file, such as "mask", that is named in the reason for skipping the file."""
    return re.sub(r"^an? ", "", reason.removeprefix(NOT_AN_IMAGE))


def _list_counts(kinds: Counter[str]) -> str:
    return ", ".join(f"{kind} {count:,}" for kind, count in kinds.most_common())


def group_codes(groups: Iterable[object]) -> np.ndarray:
    """Return a number from 0 for each entry's group. Every blank entry (empty, None or NaN) gets a new number."""
    codes: dict[object, int] = {}
    keys = (object() if group is None or group != group or group == "" else group for group in groups)
    return np.array([codes.setdefault(key, len(codes)) for key in keys], dtype=np.int64)


def connected(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return a component number for each row.

    Rows are connected if they share a code in either array. Both arrays come from `group_codes`.
    """
    count = len(first)
    links = scipy.sparse.coo_array((np.ones(count), (first, second + count)), shape=(2 * count, 2 * count))
    return scipy.sparse.csgraph.connected_components(links, directed=False)[1][first].astype(np.int64)


def rows_by(keys: np.ndarray) -> Iterator[tuple[Any, np.ndarray]]:
    """Yield each distinct key in sorted order, with the indices of the rows that have it."""
    order = np.argsort(keys, kind="stable")
    values, starts = np.unique(keys[order], return_index=True)
    return zip(values.tolist(), np.split(order, starts[1:]), strict=False)


def split_named(text: str) -> str | None:
    """Return "train", "val" or "test" for any usual spelling of a split, or None if the text names no split."""
    name = text.strip().casefold()
    name = _SPLIT_SPELLINGS.get(name, name)
    return name if name in SPLITS else None
