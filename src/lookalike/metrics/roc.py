"""The area under a ROC curve: how often a positive case scores above a negative one. A tie counts half."""

from functools import cached_property

import numpy as np

from lookalike.metrics.intervals import Estimate, Z, effective_groups, from_influence


class Ranking:
    def __init__(self, scores: np.ndarray, is_positive: np.ndarray, is_negative: np.ndarray | None = None) -> None:
        """It needs cases of both kinds. By default all others are negative; a case that is neither does not count."""
        self._ranks, self._is_positive = np.unique(scores, return_inverse=True)[1], is_positive
        self._is_negative = ~is_positive if is_negative is None else is_negative

    def area(self, weights: np.ndarray | None = None) -> float:
        """NaN if the weights leave only one kind."""
        weights = np.ones(len(self._ranks)) if weights is None else weights
        positives, negatives = weights * self._is_positive, weights * self._is_negative
        with np.errstate(invalid="ignore"):
            return float(positives @ self._below(negatives) / (positives.sum() * negatives.sum()))

    @cached_property
    def influence(self) -> np.ndarray:
        """(N,) each case's part of the area's error, from DeLong's placements."""
        positive, negative, area = self._is_positive, self._is_negative, self.area()
        positives, negatives = positive.sum(), negative.sum()
        of_positives = (self._below(negative) / negatives - area) / positives
        of_negatives = (1 - self._below(positive) / positives - area) / negatives
        return np.where(positive, of_positives, of_negatives * negative)

    def estimate(self, groups: np.ndarray, z: float = Z) -> Estimate:
        # Near 1, an area varies as a share of twice as many cases as the rarer kind has (Hanley and McNeil).
        units = 2 * min(effective_groups(groups[side]) for side in (self._is_positive, self._is_negative))
        return from_influence(self.area(), self.influence, groups, units, z)

    def _below(self, weights: np.ndarray) -> np.ndarray:
        at = np.bincount(self._ranks, weights)
        return (at.cumsum() - at / 2)[self._ranks]
