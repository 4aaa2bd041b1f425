"""All that the default rules know of the data."""

from dataclasses import dataclass, field

import numpy as np

from lookalike.data.checks.inspection import Inspection
from lookalike.data.dataset import SPLITS
from lookalike.data.labels import LabelKind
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
    label_kind: LabelKind = field(default_factory=LabelKind)

    @classmethod
    def of(cls, inspection: Inspection) -> "DataSummary":
        dataset = inspection.dataset
        train, val, test = (dataset.rows(split) for split in SPLITS)
        flips = suitable_flips(inspection.thumbnails[train], dataset.groups()[train])
        counts = len(train), len(val), len(test)
        return cls(*counts, dataset.classes("train"), inspection.sizes, flips, len(dataset.unlabelled), dataset.kind)

    @property
    def images(self) -> int:
        return self.train + self.val + self.test + self.unlabelled
