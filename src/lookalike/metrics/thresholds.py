"""Choosing a threshold that reaches a sensitivity or a specificity on new patients, and the rates at a threshold."""

import math

import numpy as np
from scipy.special import expit, logit, stdtrit

from lookalike.metrics.intervals import Estimate, Z, effective_groups, share

FEWEST_GROUPS_FOR_A_THRESHOLD = 3
_LEAST_PROBABILITY = 1e-12


def threshold_for_sensitivity(scores: np.ndarray, groups: np.ndarray, level: float) -> tuple[float, bool]:
    """Return the threshold that a share `level` of new positive cases reach, and whether it is extrapolated.

    `scores` (N,) are the probabilities that held-out positive cases got, and `groups` (N,) are their patients.

    The plain quantile of the scores would fall short, because on average a share k / (N + 1) of new cases lies below
    the k-th lowest of N scores. Cases of one patient resemble each other, so the new case counts here as much as the
    design effect, and not as 1. If even the lowest score is too high by that rule, the threshold is extrapolated from a
    normal distribution of the logits.
    """
    ordered, weight = np.sort(scores), _design_effect(scores, groups)
    logits = logit(ordered.astype(float).clip(_LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY))
    place = (1 - level) * (len(scores) + weight) - (weight + 1) / 2
    if place < (weight - 1) / 2 - 1e-9:
        return min(_normal_bound(logits, len(scores) / weight, level), float(ordered[0])), True
    below, above = (ordered[min(max(rounded(place), 0), len(scores) - 1)] for rounded in (math.floor, math.ceil))
    return float(expit(np.interp(place, np.arange(len(scores)), logits)).clip(below, above)), False


def threshold_for_specificity(scores: np.ndarray, groups: np.ndarray, level: float) -> tuple[float, bool]:
    """Return the threshold that a share `level` of new negative cases stay below, and whether it is extrapolated."""
    mirrored, is_extrapolated = threshold_for_sensitivity(1 - scores.astype(float), groups, level)
    # A score that equals the threshold is positive, so the threshold must lie just above any tied negative scores.
    return min(1.0, 1 - mirrored + _LEAST_PROBABILITY), is_extrapolated


def _design_effect(scores: np.ndarray, groups: np.ndarray) -> float:
    """Return by what factor the groups raise the variance of the scores' mean rank. It is 1 for independent cases."""
    _, levels, ties = np.unique(scores, return_inverse=True, return_counts=True)
    ranks = (ties.cumsum() - ties / 2)[levels] - len(scores) / 2
    units = effective_groups(groups)
    if units <= 1 or not ranks.any():
        return len(scores) / units
    of_groups = np.bincount(np.unique(groups, return_inverse=True)[1], ranks)
    effect = of_groups @ of_groups / (ranks @ ranks) * units / (units - 1)
    return float(np.clip(effect, 1, len(scores) / units))


def _normal_bound(logits: np.ndarray, units: float, level: float) -> float:
    """Return the lower prediction bound of a normal distribution that is fitted to `units` independent logits."""
    # Scores of exactly 0 or 1, such as those of unfamiliar images, say nothing about the spread of the others.
    inner = logits[np.abs(logits) < -logit(2 * _LEAST_PROBABILITY)]
    logits, units = inner if len(inner) > 1 else logits, max(units, 2)
    deviation = logits.std() * math.sqrt((units + 1) / (units - 1))
    return float(expit(logits.mean() - stdtrit(units - 1, level) * deviation))


def rates(
    called: np.ndarray, has: np.ndarray, lacks: np.ndarray, groups: np.ndarray, z: float = Z
) -> dict[str, Estimate]:
    """Return the `sensitivity`, `specificity`, `ppv` and `npv` of some decisions, without those that have no cases.

    The boolean arrays (N,) say which cases were `called` positive, which truly are, and which truly are not.
    """
    # For each metric: which cases count as hits, and the cases among which the hits are counted.
    shares = {
        "sensitivity": (called, has),
        "specificity": (~called, lacks),
        "ppv": (has, called & (has | lacks)),
        "npv": (lacks, ~called & (has | lacks)),
    }
    return {name: share(hits[among], groups[among], z) for name, (hits, among) in shares.items() if among.any()}
