"""All that the default rules know of the data."""

from dataclasses import dataclass, field

import numpy as np

from lookalike.data.checks.inspection import Inspection
from lookalike.data.dataset import SPLITS
from lookalike.data.labels import Classes, LabelKind
from lookalike.data.orientation import suitable_flips


@dataclass(frozen=True)
class DataSummary:
    train: int
    val: int
    test: int
    """Numbers of images."""
    classes: list[str]
    """Those of the training split."""
    sizes: np.ndarray
    """(N, 2): the images' widths and heights."""
    flips: tuple[bool, bool] = True, True
    """Whether horizontal and vertical flips suit the training images."""
    unlabelled: int = 0
    """Further images, which only the gallery gets."""
    label_kind: LabelKind = field(default_factory=Classes)
    largest_case: int = 0
    """The images of the largest case, if there are cases."""

    @classmethod
    def of(cls, inspection: Inspection) -> "DataSummary":
        dataset = inspection.dataset
        train, val, test = (dataset.rows(split) for split in SPLITS)
        flips = suitable_flips(inspection.thumbnails, dataset.groups(), train)
        own = inspection.counts
        counts = int(own[train].sum()), int(own[val].sum()), int(own[test].sum())
        return cls(
            *counts,
            dataset.classes("train"),
            inspection.image_sizes,
            flips,
            round(len(dataset.unlabelled) * own.mean()),
            dataset.kind,
            int(own.max()) if inspection.images_in_cases else 0,
        )

    @property
    def images(self) -> int:
        return self.train + self.val + self.test + self.unlabelled
