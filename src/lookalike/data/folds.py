"""Dealing groups into folds, for cross-validation."""

from collections import Counter

import numpy as np

NEVER_HELD_OUT = -1


def deal_folds(labels: np.ndarray, groups: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Each image's fold, from 0. A class is spread evenly, and keeps a group outside every fold."""
    rng, home, dealt = np.random.default_rng(seed), {}, 0
    sizes = Counter(labels.tolist())
    for label in sorted(sizes, key=lambda one: (sizes[one], one)):
        for group in rng.permutation(np.unique(groups[labels == label])).tolist():
            if group not in home:
                home[group], dealt = dealt % count, dealt + 1
    folds = np.array([home[group] for group in groups.tolist()])
    for label in sizes:
        if len(np.unique(folds[labels == label])) == 1:
            folds[groups == groups[labels == label][0]] = NEVER_HELD_OUT
    held_out = folds != NEVER_HELD_OUT
    folds[held_out] = np.unique(folds[held_out], return_inverse=True)[1]
    return folds
