"""Confidence intervals that treat groups (such as patients) as the independent units, and not images.

The intervals stay wide when there are only a few groups, even if all of them have the same result.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import NormalDist
from typing import Any

import numpy as np

from lookalike.data.dataset import rows_by

Metrics = dict[str, Any]


def critical_value(comparisons: int = 1) -> float:
    """Return the normal quantile z at which this many intervals hold together with 95% confidence (Bonferroni)."""
    return NormalDist().inv_cdf(1 - 0.025 / comparisons)


Z = critical_value()


@dataclass(frozen=True)
class Estimate:
    """A metric's value with the bounds of its confidence interval."""

    value: float
    low: float
    high: float
    margin: float = field(default=0.0, compare=False)
    """z times the standard error, if it is known. A mean of several estimates needs it."""

    def __sub__(self, other: "Estimate") -> "Estimate":
        """Return the difference of two estimates from independent samples, with Newcombe's square-and-add interval."""
        gap = self.value - other.value
        below = np.hypot(self.value - self.low, other.high - other.value)
        above = np.hypot(self.high - self.value, other.value - other.low)
        return Estimate(gap, float(gap - below), float(gap + above))

    def widened_to(self, other: "Estimate") -> "Estimate":
        """Return this estimate with its interval widened to include the interval of `other`."""
        return replace(self, low=min(self.low, other.low), high=max(self.high, other.high))


def as_metrics(estimates: Mapping[str, Estimate]) -> Metrics:
    """Return the estimates for the JSON output: each value under its name, and the bounds under `intervals`."""
    intervals = {name: [estimate.low, estimate.high] for name, estimate in estimates.items()}
    return {name: estimate.value for name, estimate in estimates.items()} | {"intervals": intervals}


def as_gap(ours: Estimate, theirs: Estimate) -> Metrics:
    """Return two estimates for the JSON output, with the interval of their difference and a verdict on it."""
    gap = ours - theirs
    verdict = verdict_of(gap.low, gap.high)
    return {"value": ours.value, "against": theirs.value, "interval": [gap.low, gap.high], "verdict": verdict}


def verdict_of(low: float, high: float) -> str:
    """Return what the interval of a difference shows: "higher", "lower" or "within noise"."""
    return "higher" if low > 0 else "lower" if high < 0 else "within noise"


def share(values: np.ndarray, groups: np.ndarray, z: float = Z) -> Estimate:
    """Return the mean of `values`, which lie between 0 and 1, with an interval that allows for their groups.

    If all values are 0 or 1 and every group has a single image, this is Wilson's score interval.
    """
    mean = float(np.mean(values))
    return from_influence(mean, (values - mean) / len(values), groups, effective_groups(groups), z)


def class_shares(values: np.ndarray, labels: np.ndarray, groups: np.ndarray, z: float = Z) -> dict[int, Estimate]:
    """Return the mean of `values` within each class, with its interval."""
    return {label: share(values[rows], groups[rows], z) for label, rows in rows_by(labels)}


def mean_of(estimates: Sequence[Estimate]) -> Estimate:
    """Return the mean of independent estimates, such as those of different classes, with its interval.

    The interval is Newcombe's, but no narrower on either side than the normal one. Newcombe's alone would keep the skew
    of each part, which a mean of many small classes does not have.
    """
    if len(estimates) == 1:
        return estimates[0]
    values, lows, highs = np.array([(estimate.value, estimate.low, estimate.high) for estimate in estimates]).T
    mean, margin = float(values.mean()), float(np.linalg.norm([part.margin for part in estimates])) / len(values)
    below, above = (float(np.linalg.norm(values - ends)) / len(values) for ends in (lows, highs))
    low, high = min(mean - below, max(mean - margin, 0.0)), max(mean + above, min(mean + margin, 1.0))
    return Estimate(mean, low, high, margin)


def clustered_variance(influence: np.ndarray, groups: np.ndarray) -> float:
    """Return the variance of an estimate from each image's contribution to its error, with the groups as the units."""
    return float(np.square(np.bincount(np.unique(groups, return_inverse=True)[1], influence)).sum())


def from_influence(value: float, influence: np.ndarray, groups: np.ndarray, units: float, z: float = Z) -> Estimate:
    """Return `value` with Wilson's interval, at the sample size whose variance equals that of these groups.

    `influence` (N,) is each image's contribution to the error of `value`. `units` is the effective number of
    independent groups. Even if all of them agree, a share z² / (units + z²) of the population may differ from them, so
    the interval is always wide enough to allow for that share.
    """
    variance = clustered_variance(influence, groups)
    z_squared_over_n = z**2 * variance / (value * (1 - value)) if 0 < value < 1 else 0.0
    middle, half_width = value + z_squared_over_n / 2, np.sqrt(z**2 * variance + z_squared_over_n**2 / 4)
    unseen = z**2 / (units + z**2)
    low = min((middle - half_width) / (1 + z_squared_over_n), value * (1 - unseen))
    high = max((middle + half_width) / (1 + z_squared_over_n), value + (1 - value) * unseen)
    return Estimate(value, float(max(low, 0)), float(min(high, 1)), z * variance**0.5)


def effective_groups(groups: np.ndarray) -> float:
    """Return Kish's effective number of groups, which is below their count if a few groups hold most of the images."""
    return float(len(groups) ** 2 / np.square(np.unique(groups, return_counts=True)[1]).sum())
