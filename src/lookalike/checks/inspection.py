"""Inspecting a data set: what it holds, what is wrong with it, and how to mend each problem."""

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
from lookalike.data.planes import VolumeFacts
from lookalike.data.splits import unscored_classes
from lookalike.errors import counted
from lookalike.io.archives import is_member
from lookalike.io.raster import DERIVED_CAPTURE, Window
from lookalike.storage.cache import Cache

_GREY_LEVEL_TOLERANCE = 3
_NEARLY_ALL = 0.98
# The shares of all images at which a warning is given. A few blank images are normal, as at the ends of a series.
_LEAST_BLANK, _LEAST_MASKS, _LEAST_PHOTOGRAPHS = 0.05, 0.02, 0.2
_LEAST_WINDOWED_MASKS = 0.2
_IMAGES_AT_ONCE = 4096

_NEW_SPLIT = (
    "Pass --split none, without --start-from or --split-from, for a new split that keeps these images together. "
    "If you keep your split, the main metrics leave out the leaked images, and `with_leaks` has the metrics of "
    "the whole split."
)
_MOVE = "move them out of the data, or list only the images in a table."
_SUSPECT_TEXTS = {
    "blank": (
        "Images of one grey level",
        "If these images are empty, remove them. If they are DICOM files with content, pass --window CENTRE,WIDTH.",
    ),
    "mask": ("Images that look like masks", f"If they are masks, {_MOVE}"),
    "capture": ("Derived captures", f"If they are dose reports or saved screens, {_MOVE}"),
    "case": (
        "Cases with gaps, uneven spacing or no resolution",
        "These cases are used as they are. If a series has gaps, export it again. If a slide has no resolution, "
        "save it again with its resolution.",
    ),
}
"""The title and the remedy that the inspection's page shows for each kind of problem in `Inspection.suspects`."""
UNREADABLE = "Unreadable or missing"
UNREADABLE_REMEDY = "Restore or export them again. If they lie in another folder, name it with --images."


