"""Linear probes (logistic regression on fixed features), the calibration of their probabilities, and conformal sets."""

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

# The inverse L2 penalties (scikit-learn's C) to try. The first is used when there are no validation images.
_PENALTIES = (0.01, 0.001, 0.1)
_KERNEL_LANDMARKS = 2000
_LEAST_SHARE_OF_THE_DEVIATION = 1e-3

_CALIBRATION_FOLDS = 5
# The standard deviation of a Gaussian prior that keeps the calibration close to the plain mean of the probes' logits.
_PRIOR_DEVIATION = 0.5

_PREDICTABILITY_FOLDS, _FEWEST_GROUPS_OF_A_VALUE = 5, 10


def standardisation(features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and the scale (F,) that standardise each feature.

    A feature that varies only by rounding, as a dimension does that whitening has projected out, gets an infinite
    scale. A probe would otherwise give it a huge weight, and predictions would depend on the runtime's rounding.
    """
    deviations = features.std(axis=0, dtype=np.float64)
    is_informative = deviations > _LEAST_SHARE_OF_THE_DEVIATION * deviations.mean()
    return features.mean(axis=0, dtype=np.float64), np.where(is_informative, deviations, np.inf)


def fit_probe(train: np.ndarray, labels: np.ndarray, val: np.ndarray, val_labels: np.ndarray) -> np.ndarray:
    """Fit a probe with each penalty, and return the probe with the highest log-likelihood on the validation images."""
    if not len(val):
        return probe_with(_PENALTIES[0], train, labels)
    probes = _probes(_PENALTIES, train, labels)
    return max(
        probes, key=lambda probe: log_softmax(logits_of(probe, val), axis=1)[np.arange(len(val)), val_labels].sum()
    )


def probe_with(inverse_penalty: float, train: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Fit logistic regression with this penalty, and return its weights (F + 1, C), whose last row is the bias.

    The features are standardised for the fit, but the weights apply to the features as given.
    """
    return next(_probes([inverse_penalty], train, labels))


def _probes(inverse_penalties: Sequence[float], train: np.ndarray, labels: np.ndarray) -> Iterator[np.ndarray]:
    if len(np.unique(labels)) < 2:
        # A finding is present in all images or in none. Adding one to each count keeps both outcomes possible.
        yield np.vstack([np.zeros((train.shape[1], 2)), np.log(np.bincount(labels, minlength=2) + 1)])
        return
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression

    mean, scale = standardisation(train)
    standardised = ((train - mean) / scale).astype(np.result_type(train, np.float32))
    for inverse_penalty in inverse_penalties:
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            model = LogisticRegression(C=inverse_penalty, max_iter=200).fit(standardised, labels)
        weights = model.coef_ / scale
        probe = np.vstack([weights.T, model.intercept_ - weights @ mean])
        # For two classes scikit-learn gives a single logit, which is split into one for each class.
        yield probe if probe.shape[1] > 1 else np.hstack([-probe, probe]) / 2


def kernel_features(features: np.ndarray) -> np.ndarray:
    """Return Nyström features, on which a linear probe approximates a probe with a Gaussian kernel.

    The given `features` must be standardised.
    """
    from sklearn.kernel_approximation import Nystroem

    return Nystroem(n_components=min(len(features), _KERNEL_LANDMARKS), random_state=0).fit_transform(features)


def logits_of(probe: np.ndarray, features: np.ndarray) -> np.ndarray:
    return features @ probe[:-1] + probe[-1]


def fit_scales(
    logits: np.ndarray, labels: np.ndarray, bias_deviation: float = _PRIOR_DEVIATION
) -> tuple[np.ndarray, np.ndarray]:
    """Calibrate P probes together from their logits (P, N, C).

    Return an inverse temperature for each probe (P,) and a bias for each class (C,). The calibrated logits are the sum
    of the scaled logits plus the bias. `bias_deviation` is the standard deviation of the prior on each bias.
    """
    from scipy.optimize import minimize  # Slow to import, and a search needs none of it.

    logits, labels = logits[:, labels != UNKNOWN], labels[labels != UNKNOWN]
    probes, count, classes = logits.shape
    prior, rows = np.r_[np.full(probes, 1 / probes), np.zeros(classes)], np.arange(count)
    deviations = np.r_[np.full(probes, _PRIOR_DEVIATION), np.full(classes, bias_deviation)]

    def loss(values: np.ndarray) -> tuple[float, np.ndarray]:
        logs = log_softmax(np.tensordot(values[:probes], logits, 1) + values[probes:], axis=1)
        errors, offset = np.exp(logs), (values - prior) / deviations
        errors[rows, labels] -= 1
        gradient = np.r_[np.tensordot(logits, errors, 2), errors.sum(axis=0)] + offset / deviations
        return offset @ offset / 2 - logs[rows, labels].sum(), gradient

    fitted = minimize(loss, prior, jac=True, bounds=[(0, None)] * probes + [(None, None)] * classes).x
    return fitted[:probes], fitted[probes:]


def held_out_probabilities(
    logits: np.ndarray, labels: np.ndarray, groups: np.ndarray, bias_deviation: float = _PRIOR_DEVIATION
) -> np.ndarray:
    """Return calibrated probabilities (N, C), each row from a calibration that was fitted without that row's group."""
    folds, probabilities = np.unique(groups, return_inverse=True)[1] % _CALIBRATION_FOLDS, np.empty(logits.shape[1:])
    for held_out in (folds == fold for fold in np.unique(folds)):
        scales, bias = fit_scales(logits[:, ~held_out], labels[~held_out], bias_deviation)
        probabilities[held_out] = softmax(np.tensordot(scales, logits[:, held_out], 1) + bias, axis=1)
    return probabilities


def conformal_thresholds(
    scores: np.ndarray, labels: np.ndarray, groups: np.ndarray, classes: int, level: float
) -> np.ndarray:
    """Return for each class (C,) the probability below which that class can be ruled out.

    An image from a new group reaches the threshold of its true class with a chance of at least `level`. `scores` (N,)
    are the probabilities that held-out images got for their true class.

    This is hierarchical conformal prediction. Images of one group are not independent, so every group, including the
    new group, has the same weight, which its images share. A class with too few groups gets a threshold of 0.
    """
    thresholds = np.zeros(classes)
    for label in range(classes):
        rows = np.flatnonzero(labels == label)
        rows = rows[np.argsort(scores[rows])]
        _, members, sizes = np.unique(groups[rows], return_inverse=True, return_counts=True)
        weights = 1 / sizes[members]
        # The total weight below each score, in the worst case that the whole new group falls below that score too.
        missed = 1 + np.cumsum(weights) - weights
        if allowed := np.count_nonzero(missed <= (1 - level) * (len(sizes) + 1) + 1e-9):
            thresholds[label] = scores[rows[allowed - 1]]
    return thresholds


def fewest_groups(level: float) -> int:
    """Return how many validation groups a class needs before the differential can rule it out at this level."""
    return math.ceil(1 / (1 - level) - 1e-9) - 1


def predictability(embedded: Embedded, values: np.ndarray) -> Estimate | None:
    """Return how well the embeddings predict an attribute such as the hospital, given as `values` (N,).

    The result is the AUROC of a cross-validated linear probe, counted only on pairs of images of the same class. So 0.5
    means that the embeddings say no more about the attribute than the class does. The result is None if there are too
    few groups to tell.
    """
    common = [
        value for value, rows in rows_by(values) if len(np.unique(embedded.groups[rows])) >= _FEWEST_GROUPS_OF_A_VALUE
    ]
    if len(common) < 2:
        return None
    embedded, values = embedded[kept := np.isin(values, common)], np.searchsorted(common, values[kept])
    vectors, folds = embedded.vectors.copy(), deal_folds(values, embedded.groups, _PREDICTABILITY_FOLDS, 0)
    for _, rows in rows_by(embedded.labels):
        vectors[rows] -= vectors[rows].mean(axis=0)

    area, total, influence, is_paired = 0.0, 0.0, np.zeros(len(values)), np.zeros(len(values), bool)
    for fold in range(folds.max() + 1):
        held_out, train = np.flatnonzero(folds == fold), folds != fold
        probe = fit_probe(vectors[train], values[train], vectors[:0], values[:0])
        # Compare scores only within a fold, because the probes of different folds have different offsets.
        for rows in (held_out[of_class] for _, of_class in rows_by(embedded.labels[held_out])):
            scores, present = log_softmax(logits_of(probe, vectors[rows]), axis=1), np.unique(values[rows])
            for value in present if len(present) > 1 else ():
                ranking = Ranking(scores[:, value], is_positive := values[rows] == value)
                # Each class in each fold is a stratum, with van Elteren's weight.
                weight = is_positive.sum() * (1 - is_positive.mean())
                area, total, is_paired[rows] = area + weight * ranking.area(), total + weight, True
                influence[rows] += weight * ranking.influence
    if len(np.unique(embedded.groups[is_paired])) < 2 * _FEWEST_GROUPS_OF_A_VALUE:
        return None
    # Each image of a pair also trains the probe that scores the other. This doubles the variance if there is no signal.
    units = effective_groups(embedded.groups[is_paired])
    return from_influence(float(area / total), np.sqrt(2) * influence / total, embedded.groups, units)
