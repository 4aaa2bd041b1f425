"""A test of whether a set of new images differs from the training images as a whole.

Images from another clinic can each look ordinary and yet all be shifted the same way. So this test compares means: the
mean appearance of the new images against the mean that training images with the same mix of classes would have. It
needs only a summary of the training images, which is stored with the model.
"""

from dataclasses import dataclass

import numpy as np
import scipy
from scipy.special import fdtrc

from lookalike.metrics.intervals import Metrics, effective_groups

FEWEST_GROUPS_FOR_A_SHIFT = 5
# A shift is reported only if it is both significant and large, since with enough images any trifle is significant.
_SIGNIFICANCE, _LEAST_DISTANCE = 0.01, 1.0


@dataclass(frozen=True)
class Reference:
    """The mean appearance of each class of the training images, as a linear regression on the class indicators."""

    coefficients: np.ndarray
    """(1 + C, A): the intercept, and what each class or finding adds to the appearance."""
    error_by_image: np.ndarray
    """(1 + C, 1 + C): the covariance of the coefficients for a noise of unit variance that is new in every image."""
    error_by_group: np.ndarray
    """(1 + C, 1 + C): the same covariance for a noise that all images of a group share."""

    @classmethod
    def fit(cls, appearances: np.ndarray, indicators: np.ndarray, groups: np.ndarray) -> "Reference":
        """Summarise training images by their appearances (N, A), whether each has each class (N, C), and groups."""
        design = _with_intercept(indicators)
        inverse, of_groups = np.linalg.pinv(design.T @ design, 1e-10, hermitian=True), _sums(design, groups)
        coefficients = inverse @ (design.T @ appearances)
        return cls(coefficients.astype(np.float32), inverse, inverse @ (of_groups.T @ of_groups) @ inverse)

    def compare(
        self, appearances: np.ndarray, indicators: np.ndarray, groups: np.ndarray, whitening: np.ndarray
    ) -> Metrics:
        """Test new images against the training images. Of too few groups, only the counts are returned.

        `indicators` (N, C) are the new images' classes, or their probabilities where the classes are unknown.
        `whitening` (A, A) gives the training images' appearances unit variance, so that the `distance` between the
        means is in their standard deviations.

        This is Dempster's test for the means of many features, with groups as the independent units.
        """
        count, units = len(groups), effective_groups(groups)
        counts = {"images": count, "groups": len(np.unique(groups))}
        if units < FEWEST_GROUPS_FOR_A_SHIFT:
            return counts
        design = _with_intercept(indicators)
        residuals = (appearances - design @ self.coefficients) @ whitening
        gap, mix = residuals.mean(axis=0), design.mean(axis=0)
        errors = _sums(residuals - gap, groups) / count
        # The total variance, over all features, of the mean of these images and of the mean of one group.
        of_mean = np.square(errors).sum() * units / (units - 1)
        of_group = of_mean * units
        within_groups = max(0.0, residuals.var(axis=0).sum() + of_mean - of_group)
        noise = of_mean + mix @ (of_group * self.error_by_group + within_groups * self.error_by_image) @ mix
        freedom = _effective_dimensions(errors)
        p_value = float(fdtrc(freedom, freedom * (units - 1), gap @ gap / max(noise, 1e-12)))
        distance = float(np.sqrt(max(0.0, gap @ gap - noise)))
        differs = p_value < _SIGNIFICANCE and distance >= _LEAST_DISTANCE
        return counts | {"distance": distance, "p_value": p_value, "differs": differs}


def shift_warnings(shift: Metrics | None) -> list[str]:
    """Return a warning if the result of `Predictor.shift_of` says that the images differ, and otherwise none."""
    if not (shift and shift.get("differs")):
        return []
    significance = "p < 0.001" if shift["p_value"] < 0.001 else f"p = {shift['p_value']:.3f}"
    advice = (
        "The model was recalibrated, which helps only if these images come from the same source as that sample."
        if shift["is_recalibrated"]
        else "The probabilities and thresholds may not hold for them, even where no single image is unfamiliar. "
        "`lookalike recalibrate` fits both to a small labelled sample."
    )
    return [
        "These images differ from the training images as a whole, as those of another device or population do. Their "
        f"mean appearance is {shift['distance']:.1f} standard deviations from that of the training images "
        f"({significance}). {advice}"
    ]


def _with_intercept(indicators: np.ndarray) -> np.ndarray:
    return np.column_stack([np.ones(len(indicators)), indicators])


def _sums(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return the sum (G, F) of each group's rows of `values` (N, F)."""
    members = np.unique(groups, return_inverse=True)[1]
    return scipy.sparse.csr_array((np.ones(len(members)), (members, np.arange(len(members))))) @ values


def _effective_dimensions(errors: np.ndarray) -> float:
    """Return tr(Σ)² / tr(Σ²) for the covariance Σ of the sum of the groups' `errors` (G, A), which sum to zero.

    Only products of different groups are used, because a group's product with itself would bias both traces.
    """
    products = errors @ errors.T if len(errors) < errors.shape[1] else errors.T @ errors
    lengths = np.square(errors).sum(axis=1)
    squared_trace, trace_of_square = (
        lengths.sum() ** 2 - lengths @ lengths,
        np.square(products).sum() - lengths @ lengths,
    )
    return max(1.0, float(squared_trace / trace_of_square)) if trace_of_square > 0 else 1.0
