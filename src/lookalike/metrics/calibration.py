"""From logits to probabilities that can be trusted, and to the classes that cannot be ruled out."""

import math

import numpy as np
from scipy.special import log_softmax, softmax

from lookalike.data.labels import UNKNOWN

_FOLDS = 5
# Scales and biases keep within about this of the plain mean of the logits, unless the data insist.
_PRIOR_DEVIATION = 0.5


def fit_scales(logits: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For logits (P, N, C) of P probes: an inverse temperature for each probe (P,), and a bias for each class (C,)."""
    from scipy.optimize import minimize  # Slow to import, and a search needs none of it.

    logits, labels = logits[:, labels != UNKNOWN], labels[labels != UNKNOWN]
    probes, count, classes = logits.shape
    prior, rows = np.r_[np.full(probes, 1 / probes), np.zeros(classes)], np.arange(count)

    def loss(values: np.ndarray) -> tuple[float, np.ndarray]:
        logs = log_softmax(np.tensordot(values[:probes], logits, 1) + values[probes:], axis=1)
        errors, offset = np.exp(logs), (values - prior) / _PRIOR_DEVIATION
        errors[rows, labels] -= 1
        gradient = np.r_[np.tensordot(logits, errors, 2), errors.sum(axis=0)] + offset / _PRIOR_DEVIATION
        return offset @ offset / 2 - logs[rows, labels].sum(), gradient

    found = minimize(loss, prior, jac=True, bounds=[(0, None)] * probes + [(None, None)] * classes).x
    return found[:probes], found[probes:]


def held_out_probabilities(logits: np.ndarray, labels: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """(N, C), each row under scales that were fitted without its group."""
    folds, probabilities = np.unique(groups, return_inverse=True)[1] % _FOLDS, np.empty(logits.shape[1:])
    for own in (folds == fold for fold in np.unique(folds)):
        scales, bias = fit_scales(logits[:, ~own], labels[~own])
        probabilities[own] = softmax(np.tensordot(scales, logits[:, own], 1) + bias, axis=1)
    return probabilities


def conformal_thresholds(
    scores: np.ndarray, labels: np.ndarray, groups: np.ndarray, classes: int, level: float
) -> np.ndarray:
    """(C,): an image of a new group has at least this probability for its class, with a chance of `level` or more.

    `scores` (N,) are held-out images' probabilities for their own class. Images of one group are not independent, so
    each group has the same weight, which its images share, and the new group has that weight too. This is hierarchical
    conformal prediction. A class with too few groups gets 0.
    """
    thresholds = np.zeros(classes)
    for label in range(classes):
        rows = np.flatnonzero(labels == label)
        rows = rows[np.argsort(scores[rows])]
        _, members, sizes = np.unique(groups[rows], return_inverse=True, return_counts=True)
        weights = 1 / sizes[members]
        # The weight below each score, if the whole new group should fall below it too.
        missed = 1 + np.cumsum(weights) - weights
        if allowed := np.count_nonzero(missed <= (1 - level) * (len(sizes) + 1) + 1e-9):
            thresholds[label] = scores[rows[allowed - 1]]
    return thresholds


def fewest_groups(level: float) -> int:
    """How many validation groups a class needs before it can be ruled out."""
    return math.ceil(1 / (1 - level) - 1e-9) - 1
