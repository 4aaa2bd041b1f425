"""Groups and duplicates that lie in more than one split."""

import numpy as np

from lookalike.data.checks.duplicates import differing, duplicate_sets, rows_sharing
from lookalike.data.dataset import Dataset

_SEEN_BEFORE = {"val": ("train",), "test": ("train", "val")}


def leaking_duplicates(dataset: Dataset) -> list[list[int]]:
    return differing(dataset, duplicate_sets(dataset), "split")


def leaking_groups(dataset: Dataset) -> list[list[int]]:
    return differing(dataset, rows_sharing(dataset, "group"), "split")


def leaked_queries(dataset: Dataset, split: str) -> np.ndarray:
    """For each row of the split, whether its group or a duplicate helped to make the model."""
    groups = dataset.groups()
    seen = np.concatenate([groups[dataset.rows(earlier)] for earlier in _SEEN_BEFORE[split]])
    return np.isin(groups[dataset.rows(split)], seen)


def warn_of_leaks(dataset: Dataset) -> None:
    samples = dataset.samples
    found = {
        "groups": [samples[rows[0]].group for rows in leaking_groups(dataset)],
        "sets of duplicates": [samples[rows[0]].path.name for rows in leaking_duplicates(dataset)],
    }
    for what, names in found.items():
        if names:
            dataset.warn(
                f"THE SPLIT LEAKS. {len(names):,} {what} lie in more than one split, which flatters the metrics. "
                "For a new one, pass --split none.",
                names,
            )
