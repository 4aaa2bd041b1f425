"""Sets of images that show one picture."""

from collections import Counter
from dataclasses import replace

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from lookalike.data.cache.thumbnails import Thumbnails
from lookalike.data.checks.near_duplicates import Pair, near_duplicates
from lookalike.data.dataset import Dataset, group_codes
from lookalike.errors import some_of

_MOST_COPIES_OF_A_CLASS = 4


def mark_duplicates(dataset: Dataset, thumbnails: Thumbnails) -> list[Pair]:
    """Set each case's `duplicate_of`, and return the pairs that link the sets."""
    digests = np.array([one.digest for one in dataset.cases], bytes)  # NumPy's text takes four times the memory.
    firsts, files = np.unique(digests, return_index=True, return_inverse=True)[1:]
    near = near_duplicates(thumbnails, firsts, group_codes(case.group for case in dataset.cases))
    sets = _linked(near, files)
    if crowded := _crowded_classes(dataset, sets, files):
        dataset.warn(
            "Most images of these classes are too alike to tell copies among them, so only identical files count as "
            f"duplicates there ({some_of(sorted(set(crowded.values())))})."
        )
        near = [pair for pair in near if sets[pair.first] not in crowded]
        sets = _linked(near, files)

    _, leaders, sizes = np.unique(sets, return_index=True, return_counts=True)
    dataset.cases = [
        replace(case, duplicate_of=digests[leaders[own]].decode()) if sizes[own] > 1 else case
        for case, own in zip(dataset.cases, sets.tolist(), strict=True)
    ]
    exact = [Pair(first, row, 1.0) for row, first in enumerate(firsts[files].tolist()) if first != row]
    return exact + near


def _linked(pairs: list[Pair], files: np.ndarray) -> np.ndarray:
    """(N,) a number for each set of rows. `files` numbers the distinct files."""
    ends = files[np.array([(pair.first, pair.second) for pair in pairs], int).reshape(-1, 2)]
    links = coo_array((np.ones(len(ends)), ends.T), shape=(files.max() + 1,) * 2)
    return connected_components(links, directed=False)[1][files]


def _crowded_classes(dataset: Dataset, sets: np.ndarray, files: np.ndarray) -> dict[int, str]:
    """Sets that swallow most of a class, as images from one template do. Kept whole, they would allow no split."""
    distinct = set(zip(sets.tolist(), dataset.labels().tolist(), files.tolist(), strict=True))
    in_class = Counter(label for _, label, _ in distinct)
    crowded = {
        (own, label): count
        for (own, label), count in Counter((own, label) for own, label, _ in distinct).items()
        if label and count > max(_MOST_COPIES_OF_A_CLASS, in_class[label] / 2)
    }
    # One rare class may really be copies of a single image.
    return dict(crowded.keys()) if sum(crowded.values()) > len(distinct) / 4 else {}
