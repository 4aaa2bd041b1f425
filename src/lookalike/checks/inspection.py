"""Inspecting a data set: what it holds, what is wrong with it, and the remedies."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.ndimage import maximum_filter, minimum_filter

from lookalike.cache.survey import CASE, ViewsFor, survey
from lookalike.checks.duplicates import Pair, mark_duplicates
from lookalike.data.dataset import SPLITS, Dataset, differing, duplicate_sets, group_codes, rows_by
from lookalike.data.leaks import leaking_duplicates, leaking_groups
from lookalike.data.splits import unscored_classes
from lookalike.io.raster import DERIVED_CAPTURE, Window
from lookalike.storage.cache import Cache

# --- Images with nothing to see in them: those of one tone, and masks among photographs.

_SAME_TONE = 3
_NEARLY_ALL = 0.98
# A series may well end in a few empty slices.
_LEAST_BLANK, _LEAST_MASKS, _LEAST_PHOTOGRAPHS = 0.05, 0.02, 0.2
_LEAST_WINDOWED_MASKS = 0.2
_AT_ONCE = 4096


def takes_window(kind: str) -> bool:
    """A deep image's format has its depth after a comma, as in "PNG, 16 bits"."""
    return kind.startswith("DICOM") or "," in kind


def warn_of_flat_images(
    dataset: Dataset, grey: np.ndarray, formats: list[str], window: Window | None
) -> dict[str, list[int]]:
    """`grey` holds the samples' thumbnails: uint8 (N, side, side). Returns the rows of each warning."""
    parts = [_judged(grey[start : start + _AT_ONCE]) for start in range(0, len(grey), _AT_ONCE)]
    blank, mask_like, clipped = np.concatenate(parts, axis=1)
    windowed = np.array([takes_window(kind) for kind in formats])
    # A window that misses the tissue leaves a white body on a flat ground.
    if (clipped & windowed).mean() > 0.5:
        blank |= clipped & windowed
    mask_like &= ~blank
    # A window also flattens the last slices of a series, which show little but bone.
    if (mask_like & windowed).mean() < _LEAST_WINDOWED_MASKS:
        mask_like &= ~windowed

    def names(chosen: np.ndarray) -> list[str]:
        return [dataset.cases[row].path.name for row in np.flatnonzero(chosen)]

    labels, suspects = dataset.labels(), {}
    sizes = Counter(labels.tolist())
    fills_a_class = any(2 * count > sizes[label] for label, count in Counter(labels[blank].tolist()).items())
    if blank.mean() >= _LEAST_BLANK or fills_a_class:
        suspects["blank"] = np.flatnonzero(blank).tolist()
        remedy = _remedy(windowed[blank].mean() >= 0.5, window)
        dataset.warn(
            f"{blank.sum():,} of {len(blank):,} images come out in one tone, or nearly. {remedy}", names(blank), limit=4
        )
    if mask_like.sum() >= max(2, _LEAST_MASKS * len(blank)) and (~blank & ~mask_like).mean() >= _LEAST_PHOTOGRAPHS:
        suspects["mask"] = np.flatnonzero(mask_like).tolist()
        dataset.warn(
            f"These data seem to hold two kinds of file, since at least {mask_like.sum():,} of {len(blank):,} images "
            "have only a few flat tones. If they are masks, move them away, or list only the images in a table.",
            names(mask_like),
            limit=4,
        )
    return suspects


def _remedy(windowed: bool, window: Window | None) -> str:
    if not windowed:
        return "If they are empty or are masks, remove them. Otherwise export them again with more contrast."
    if window:
        return (
            "--window seems to miss their values. Leave it out, or move its centre if the files store their values "
            "with an offset, such as 1024 or 32768 for CT."
        )
    return "Their own window or range seems to miss what they show. Pass one that fits, as --window CENTRE,WIDTH."


