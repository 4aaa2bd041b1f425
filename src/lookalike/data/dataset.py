"""A list of images with their labels, groups and splits."""

import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from lookalike.console import note, warn
from lookalike.data.cases import CaseFiles, case_input_of
from lookalike.data.labels import Classes, LabelKind, Labels
from lookalike.errors import LookalikeError, Message, some_of
from lookalike.io.faults import NO_PIXELS, NOT_AN_IMAGE, is_no_fault

SPLITS = ("train", "val", "test")
_SPLIT_SPELLINGS = {"training": "train", "valid": "val", "validation": "val", "dev": "val", "testing": "test"}


class Unlabelled(LookalikeError):
    """Labels were asked for, and the data have none."""


class UnnamedLabels(Unlabelled):
    """A column seems to hold them, but was not named."""


@dataclass(frozen=True, slots=True)
class Case:
    """One image, or one case of many. An empty text means "not known"."""

    path: Path
    label: str = ""
    group: str = ""
    split: str = ""
    digest: str = ""
    """A hash of the file or files, set once they have been read."""
    duplicate_of: str = ""
    """Images that show the same picture all have one of their digests here."""
    images: str = ""
    """For a case of many images, `CaseFiles.text`."""

    @property
    def input(self) -> Path | CaseFiles:
        return case_input_of(self.path, self.images)