@dataclass(frozen=True)
class Inspection:
    """What reading every file of a data set revealed. Its arrays and lists have an entry for each readable case."""

    dataset: Dataset
    window: Window | None
    sizes: np.ndarray
    """The width and height (N, 2) of each case's images, in pixels."""
    formats: list[str]
    pairs: list[Pair]
    """The pairs of cases that link the sets of duplicates."""
    thumbnails: np.ndarray
    """A small grey thumbnail (N, H, W) of each case."""
    suspects: dict[str, list[int]]
    """The rows of the cases that may be faulty, by the kind of problem: "blank", "mask", "capture" or "case"."""
    counts: np.ndarray
    """The number of images (N,) in each case."""
    faults: dict[int, Sequence[str]]
    """Descriptions of the faults in a volume's or slide's geometry or resolution, by the row of each faulty case."""
    volumes: Sequence[VolumeFacts]
    """The volumes of each case. It is empty for a data set of single images."""

    @property
    def images_in_cases(self) -> int:
        """The total number of images in cases of several images, such as volumes. Single image files do not count."""
        return int(self.counts[[name == CASE for name in self.formats]].sum())

    def facts(self) -> dict[str, Any]:
        """Return the summary of the data set that `inspect --json` prints."""
        dataset, cases, sets = self.dataset, self.dataset.cases, duplicate_sets(self.dataset)

        def paths(sets: list[list[int]]) -> list[list[str]]:
            return [[str(cases[row].path) for row in rows] for rows in sets]

        splits, by_area = Counter(case.split for case in cases), self.sizes[np.argsort(self.sizes.prod(axis=1))]
        counts = Counter(dataset.memberships()[1].tolist())
        leaks = dict.fromkeys(map(tuple, leaking_duplicates(dataset) + leaking_groups(dataset)))
        return {
            "images": len(cases),
            "label_kind": dataset.kind.name,
            "classes": {name: counts[name] for name in dataset.kind.in_order(counts) if name},
            "groups": int(group_codes(case.group for case in cases).max()) + 1,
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


@dataclass(frozen=True)
class Problem:
    """One kind of problem in a data set, with its remedy and every place where it occurs."""

    kind: str
    remedy: str
    sets: list[list[int]]
    """For each occurrence of the problem, the rows of the cases involved, such as one set of duplicates."""


def inspect_dataset(dataset: Dataset, window: Window | None, cache: Cache, views: ViewsFor | None = None) -> Inspection:
    """Read every file of the data set, warn of the problems found, and return the inspection.

    The data set is changed in place: unreadable files move to `dataset.skipped`, and each remaining case gets its
    digest and its `duplicate_of`.
    """
    classes = set(dataset.classes())
    surveyed = survey(dataset, window, cache, views)
    if not dataset.cases:
        dataset.check_skipped()
    if lost := sorted(classes - set(dataset.classes())):
        dataset.warn(
            f"{counted(len(lost), 'class is', 'classes are')} left out, for lack of any image that can be read.", lost
        )
    suspects = warn_of_flat_images(dataset, surveyed.thumbnails.grey, surveyed.formats, window)
    captures = [row for row, kind in enumerate(surveyed.formats) if kind == DERIVED_CAPTURE]
    if 0 < len(captures) < sum(kind.startswith("DICOM") for kind in surveyed.formats):
        suspects["capture"] = captures
        dataset.warn(
            f"These data seem to hold two kinds of file, since they include "
            f"{counted(len(captures), 'derived secondary capture')} in DICOM. "
            "If such files are dose reports or saved screens, move them away, or list only the images in a table.",
            (dataset.cases[row].path.name for row in captures),
            limit=4,
        )
    if faulty := list(surveyed.faults):
        suspects["case"] = faulty
        dataset.warn(
            f"{counted(len(faulty), 'volume or slide has', 'volumes or slides have')} a faulty geometry or resolution.",
            (f"{'/'.join(dataset.cases[row].path.parts[-2:])} ({'; '.join(surveyed.faults[row])})" for row in faulty),
        )
    pairs = mark_duplicates(dataset, surveyed.thumbnails)
    if conflicts := differing(dataset, duplicate_sets(dataset), "label"):
        names = (" = ".join(dataset.cases[row].path.name for row in rows[:3]) for rows in conflicts)
        dataset.warn(
            f"{counted(len(conflicts), 'set of duplicates has', 'sets of duplicates have')} more than one label.",
            names,
            limit=4,
        )
    if window and not any(name == CASE or takes_window(name) for name in set(surveyed.formats)):
        dataset.warn("--window changes nothing here, since it is for DICOM files and images of more than 8 bits.")
    return Inspection(
        dataset,
        window,
        surveyed.sizes,
        surveyed.formats,
        pairs,
        surveyed.thumbnails.grey,
        suspects,
        surveyed.counts,
        surveyed.faults,
        surveyed.volumes,
    )


def problems_of(inspection: Inspection) -> list[Problem]:
    """Return the problems found among the readable images. Unreadable files are in `dataset.skipped`."""
    dataset, sets = inspection.dataset, duplicate_sets(inspection.dataset)
    members, labels = dataset.memberships()
    classes = {label: members[places] for label, places in rows_by(labels)}
    conflicts, leaks = differing(dataset, sets, "label"), leaking_duplicates(dataset)
    listed = {rows[0] for rows in conflicts + leaks}
    problems = [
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
            "Add cases to these classes, or merge each into a related class. Six groups in a class are enough.",
            [classes[label].tolist() for label in unscored_classes(dataset)],
        ),
        *(Problem(*_SUSPECT_TEXTS[kind], [[row] for row in rows]) for kind, rows in inspection.suspects.items()),
    ]
    return [problem for problem in problems if problem.sets]


def takes_window(kind: str) -> bool:
    """Return whether `--window` applies to images of this format, which it does for DICOM and for more than 8 bits.

    The name of a format with more than 8 bits gives the depth after a comma, as in "PNG, 16 bits".
    """
    return kind.startswith("DICOM") or "," in kind