def _judged(grey: np.ndarray) -> np.ndarray:
    """bool (3, N): of one tone; of a few flat tones; of those, with a part burnt out to white."""
    values = np.sort(grey.reshape(len(grey), -1), axis=1).astype(np.int16)
    blank = (np.abs(values - values[:, [values.shape[1] // 2]]) <= _SAME_TONE).mean(axis=1) >= _NEARLY_ALL
    flat = maximum_filter(grey, (1, 3, 3)) - minimum_filter(grey, (1, 3, 3)) <= 1
    # Shrinking blurs a mask's edges, but each stays near a flat part. Texture does not.
    only_edges = maximum_filter(flat, (1, 7, 7)).mean(axis=(1, 2)) >= _NEARLY_ALL
    plateaus = np.sort(np.where(flat, grey.astype(np.int16) // 8, -1).reshape(len(grey), -1), axis=1)
    levels = (np.diff(plateaus, axis=1) > 0).sum(axis=1)
    exactly_two = (np.diff(values, axis=1) > 0).sum(axis=1) == 1
    apart = plateaus[:, -1] - np.where(plateaus < 0, 32, plateaus).min(axis=1) >= 4
    mask_like = exactly_two | (only_edges & apart & (levels <= 5) & (flat.mean(axis=(1, 2)) >= 0.4))
    clipped = mask_like & ((values == 255).mean(axis=1) >= 0.05)
    return np.stack([blank, mask_like, clipped])


# --- What a data set holds, and what is wrong with it.


@dataclass(frozen=True)
class Inspection:
    dataset: Dataset
    window: Window | None
    sizes: np.ndarray
    """(N, 2) width and height."""
    formats: list[str]
    pairs: list[Pair]
    thumbnails: np.ndarray
    """(N, H, W), grey."""
    suspects: dict[str, list[int]]
    """The rows that may be no proper images, by what they seem to be."""
    counts: np.ndarray
    """How many images each case has."""
    faults: dict[int, Sequence[str]]
    """For the rows that have any, the faults in their geometry."""

    @property
    def image_sizes(self) -> np.ndarray:
        """A row for each image of each case."""
        return np.repeat(self.sizes, self.counts, axis=0)

    @property
    def images_in_cases(self) -> int:
        """How many images were read as parts of cases. Single image files do not count."""
        return int(self.counts[[name == CASE for name in self.formats]].sum())

    def facts(self) -> dict[str, Any]:
        """What `inspect --json` prints."""
        dataset, cases, sets = self.dataset, self.dataset.cases, duplicate_sets(self.dataset)

        def paths(sets: list[list[int]]) -> list[list[str]]:
            return [[str(cases[row].path) for row in rows] for rows in sets]

        splits, by_area = Counter(one.split for one in cases), self.sizes[np.argsort(self.sizes.prod(axis=1))]
        counts = Counter(dataset.memberships()[1].tolist())
        leaks = dict.fromkeys(map(tuple, leaking_duplicates(dataset) + leaking_groups(dataset)))
        return {
            "images": len(cases),
            "label_kind": dataset.kind.name,
            "classes": {name: counts[name] for name in dataset.kind.in_order(counts) if name},
            "groups": int(group_codes(one.group for one in cases).max()) + 1,
            "grouped_by": dataset.grouped_by,
            "splits": {split: splits[split] for split in SPLITS if splits[split]},
            "formats": dict(Counter(self.formats).most_common()),
            "sizes": dict(
                zip(("smallest", "median", "largest"), by_area[[0, len(cases) // 2, -1]].tolist(), strict=True)
            ),
            "unreadable": list(dataset.skipped),
            "reasons": dataset.skipped,
            "without_pixels": dataset.without_pixels,
            "passed_over": dict(dataset.passed_over.most_common()),
            "duplicates": paths(sets),
            "label_conflicts": paths(differing(dataset, sets, "label")),
            "leaks": paths(list(map(list, leaks))),
            "small_classes": unscored_classes(dataset),
            "warnings": dataset.warnings,
            "images_in_cases": self.images_in_cases,
            "case_faults": {str(cases[row].path): list(faults) for row, faults in self.faults.items()},
        }


def inspect_dataset(dataset: Dataset, window: Window | None, cache: Cache, views: ViewsFor | None = None) -> Inspection:
    """Reads every file. Unreadable ones move to `dataset.skipped`, and the others get their digests and duplicates."""
    classes = set(dataset.classes())
    found = survey(dataset, window, cache, views)
    if not dataset.cases:
        dataset.check_skipped()
    if lost := sorted(classes - set(dataset.classes())):
        dataset.warn(
            f"{len(lost):,} classes are left out, since none of their files is an image that can be read.", lost
        )
    suspects = warn_of_flat_images(dataset, found.thumbnails.grey, found.formats, window)
    captures = [row for row, kind in enumerate(found.formats) if kind == DERIVED_CAPTURE]
    if 0 < len(captures) < sum(kind.startswith("DICOM") for kind in found.formats):
        suspects["capture"] = captures
        dataset.warn(
            f"These data seem to hold two kinds of file, since {len(captures):,} DICOM files are derived secondary "
            "captures. If they are dose reports or saved screens, move them away, or list only the images in a table.",
            (dataset.cases[row].path.name for row in captures),
            limit=4,
        )
    if faulty := list(found.faults):
        suspects["case"] = faulty
        dataset.warn(
            f"{len(faulty):,} volumes or slides have a fault in their geometry or resolution.",
            (f"{'/'.join(dataset.cases[row].path.parts[-2:])} ({'; '.join(found.faults[row])})" for row in faulty),
        )
    pairs = mark_duplicates(dataset, found.thumbnails)
    if conflicts := differing(dataset, duplicate_sets(dataset), "label"):
        names = (" = ".join(dataset.cases[row].path.name for row in rows[:3]) for rows in conflicts)
        dataset.warn(f"{len(conflicts):,} sets of duplicates have more than one label.", names, limit=4)
    if window and not any(name == CASE or takes_window(name) for name in set(found.formats)):
        dataset.warn("--window changes nothing here, since it is for DICOM files and images of more than 8 bits.")
    return Inspection(
        dataset, window, found.sizes, found.formats, pairs, found.thumbnails.grey, suspects, found.counts, found.faults
    )


# --- Every finding of an inspection, with its files and its remedy.

_NEW_SPLIT = (
    "Pass --split none for a split that keeps them together. If you keep your split, the headline figures leave out "
    "the leaked images, and `with_leaks` has the figures of the whole split."
)
_MOVE = "move them out of the data, or list only the images in a table."
_SUSPECTS = {
    "blank": (
        "Images of one tone",
        "If they are empty, take them out. If DICOM files lose their content, pass --window CENTRE,WIDTH.",
    ),
    "mask": ("Images that look like masks", f"If they are masks, {_MOVE}"),
    "capture": ("Derived captures", f"If they are dose reports or saved screens, {_MOVE}"),
    "case": (
        "Cases with gaps, uneven spacing or no resolution",
        "They are read as they are. Export a series with gaps again. A slide's resolution belongs in its file.",
    ),
}
"""The title and the remedy of each of `Inspection.suspects`."""
UNREADABLE = "Unreadable or missing"
UNREADABLE_REMEDY = "Restore or export them again. If they lie in another folder, name it with --images."


@dataclass(frozen=True)
class Problem:
    kind: str
    remedy: str
    sets: list[list[int]]
    """The data set's rows that each finding of this kind concerns."""


def problems_of(inspection: Inspection) -> list[Problem]:
    """Those of the images that could be read."""
    dataset, sets = inspection.dataset, duplicate_sets(inspection.dataset)
    members, labels = dataset.memberships()
    classes = {label: members[places] for label, places in rows_by(labels)}
    conflicts, leaks = differing(dataset, sets, "label"), leaking_duplicates(dataset)
    listed = {rows[0] for rows in conflicts + leaks}
    found = [
        Problem(
            "Duplicates with different labels",
            "Look at the images side by side. If they show the same picture, correct the wrong label.",
            conflicts,
        ),
        Problem("Duplicates across splits", _NEW_SPLIT, leaks),
        Problem("Groups across splits", _NEW_SPLIT, leaking_groups(dataset)),
        Problem(
            "Other duplicates",
            "Nothing is needed, since each set counts as one group and stays in one split.",
            [rows for rows in sets if rows[0] not in listed],
        ),
        Problem(
            "Classes too small to evaluate",
            "Add cases, or give them the label of a related class. Six groups are enough.",
            [classes[label].tolist() for label in unscored_classes(dataset)],
        ),
        *(Problem(*_SUSPECTS[kind], [[row] for row in rows]) for kind, rows in inspection.suspects.items()),
    ]
    return [problem for problem in found if problem.sets]
