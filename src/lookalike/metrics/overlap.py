"""How well masks agree: Dice and IoU of each image, and their means."""

from collections.abc import Sequence

import numpy as np

from lookalike.metrics.intervals import Metrics, as_metrics, share

Count = np.ndarray | np.integer | int
THRESHOLDS = np.arange(1, 50) / 50


def dice(found: np.ndarray, truth: np.ndarray) -> float:
    """Two empty masks score 1."""
    return float(_dice(np.count_nonzero(found & truth), np.count_nonzero(found), np.count_nonzero(truth)))


def dice_by_threshold(values: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """The Dice of `values > t` for each of `THRESHOLDS`."""
    passed = np.searchsorted(THRESHOLDS, values)
    counts = (np.bincount(part, minlength=len(THRESHOLDS) + 1) for part in (passed[truth], passed.ravel()))
    both, found = (count[::-1].cumsum()[::-1][1:] for count in counts)
    return _dice(both, found, np.count_nonzero(truth))


def _dice(both: Count, found: Count, true: Count) -> np.ndarray:
    return np.where(found + true > 0, 2 * both / np.maximum(found + true, 1), 1.0)


def overlap_metrics(dices: Sequence[float] | np.ndarray, groups: np.ndarray) -> Metrics:
    """Means over images, with 95% intervals."""
    values = np.asarray(dices)
    estimates = {"dice": share(values, groups), "iou": share(values / (2 - values), groups)}
    return as_metrics(estimates) | {"images": len(values)}
