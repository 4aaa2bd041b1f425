"""Confidence intervals that count groups and not images, and stay wide for a few cases that all agree."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import numpy as np

from lookalike.data.dataset import rows_by

Metrics = dict[str, Any]


def critical_value(comparisons: int = 1) -> float:
    """For 95% confidence in so many intervals at once (Bonferroni)."""
    return NormalDist().inv_cdf(1 - 0.025 / comparisons)


Z = critical_value()


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float

    def __sub__(self, other: "Estimate") -> "Estimate":
        """Of independent samples, by Newcombe's square-and-add."""
        gap = self.value - other.value
        below = np.hypot(self.value - self.low, other.high - other.value)
        above = np.hypot(self.high - self.value, other.value - other.low)
        return Estimate(gap, float(gap - below), float(gap + above))

    def widened_to(self, other: "Estimate") -> "Estimate":
        return Estimate(self.value, min(self.low, other.low), max(self.high, other.high))


def as_metrics(estimates: Mapping[str, Estimate]) -> Metrics:
    intervals = {name: [one.low, one.high] for name, one in estimates.items()}
    return {name: one.value for name, one in estimates.items()} | {"intervals": intervals}


def as_gap(ours: Estimate, theirs: Estimate) -> Metrics:
    gap = ours - theirs
    verdict = "higher" if gap.low > 0 else "lower" if gap.high < 0 else "within noise"
    return {"value": ours.value, "against": theirs.value, "interval": [gap.low, gap.high], "verdict": verdict}


def share(values: np.ndarray, groups: np.ndarray, z: float = Z) -> Estimate:
    """The mean of values from 0 to 1. For hits and misses in groups of one, the interval is Wilson's."""
    mean = float(np.mean(values))
    return from_influence(mean, (values - mean) / len(values), groups, effective_groups(groups), z)


def class_shares(values: np.ndarray, labels: np.ndarray, groups: np.ndarray, z: float = Z) -> dict[int, Estimate]:
    return {label: share(values[rows], groups[rows], z) for label, rows in rows_by(labels)}


def mean_of(estimates: Sequence[Estimate]) -> Estimate:
    """Of independent ones, as those of different classes are."""
    values, lows, highs = np.array([(one.value, one.low, one.high) for one in estimates]).T
    below, above = (np.linalg.norm(values - ends) / len(values) for ends in (lows, highs))
    return Estimate(float(values.mean()), float(values.mean() - below), float(values.mean() + above))


def from_influence(value: float, influence: np.ndarray, groups: np.ndarray, units: float, z: float = Z) -> Estimate:
    """Wilson's interval, for the number of independent cases that would vary as much as these groups do.

    `influence` (N,) is each image's part of the error. However well `units` independent cases agree, a share
    z² / (units + z²) of all cases may be unlike them, and the interval allows for that.
    """
    variance = float(np.square(np.bincount(np.unique(groups, return_inverse=True)[1], influence)).sum())
    doubt = z**2 * variance / (value * (1 - value)) if 0 < value < 1 else 0.0
    middle, reach = value + doubt / 2, np.sqrt(z**2 * variance + doubt**2 / 4)
    unseen = z**2 / (units + z**2)
    low = min((middle - reach) / (1 + doubt), value * (1 - unseen))
    high = max((middle + reach) / (1 + doubt), value + (1 - value) * unseen)
    return Estimate(value, float(max(low, 0)), float(min(high, 1)))


def effective_groups(groups: np.ndarray) -> float:
    """Their number, or fewer where some hold most of the images (Kish)."""
    return float(len(groups) ** 2 / np.square(np.unique(groups, return_counts=True)[1]).sum())