@dataclass
class Dataset:
    cases: list[Case]
    skipped: dict[str, str] = field(default_factory=dict)
    """File or id → why it is not among the cases."""
    warnings: list[Message] = field(default_factory=list)
    kept: dict[Path, dict[str, str]] = field(default_factory=dict)
    """Each image's cells in the columns that were asked for."""
    has_group_column: bool = False
    grouped_by: str = ""
    """Where the groups came from, such as "the column lesion_id". It holds no id, so a report may show it."""
    groups_were_found: bool = False
    """Whether some groups came from a source that the user did not name."""
    id_columns: dict[str, dict[Path, str]] = field(default_factory=dict)
    """The table's columns that may give groups, with each file's cell. It is emptied once the groups are set."""
    running_numbers: set[str] = field(default_factory=set)
    """The groups whose id is a short number, such as P017, which another clinic may also have given out."""
    same_patients: bool | None = None
    """Whether an id that a run also has means the same patient. None leaves that to the evidence."""
    passed_over: Counter[str] = field(default_factory=Counter)
    """How many files of each kind, such as masks, are no images. Unlike those in `skipped`, they are no fault."""
    inner_folder: Path | None = None
    """The folder that was probably meant, if the one given only wraps it."""
    without_label: int = 0
    """How many rows or files were left out for having none."""
    unlabelled: list[Case] = field(default_factory=list)
    """Their images, for a run's gallery. They are not among the cases."""
    kind: LabelKind = field(default_factory=Classes)
    finding_columns: list[str] = field(default_factory=list)
    """If the findings were marked in columns, which say nothing of any other."""
    case_names: dict[Path, str] = field(default_factory=dict)
    """Each image's cell in the column of cases. A run never stores them, since they may name patients."""

    @property
    def has_cases(self) -> bool:
        return bool(self.cases) and all(case.images for case in self.cases)

    def inputs(self) -> list[Path | CaseFiles]:
        return [case.input for case in self.cases]

    @property
    def without_pixels(self) -> int:
        """How many DICOM files were directories, reports and the like."""
        return self.passed_over[_kind(NO_PIXELS)]

    @property
    def has_groups(self) -> bool:
        return any(case.group for case in self.cases)

    def __len__(self) -> int:
        return len(self.cases)

    def warn(self, text: str, names: Iterable[object] = (), limit: int = 8) -> None:
        """Say it now, and keep it for the report. Files, groups and the user's cells go in `names`, never in `text`."""
        if (message := Message(text, names, limit)) not in self.warnings:
            self.warnings.append(message)
            warn(message)

    def rows(self, split: str) -> np.ndarray:
        return np.flatnonzero([case.split == split for case in self.cases])

    def labels(self) -> np.ndarray:
        return np.array([case.label for case in self.cases])

    def classes(self, split: str | None = None) -> list[str]:
        return self.kind.classes(case.label for case in self.cases if split in (None, case.split))

    def numbered(self, classes: Sequence[str] = ()) -> Labels:
        """`classes` are a model's, and come first."""
        return self.kind.numbered([case.label for case in self.cases], classes)

    def memberships(self, rows: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """A row and a class for each class that an image is a case of. One with several findings has several."""
        chosen = range(len(self)) if rows is None else rows.tolist()
        pairs = [(row, part) for row in chosen for part in self.kind.parts(self.cases[row].label)]
        return np.array([row for row, _ in pairs], np.int64), np.array([part for _, part in pairs], str)

    def groups_of_classes(self, rows: np.ndarray | None = None) -> Counter[str]:
        """In how many groups each class occurs."""
        members, classes = self.memberships(rows)
        return Counter(label for label, _ in set(zip(classes.tolist(), self.groups()[members].tolist(), strict=True)))

    def groups(self) -> np.ndarray:
        """Number the sets of images that are joined by a shared group or by being duplicates."""
        groups = group_codes(case.group for case in self.cases)
        return connected(groups, group_codes(case.duplicate_of or case.digest for case in self.cases))

    def set_splits(self, splits: Sequence[str] | np.ndarray) -> None:
        names = (sys.intern(str(split)) for split in splits)  # Else each case would hold a copy.
        self.cases = [replace(case, split=name) for case, name in zip(self.cases, names, strict=True)]

    def set_digests(self, digests: Sequence[str], unreadable: dict[str, str]) -> None:
        """The `unreadable` move to `skipped`, and the other cases take the digests in turn."""
        readable = (case for case in self.cases if str(case.path) not in unreadable)
        self.cases = [replace(one, digest=digest) for one, digest in zip(readable, digests, strict=True)]
        self.skipped |= unreadable

    def drop_skipped(self) -> None:
        self.cases = [case for case in self.cases if str(case.path) not in self.skipped]
        self.check_skipped()

    def pass_over(self, kinds: dict[str, str]) -> None:
        """Count files, given by name with their kinds."""
        if kinds:
            self.passed_over.update(kinds.values())
            note(f"Passing over {len(kinds):,} files ({_counted(Counter(kinds.values()))}), such as {min(kinds)}.")

    def count_passed_over(self) -> None:
        """Sound files that hold no image, with pixels or without, move from `skipped` to `passed_over`."""
        names = [name for name, reason in self.skipped.items() if is_no_fault(reason)]
        self.pass_over({name: _kind(self.skipped.pop(name)) for name in names})

    def check_skipped(self) -> None:
        """List what was skipped, and stop if it is so much that the cause is probably systematic."""
        self.count_passed_over()
        if not self.skipped:
            if self.passed_over and not self.cases:
                raise LookalikeError(f"None of the files is an image ({_counted(self.passed_over)}). Check the path.")
            return
        total = len(self) + len(self.skipped)
        names = (f"{name} ({reason})" for name, reason in self.skipped.items())
        summary = f"{len(self.skipped)} of {total} images could not be read"
        if len(self.skipped) > max(3, 0.1 * total) or not self.cases:
            raise LookalikeError(
                f"{summary}, too many to go on: {some_of(names, 10)}. Repair or remove them, or check --images."
            )
        self.warn(f"{summary} and are skipped.", names, limit=10)


def class_counts(dataset: Dataset) -> Counter[tuple[str, str]]:
    """By class and split."""
    return Counter((part, one.split) for one in dataset.cases for part in dataset.kind.parts(one.label))


def duplicate_sets(dataset: Dataset) -> list[list[int]]:
    return rows_sharing(dataset, "duplicate_of")


def rows_sharing(dataset: Dataset, field: str) -> list[list[int]]:
    rows = defaultdict(list)
    for row, case in enumerate(dataset.cases):
        if key := getattr(case, field):
            rows[key].append(row)
    return [own for own in rows.values() if len(own) > 1]


def differing(dataset: Dataset, sets: list[list[int]], field: str) -> list[list[int]]:
    """The sets of rows whose cases differ in this field, such as the label or the split."""
    return [rows for rows in sets if len({getattr(dataset.cases[row], field) for row in rows} - {""}) > 1]


def _kind(reason: str) -> str:
    return re.sub(r"^an? ", "", reason.removeprefix(NOT_AN_IMAGE))


def _counted(kinds: Counter[str]) -> str:
    return ", ".join(f"{kind} {count:,}" for kind, count in kinds.most_common())


def group_codes(groups: Iterable[object]) -> np.ndarray:
    """Number the groups from 0. A blank group (empty, None or NaN) is a group of its own."""
    codes: dict[object, int] = {}
    keys = (object() if group is None or group != group or group == "" else group for group in groups)
    return np.array([codes.setdefault(key, len(codes)) for key in keys], dtype=np.int64)


def connected(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Number the sets of rows that are joined by sharing a code in either array. Both come from `group_codes`."""
    count = len(first)
    links = coo_array((np.ones(count), (first, second + count)), shape=(2 * count, 2 * count))
    return connected_components(links, directed=False)[1][first].astype(np.int64)


def rows_by(keys: np.ndarray) -> Iterator[tuple[Any, np.ndarray]]:
    """Each distinct key, in order, with its rows."""
    order = np.argsort(keys, kind="stable")
    values, starts = np.unique(keys[order], return_index=True)
    return zip(values.tolist(), np.split(order, starts[1:]), strict=False)


def split_named(text: str) -> str | None:
    name = text.strip().casefold()
    name = _SPLIT_SPELLINGS.get(name, name)
    return name if name in SPLITS else None
