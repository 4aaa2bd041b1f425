"""A list of images with their labels, groups and splits."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from lookalike.console import note, warn
from lookalike.errors import LookalikeError, Message, some_of

SPLITS = ("train", "val", "test")
NO_PIXELS = "a DICOM file without pixels"
NOT_AN_IMAGE = "not an image: "
"""Opens the reason for a file that is sound, but holds something else, such as a segmentation."""
_SPLIT_SPELLINGS = {"training": "train", "valid": "val", "validation": "val", "dev": "val", "testing": "test"}


class Unlabelled(LookalikeError):
    """Labels were asked for, and the data have none."""


@dataclass(frozen=True)
class Sample:
    """One image. An empty text means "not known"; `digest` is a hash of the file, set once it has been read."""

    path: Path
    label: str = ""
    group: str = ""
    split: str = ""
    digest: str = ""
    duplicate_of: str = ""
    """Images that show the same picture all have one of their digests here."""


@dataclass
class Dataset:
    samples: list[Sample]
    skipped: dict[str, str] = field(default_factory=dict)
    """File or id → why it is not among the samples."""
    warnings: list[str] = field(default_factory=list)
    kept: dict[Path, dict[str, str]] = field(default_factory=dict)
    """Each image's cells in the columns that were asked for."""
    has_group_column: bool = False
    without_pixels: int = 0
    """How many DICOM files were directories, reports and the like."""

    def __len__(self) -> int:
        return len(self.samples)

    def warn(self, text: str, names: Iterable[object] = (), limit: int = 8) -> None:
        """Say it now, and keep it for the report. Files, groups and the user's cells go in `names`, never in `text`."""
        if (message := Message(text, names, limit)) not in self.warnings:
            self.warnings.append(message)
            warn(message)

    def rows(self, split: str) -> np.ndarray:
        return np.flatnonzero([sample.split == split for sample in self.samples])

    def labels(self) -> np.ndarray:
        return np.array([sample.label for sample in self.samples])

    def groups(self) -> np.ndarray:
        """Number the sets of images that are joined by a shared group or by being duplicates."""
        count = len(self)
        groups = group_codes(sample.group for sample in self.samples)
        files = group_codes(sample.duplicate_of or sample.digest for sample in self.samples)
        links = coo_array((np.ones(count), (groups, files + count)), shape=(2 * count, 2 * count))
        return connected_components(links, directed=False)[1][groups].astype(np.int64)

    def set_splits(self, splits: Sequence[str] | np.ndarray) -> None:
        self.samples = [replace(sample, split=str(split)) for sample, split in zip(self.samples, splits, strict=True)]

    def drop_skipped(self) -> None:
        self.samples = [sample for sample in self.samples if str(sample.path) not in self.skipped]
        self.check_skipped()

    def count_without_pixels(self) -> None:
        """They are no fault, and so leave `skipped`."""
        if names := [name for name, reason in self.skipped.items() if reason == NO_PIXELS]:
            self.without_pixels += len(names)
            note(f"Passing over {len(names):,} DICOM files without pixels, such as directories and reports.")
        for name in names:
            del self.skipped[name]

    def check_skipped(self) -> None:
        """List what was skipped, and stop if it is so much that the cause is probably systematic."""
        self.count_without_pixels()
        if not self.skipped:
            if self.without_pixels and not self.samples:
                raise LookalikeError("None of the DICOM files has pixels. Check the path.")
            return
        total = len(self) + len(self.skipped)
        listing = some_of((f"{name} ({reason})" for name, reason in self.skipped.items()), limit=10)
        summary = f"{len(self.skipped)} of {total} images could not be read"
        if len(self.skipped) > max(3, 0.1 * total) or not self.samples:
            raise LookalikeError(f"{summary}, too many to go on: {listing}. Repair or remove them, or check --images.")
        self.warn(f"{summary} and are skipped: {listing}.")


def group_codes(groups: Iterable[object]) -> np.ndarray:
    """Number the groups from 0. A blank group (empty, None or NaN) is a group of its own."""
    codes: dict[object, int] = {}
    keys = (object() if group is None or group != group or group == "" else group for group in groups)
    return np.array([codes.setdefault(key, len(codes)) for key in keys], dtype=np.int64)


def split_named(text: str) -> str | None:
    name = text.strip().casefold()
    name = _SPLIT_SPELLINGS.get(name, name)
    return name if name in SPLITS else None
