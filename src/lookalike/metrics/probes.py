"""Linear probes on fixed features, and the calibration of their probabilities."""

import math
import warnings
from collections.abc import Iterator, Sequence

import numpy as np
from scipy.special import log_softmax, softmax

from lookalike.data.dataset import rows_by
from lookalike.data.labels import UNKNOWN
from lookalike.data.splits import deal_folds
from lookalike.metrics.intervals import Estimate, effective_groups, from_influence
from lookalike.metrics.predictions import Ranking
from lookalike.metrics.retrieval import Embedded

# --- Linear probes: logistic regression on fixed features.

# Inverse penalties, on standardised features. The first serves without validation.
_PENALTIES = (0.01, 0.001, 0.1)
_LANDMARKS = 2000


def fit_probe(train: np.ndarray, labels: np.ndarray, val: np.ndarray, val_labels: np.ndarray) -> np.ndarray:
    """The one whose penalty validates best."""
    if not len(val):
        return probe_with(_PENALTIES[0], train, labels)
    probes = _probes(_PENALTIES, train, labels)
    return max(probes, key=lambda one: log_softmax(logits_of(one, val), axis=1)[np.arange(len(val)), val_labels].sum())


def probe_with(inverse_penalty: float, train: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Logistic regression on standardised features: weights (F + 1, C), whose last row is the bias."""
    return next(_probes([inverse_penalty], train, labels))


def _probes(inverse_penalties: Sequence[float], train: np.ndarray, labels: np.ndarray) -> Iterator[np.ndarray]:
    if len(np.unique(labels)) < 2:
        # A finding that no image has, or lacks. The rule of succession keeps the other answer possible.
        yield np.vstack([np.zeros((train.shape[1], 2)), np.log(np.bincount(labels, minlength=2) + 1)])
        return
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression
    from sklearn.preprocessing import StandardScaler

    scaler = StandardScaler().fit(train.astype(np.float64))
    standardised = scaler.transform(train)
    for inverse_penalty in inverse_penalties:
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            model = LogisticRegression(C=inverse_penalty, max_iter=200).fit(standardised, labels)
        weights = model.coef_ / scaler.scale_
        probe = np.vstack([weights.T, model.intercept_ - weights @ scaler.mean_])
        # Two classes come as one logit.
        yield probe if probe.shape[1] > 1 else np.hstack([-probe, probe]) / 2


def kernel_features(features: np.ndarray) -> np.ndarray:
    """Those on which a linear probe acts as one with a Gaussian kernel on standardised `features` (Nyström)."""
    from sklearn.kernel_approximation import Nystroem

    return Nystroem(n_components=min(len(features), _LANDMARKS), random_state=0).fit_transform(features)


def logits_of(probe: np.ndarray, features: np.ndarray) -> np.ndarray:
    return features @ probe[:-1] + probe[-1]


# --- From logits to probabilities that can be trusted, and to the classes that cannot be ruled out.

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


# --- How well an embedding tells something else about images of one class, such as their hospital.

_PREDICTABILITY_FOLDS, _FEWEST_GROUPS = 5, 10


def predictability(embedded: Embedded, values: np.ndarray) -> Estimate | None:
    """The AUROC of a held-out linear probe for `values` (N,), on pairs of images of the same class.

    0.5 means that the embedding knows no more of them than the class tells. None if there are too few such pairs.
    """
    common = [value for value, rows in rows_by(values) if len(np.unique(embedded.groups[rows])) >= _FEWEST_GROUPS]
    if len(common) < 2:
        return None
    embedded, values = embedded[kept := np.isin(values, common)], np.searchsorted(common, values[kept])
    vectors, folds = embedded.vectors.copy(), deal_folds(values, embedded.groups, _PREDICTABILITY_FOLDS, 0)
    for _, rows in rows_by(embedded.labels):
        vectors[rows] -= vectors[rows].mean(axis=0)

    area, total, influence, is_paired = 0.0, 0.0, np.zeros(len(values)), np.zeros(len(values), bool)
    for fold in range(folds.max() + 1):
        held_out, rest = np.flatnonzero(folds == fold), folds != fold
        probe = fit_probe(vectors[rest], values[rest], vectors[:0], values[:0])
        # Only within a fold, since the probes of two folds have other offsets.
        for rows in (held_out[own] for _, own in rows_by(embedded.labels[held_out])):
            scores, present = log_softmax(logits_of(probe, vectors[rows]), axis=1), np.unique(values[rows])
            for value in present if len(present) > 1 else ():
                ranking = Ranking(scores[:, value], is_positive := values[rows] == value)
                weight = is_positive.sum() * (1 - is_positive.mean())  # Van Elteren's, for strata.
                area, total, is_paired[rows] = area + weight * ranking.area(), total + weight, True
                influence[rows] += weight * ranking.influence
    if len(np.unique(embedded.groups[is_paired])) < 2 * _FEWEST_GROUPS:
        return None
    # Each of two images also helps to score the other, which doubles the variance where nothing is to be learned.
    units = effective_groups(embedded.groups[is_paired])
    return from_influence(float(area / total), np.sqrt(2) * influence / total, embedded.groups, units)
