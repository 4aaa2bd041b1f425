"""Which images get the cached augmented views. A larger count only extends the list, and so reuses the cache."""

import numpy as np


def views_by_class(rows: np.ndarray, labels: np.ndarray, draw_rates: np.ndarray, count: int) -> np.ndarray:
    """(count, 2): a row and a number each. A class gets its share of the draws, and deals it out to its rows in turn.

    `labels` and `draw_rates` are those of `rows`.
    """
    views, turns = [], []
    for label in np.unique(labels):
        members, share = rows[labels == label], draw_rates[labels == label].sum()
        dealt = np.arange(int(share * (count + len(rows))) + 1)
        views.append(np.column_stack([members[dealt % len(members)], 1 + dealt // len(members)]))
        turns.append(dealt / share)
    return np.concatenate(views)[np.argsort(np.concatenate(turns), kind="stable")[:count]]


def equal_chances(rows: np.ndarray, labels: np.ndarray, views: np.ndarray) -> np.ndarray:
    """For each of `rows` the chance that its draw is one of its `views`, such that all classes have the same mean."""
    has_views, classes = np.isin(rows, views[:, 0]), np.unique(labels, return_inverse=True)[1]
    covered = np.bincount(classes, has_views) / np.bincount(classes)
    chance = min(len(views) / (len(views) + len(rows)), covered.min())
    return has_views * chance / covered.clip(1e-12)[classes]
