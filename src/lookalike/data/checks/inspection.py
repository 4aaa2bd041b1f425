"""What a data set holds, and what is wrong with it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lookalike.data.cache.survey import CASE, ViewsFor, survey
from lookalike.data.checks.duplicates import mark_duplicates
from lookalike.data.checks.flat_images import takes_window, warn_of_flat_images
from lookalike.data.checks.leaks import leaking_duplicates, leaking_groups
from lookalike.data.checks.near_duplicates import Pair
from lookalike.data.dataset import SPLITS, Dataset, differing, duplicate_sets, group_codes
from lookalike.data.images.raster import DERIVED_CAPTURE
from lookalike.data.images.tones import Window
from lookalike.data.splits import unscored_classes
from lookalike.storage.cache import Cache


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
