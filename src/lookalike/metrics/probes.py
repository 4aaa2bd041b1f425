"""Linear probes: logistic regression on fixed features."""

import warnings
from collections.abc import Iterator, Sequence

import numpy as np
from scipy.special import log_softmax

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
