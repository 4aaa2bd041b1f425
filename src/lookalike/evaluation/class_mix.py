"""Telling whether a subgroup's gap to the other cases comes from its mix of classes, by direct standardisation.

Old patients have more melanomas, which are hard to classify at any age, so their accuracy is lower even if the model
treats every class alike at every age. Weighting the other cases to the subgroup's mix of classes removes that effect.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from lookalike.metrics.intervals import Metrics, verdict_of

_RESAMPLES = 100


@dataclass(frozen=True)
class Side:
    """The cases of a subgroup, or all other cases."""

    labels: np.ndarray
    groups: np.ndarray
    means: Callable[[np.ndarray], dict[str, float]]
    """A function that takes a weight for each of these cases, and returns their metrics by name."""


def gaps_at_same_mix(subgroup: Side, others: Side, z: float) -> dict[str, Metrics]:
    """Return for each metric the subgroup's value, the others' value at the subgroup's mix of classes, and a verdict.

    Only the classes that both sides have are counted, and the result is empty if there are none. The interval of a gap
    is `z` standard errors wide on each side, from a bootstrap over groups.
    """
    names, groups = np.unique(np.concatenate([subgroup.groups, others.groups]), return_inverse=True)
    rng = np.random.default_rng(0)
    draws = (np.bincount(rng.integers(len(names), size=len(names)), minlength=len(names)) for _ in range(_RESAMPLES))
    if not (means := _means_at_same_mix(subgroup, others, np.ones(len(groups)))):
        return {}
    resampled = [pairs for draw in draws if (pairs := _means_at_same_mix(subgroup, others, draw[groups]))]
    gaps = {}
    for name, (ours, theirs) in means.items():
        margin = z * float(np.std([pairs[name][0] - pairs[name][1] for pairs in resampled], ddof=1))
        interval = [ours - theirs - margin, ours - theirs + margin]
        gaps[name] = {"value": ours, "against": theirs, "interval": interval, "verdict": verdict_of(*interval)}
    return gaps


def _means_at_same_mix(subgroup: Side, others: Side, counts: np.ndarray) -> dict[str, tuple[float, float]]:
    """Return both sides' value of each metric. `counts` says how often each case counts, the subgroup's cases first."""
    ours, theirs = np.split(counts.astype(float), [len(subgroup.labels)])
    classes = max(subgroup.labels.max(initial=0), others.labels.max(initial=0)) + 1
    our_sizes, their_sizes = np.bincount(subgroup.labels, ours, classes), np.bincount(others.labels, theirs, classes)
    if not (is_shared := (our_sizes > 0) & (their_sizes > 0)).any():
        return {}
    our_means = subgroup.means(ours * is_shared[subgroup.labels])
    their_means = others.means(theirs * (our_sizes / their_sizes.clip(1))[others.labels])
    return {name: (value, their_means[name]) for name, value in our_means.items()}
