"""All that the default rules know of the data."""

from dataclasses import dataclass

import numpy as np

from lookalike.data.dataset import SPLITS, Dataset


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

    @classmethod
    def of(cls, dataset: Dataset, sizes: np.ndarray) -> "DataSummary":
        train, val, test = (dataset.rows(split) for split in SPLITS)
        return cls(len(train), len(val), len(test), sorted(set(dataset.labels()[train].tolist())), sizes)

    @property
    def images(self) -> int:
        return self.train + self.val + self.test
