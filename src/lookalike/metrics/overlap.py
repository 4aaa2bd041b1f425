"""The overlap of predicted and true masks: each image's Dice score, and the mean Dice and IoU."""

from collections.abc import Sequence

import numpy as np

from lookalike.metrics.intervals import Metrics, as_metrics, share

THRESHOLDS = np.arange(1, 50) / 50


def dice(predicted: np.ndarray, truth: np.ndarray) -> float:
    """Return the Dice score of two boolean masks. Two empty masks score 1."""
    return float(dice_of(overlap(predicted, truth)))


def overlap(predicted: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Return three counts of pixels: those in both masks, in the predicted mask and in the true mask.

    The counts of a volume are the sums of its slices' counts.
    """
    return np.array([np.count_nonzero(mask) for mask in (predicted & truth, predicted, truth)])


def overlap_by_threshold(values: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Return the `overlap` of the mask `values > t` with `truth` for each threshold t in `THRESHOLDS`, as (T, 3)."""
    passed = np.searchsorted(THRESHOLDS, values)
    counts = (np.bincount(part, minlength=len(THRESHOLDS) + 1) for part in (passed[truth], passed.ravel()))
    both, predicted = (count[::-1].cumsum()[::-1][1:] for count in counts)
    return np.stack([both, predicted, np.full_like(both, np.count_nonzero(truth))], axis=1)


def dice_of(counts: np.ndarray) -> np.ndarray:
    """Return the Dice scores (...) for `overlap` counts (..., 3)."""
    both, predicted, true = np.moveaxis(counts, -1, 0)
    return np.where(predicted + true > 0, 2 * both / np.maximum(predicted + true, 1e-9), 1.0)


def mean_over_structures(scores: np.ndarray) -> np.ndarray:
    """Return each case's mean of its scores (N, K), in which NaN stands for a structure that is in neither mask.

    A case without any structure scores 1.
    """
    return np.nanmean(np.where(np.isnan(scores).all(axis=1, keepdims=True), 1, scores), axis=1)


def overlap_metrics(dices: Sequence[float] | np.ndarray, groups: np.ndarray) -> Metrics:
    """Return the mean Dice and mean IoU over the cases with their 95% intervals, given Dice scores (N,) or (N, K)."""
    values = np.reshape(dices, (len(dices), -1))
    scores = {"dice": values, "iou": values / (2 - values)}
    estimates = {name: share(mean_over_structures(of_cases), groups) for name, of_cases in scores.items()}
    return as_metrics(estimates) | {"images": len(values)}
