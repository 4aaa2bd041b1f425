"""The overlap of predicted and true masks: each image's Dice score, and the mean Dice and IoU."""

from collections.abc import Sequence

import numpy as np

from lookalike.metrics.intervals import Metrics, as_metrics, share

Count = np.ndarray | np.integer | int
THRESHOLDS = np.arange(1, 50) / 50


def dice(predicted: np.ndarray, truth: np.ndarray) -> float:
    """Return the Dice score of two boolean masks. Two empty masks score 1."""
    return float(_dice(np.count_nonzero(predicted & truth), np.count_nonzero(predicted), np.count_nonzero(truth)))


def dice_by_threshold(values: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Return the Dice score of the mask `values > t` against `truth`, for each threshold t in `THRESHOLDS`."""
    passed = np.searchsorted(THRESHOLDS, values)
    counts = (np.bincount(part, minlength=len(THRESHOLDS) + 1) for part in (passed[truth], passed.ravel()))
    both, predicted = (count[::-1].cumsum()[::-1][1:] for count in counts)
    return _dice(both, predicted, np.count_nonzero(truth))


def _dice(both: Count, predicted: Count, true: Count) -> np.ndarray:
    return np.where(predicted + true > 0, 2 * both / np.maximum(predicted + true, 1), 1.0)


def overlap_metrics(dices: Sequence[float] | np.ndarray, groups: np.ndarray) -> Metrics:
    """Return the mean Dice and mean IoU over the images with their 95% intervals, given each image's Dice score."""
    values = np.asarray(dices)
    estimates = {"dice": share(values, groups), "iou": share(values / (2 - values), groups)}
    return as_metrics(estimates) | {"images": len(values)}
