"""Sorting images into clusters of similar ones."""

from typing import Any

import numpy as np

from lookalike.console import note
from lookalike.data.dataset import Dataset
from lookalike.errors import LookalikeError
from lookalike.metrics.clustering import kmeans

_MOST_SUGGESTED, _IMAGES_TO_SUGGEST_FROM = 20, 2000


def assign_clusters(dataset: Dataset, vectors: np.ndarray, k: int | None) -> list[dict[str, Any]]:
    """Each image's cluster, from 1 for the largest, and its similarity to that cluster's centre."""
    found = kmeans(vectors, k or suggest_k(vectors))
    by_size = sorted(set(found.tolist()), key=lambda one: -np.count_nonzero(found == one))

    assignments: list[dict[str, Any]] = []
    for number, one in enumerate(by_size, 1):
        rows = np.flatnonzero(found == one)
        centre = vectors[rows].mean(axis=0)
        nearness = vectors[rows] @ centre / np.linalg.norm(centre)
        assignments += [
            {"path": str(dataset.cases[rows[i]].path), "cluster": number, "similarity": float(nearness[i])}
            for i in np.argsort(-nearness, kind="stable")
        ]
    return assignments


def suggest_k(vectors: np.ndarray) -> int:
    """The number of clusters with the best silhouette."""
    from sklearn.metrics import silhouette_score

    sample = vectors[np.random.default_rng(0).permutation(len(vectors))[:_IMAGES_TO_SUGGEST_FROM]]
    distinct = len(np.unique(sample.round(5), axis=0))
    if distinct < 3:
        raise LookalikeError("Suggesting a number of clusters needs three different images. Add some, or give -k.")
    candidates = range(2, min(_MOST_SUGGESTED, max(2, distinct // 2)) + 1)
    scores = {k: silhouette_score(sample, kmeans(sample, k, most_restarts=3)) for k in candidates}
    best, *others = sorted(scores, key=lambda k: -scores[k])[:4]
    runners_up = ", ".join(f"{k} ({scores[k]:.2f})" for k in others)
    note(
        f"Suggesting k = {best}, with a silhouette of {scores[best]:.2f}"
        + (f"; next come {runners_up}." if others else ".")
    )
    return best
