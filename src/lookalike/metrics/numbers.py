"""The metrics of predicted numbers: errors in the column's unit, and the coverage of the intervals."""

from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist
from typing import cast

import numpy as np
from scipy.special import stdtrit

from lookalike.data.dataset import rows_by
from lookalike.data.labels import Numbers
from lookalike.metrics.intervals import Estimate, Metrics, Z, as_metrics, clustered_variance, effective_groups, share
from lookalike.metrics.predictions import NO_ANSWER, Answers

# The variation between fewer groups than this says nothing about the error of a mean, which then gets no interval.
_FEWEST_GROUPS = 3
_MOST_LOG_MARGIN = 10


@dataclass(frozen=True, kw_only=True)
class NumberAnswers(Answers):
    """Predicted numbers with the true ones. There are no probabilities, and `labels` holds each true number's range.

    An image that got no prediction counts with the median of the training values.
    """

    outputs: np.ndarray
    """(N, 4): each image's value, the two ends of its interval or NaN, and the median of the training values."""
    truths: np.ndarray

    @cached_property
    def is_known(self) -> np.ndarray:
        return np.ones(len(self), bool)

    @cached_property
    def true_classes(self) -> np.ndarray:
        return np.empty((len(self), 0), np.int8)

    @property
    def errors(self) -> np.ndarray:
        """Each image's predicted number minus its true number (N,)."""
        return self.outputs[:, 0] - self.truths

    def headlines(self, z: float = Z) -> dict[str, Estimate]:
        estimates = {}
        if len(np.unique(self.groups)) >= _FEWEST_GROUPS:
            estimates["mean_error"] = self._ratio(np.abs(self.errors), np.ones(len(self)), z)
            bias = float(self.errors.mean())
            margin = self._margin((self.errors - bias) / len(self), z)
            estimates["mean_signed_error"] = Estimate(bias, bias - margin, bias + margin)
        if self._has_intervals:
            estimates["interval_coverage"] = share(self._is_covered, self.groups, z)
        return estimates

    def means(self, weights: np.ndarray) -> dict[str, float]:
        error, of_median = (float(np.average(misses, weights=weights)) for misses in self._misses)
        return {"mean_error": error, "error_reduction": 1 - error / of_median if of_median else 0.0}

    def subgroup_means(self, weights: np.ndarray) -> dict[str, float]:
        of_images = {"mean_signed_error": self.errors, "interval_coverage": self._is_covered}
        return self.means(weights) | {name: float(np.average(x, weights=weights)) for name, x in of_images.items()}

    def metrics(self) -> Metrics:
        """Return all metrics of the predictions, ready for JSON, with the errors in each range of the true numbers."""
        estimates, (misses, of_median), ones = self.headlines(), self._misses, np.ones(len(self))
        if "mean_error" in estimates:
            estimates["mean_error_of_median"] = self._ratio(of_median, ones)
            estimates["root_mean_square_error"] = Estimate(*np.sqrt(_ends(self._ratio(misses**2, ones))).tolist())
            squares = (self.truths - self.truths.mean()) ** 2
            for name, ours, trivial in (("error_reduction", misses, of_median), ("r_squared", misses**2, squares)):
                if trivial.any():
                    value, low, high = _ends(self._ratio(ours, trivial))
                    estimates[name] = Estimate(1 - value, 1 - high, 1 - low)
        if self.tells_unfamiliar:
            estimates["unfamiliar_share"] = share(self.predicted == NO_ANSWER, self.groups)
        plain: Metrics = self._plain() | {"mean_error_of_median": float(of_median.mean())}
        if self._has_intervals:
            plain["interval_width"] = float(np.mean(self.outputs[:, 2] - self.outputs[:, 1]))
        by_range = {
            self.names[label]: {"images": len(rows)} | self[rows]._plain() | as_metrics(self[rows].headlines())
            for label, rows in rows_by(self.labels)
        }
        return plain | as_metrics(estimates) | {"target": cast(Numbers, self.kind).column, "errors_per_range": by_range}

    @property
    def _has_intervals(self) -> bool:
        return not np.isnan(self.outputs[:, 1]).any()

    @property
    def _is_covered(self) -> np.ndarray:
        return (self.outputs[:, 1] <= self.truths) & (self.truths <= self.outputs[:, 2])

    @cached_property
    def _misses(self) -> np.ndarray:
        """The absolute errors (2, N) of the model and of always answering the median."""
        return np.abs(self.outputs[:, [0, 3]].T - self.truths)

    def _plain(self) -> Metrics:
        return {"mean_error": float(np.abs(self.errors).mean()), "mean_signed_error": float(self.errors.mean())}

    def _ratio(self, above: np.ndarray, below: np.ndarray, z: float = Z) -> Estimate:
        """Return the ratio of two sums of positive terms (N,), with an interval that is symmetric in its logarithm."""
        if not (ratio := float(above.sum() / below.sum())):
            return Estimate(0, 0, 0)
        factor = float(np.exp(min(self._margin(above / above.sum() - below / below.sum(), z), _MOST_LOG_MARGIN)))
        return Estimate(ratio, ratio / factor, ratio * factor)

    def _margin(self, influence: np.ndarray, z: float) -> float:
        """Return half the width of an interval, from each image's contribution to the error, with groups as units.

        This is the cluster-robust standard error, with Student's quantile for the effective number of groups.
        """
        variance, count = clustered_variance(influence, self.groups), len(np.unique(self.groups))
        quantile = stdtrit(max(effective_groups(self.groups) - 1, 1), NormalDist().cdf(z))
        return float(quantile * np.sqrt(variance * count / (count - 1)))


def _ends(estimate: Estimate) -> list[float]:
    return [estimate.value, estimate.low, estimate.high]
