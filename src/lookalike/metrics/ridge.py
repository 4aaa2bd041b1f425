"""Ridge regression on fixed features, and blending several such probes on validation images."""

import numpy as np

from lookalike.metrics.probes import standardisation

_PENALTIES = np.geomspace(1, 1e5, 11)
_FOLDS = 5
# The standard deviation of a Gaussian prior that keeps the blend close to the plain mean of the probes.
_PRIOR_DEVIATION = 0.5
# The blend minimises absolute errors, which are smoothed below this fraction of their mean to have a gradient.
_SMOOTHING = 0.02


def ridge_probes(features: np.ndarray, values: np.ndarray, can_validate: bool = True) -> np.ndarray:
    """Fit a ridge regression with each of P penalties, and return the weights (F + 1, P), whose last row is the bias.

    The features are standardised for the fit, but the weights apply to the features as given. Unless the caller
    `can_validate`, only the probe with the least leave-one-out error is returned.
    """
    from sklearn.linear_model import Ridge, RidgeCV

    mean, scale = standardisation(features)
    standardised = (features - mean) / scale
    penalties = _PENALTIES if can_validate else np.array([RidgeCV(_PENALTIES).fit(standardised, values).alpha_])
    model = Ridge(penalties).fit(standardised, np.repeat(values[:, None], len(penalties), axis=1))
    weights = np.atleast_2d(model.coef_) / scale
    return np.vstack([weights.T, model.intercept_ - weights @ mean])


def blended_probe(
    probes: list[np.ndarray], candidates: np.ndarray, values: np.ndarray, groups: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Merge the probes on S sets of features into one probe on all those features, and return it with held-out values.

    `candidates` (S, P, V) are the values that each set's probes give the validation images, whose true `values` and
    `groups` have the shape (V,). Each held-out value comes from a blend that was fitted without the image's group.
    """
    folds, held_out = np.unique(groups, return_inverse=True)[1] % _FOLDS, np.empty(len(values))
    for inside in (folds == fold for fold in np.unique(folds)):
        weights, bias = _fit_blend(candidates[:, :, ~inside], values[~inside])
        held_out[inside] = np.tensordot(weights, candidates[:, :, inside], 2) + bias
    weights, bias = _fit_blend(candidates, values)
    chosen = [probe @ of_set for probe, of_set in zip(probes, weights, strict=True)]
    return np.r_[*(probe[:-1] for probe in chosen), sum(probe[-1] for probe in chosen) + bias][:, None], held_out


def _fit_blend(candidates: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the weights (S, P) and the bias that minimise the absolute error, with one probe of each set."""
    from scipy.optimize import minimize  # Slow to import, and a search needs none of it.

    sets, penalties, count = candidates.shape
    weights = np.zeros((sets, penalties))
    if not count:
        weights[:, penalties // 2] = 1 / sets
        return weights, 0.0
    best = np.abs(candidates - values).sum(axis=2).argmin(axis=1)
    chosen = candidates[np.arange(sets), best]
    # The fit is made in units of the error and around the mean, so that it does not depend on the column's unit.
    centre, unit = chosen.mean(), np.abs(chosen.mean(axis=0) - values).mean() or 1.0
    inputs, targets = np.vstack([(chosen - centre) / unit, np.ones(count)]), (values - centre) / unit
    prior = np.r_[np.full(sets, 1 / sets), 0]

    def loss(fitted: np.ndarray) -> tuple[float, np.ndarray]:
        errors, offset = fitted @ inputs - targets, (fitted - prior) / _PRIOR_DEVIATION
        sizes = np.hypot(errors, _SMOOTHING)
        return sizes.sum() + offset @ offset / 2, inputs @ (errors / sizes) + offset / _PRIOR_DEVIATION

    fitted = minimize(loss, prior, jac=True, bounds=[(0, None)] * sets + [(None, None)]).x
    weights[np.arange(sets), best] = fitted[:-1]
    return weights, float(unit * fitted[-1] + centre * (1 - fitted[:-1].sum()))