def warn_of_flat_images(
    dataset: Dataset, grey: np.ndarray, formats: list[str], window: Window | None
) -> dict[str, list[int]]:
    """Warn if many images are blank, or if masks seem to be mixed in with the images.

    `grey` holds each case's uint8 thumbnail (N, side, side). Return the suspect rows under "blank" and "mask".
    """
    parts = [
        _classify_flat_images(grey[start : start + _IMAGES_AT_ONCE]) for start in range(0, len(grey), _IMAGES_AT_ONCE)
    ]
    blank, mask_like, clipped = np.concatenate(parts, axis=1)
    windowed = np.array([takes_window(kind) for kind in formats])
    # A window that misses the tissue's values leaves a white body on a flat background.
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
        remedy = _remedy_for_blank_images(windowed[blank].mean() >= 0.5, window)
        dataset.warn(
            f"{blank.sum():,} of {len(blank):,} images come out in one grey level, or nearly. {remedy}",
            names(blank),
            limit=4,
        )
    # The rows of an archive's array are all of one kind, such as shapes with smoother or rougher outlines.
    mask_like[[row for row in np.flatnonzero(mask_like) if is_member(dataset.cases[row].path)]] = False
    if mask_like.sum() >= max(2, _LEAST_MASKS * len(blank)) and (~blank & ~mask_like).mean() >= _LEAST_PHOTOGRAPHS:
        suspects["mask"] = np.flatnonzero(mask_like).tolist()
        dataset.warn(
            f"These data seem to hold two kinds of file, since at least {mask_like.sum():,} of {len(blank):,} "
            "images have only a few flat grey levels. If they are masks, move them away, or list only the images "
            "in a table.",
            names(mask_like),
            limit=4,
        )
    return suspects


def _remedy_for_blank_images(windowed: bool, window: Window | None) -> str:
    if not windowed:
        return "If they are empty or are masks, remove them. Otherwise export them again with more contrast."
    if window:
        return (
            "--window seems to miss the pixel values of these images. Leave it out, or move its centre if the "
            "files store their values with an offset, such as 1024 or 32768 for CT."
        )
    return (
        "The files' own window or range of values seems to hide their content. Pass a window that fits, as "
        "--window CENTRE,WIDTH."
    )


def _classify_flat_images(grey: np.ndarray) -> np.ndarray:
    """Return three boolean rows (3, N) that say for each thumbnail whether it is blank, mask-like and clipped.

    A blank image has nearly one grey level. A mask-like image has a few flat grey levels. A clipped image is mask-like
    and partly pure white.
    """
    values = np.sort(grey.reshape(len(grey), -1), axis=1).astype(np.int16)
    blank = (np.abs(values - values[:, [values.shape[1] // 2]]) <= _GREY_LEVEL_TOLERANCE).mean(axis=1) >= _NEARLY_ALL
    flat = maximum_filter(grey, (1, 3, 3)) - minimum_filter(grey, (1, 3, 3)) <= 1
    # Shrinking blurs a mask's edges, but every pixel stays close to a flat region. In a textured image it does not.
    only_edges = maximum_filter(flat, (1, 7, 7)).mean(axis=(1, 2)) >= _NEARLY_ALL
    plateaus = np.sort(np.where(flat, grey.astype(np.int16) // 8, -1).reshape(len(grey), -1), axis=1)
    levels = (np.diff(plateaus, axis=1) > 0).sum(axis=1)
    exactly_two = (np.diff(values, axis=1) > 0).sum(axis=1) == 1
    apart = plateaus[:, -1] - np.where(plateaus < 0, 32, plateaus).min(axis=1) >= 4
    mask_like = exactly_two | (only_edges & apart & (levels <= 5) & (flat.mean(axis=(1, 2)) >= 0.4))
    clipped = mask_like & ((values == 255).mean(axis=1) >= 0.05)
    return np.stack([blank, mask_like, clipped])
