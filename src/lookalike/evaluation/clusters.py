"""Sorting embedded images into clusters, and choosing how many clusters to make."""

from typing import Any

import numpy as np

from lookalike.console import note
from lookalike.data.dataset import Dataset
from lookalike.errors import LookalikeError
from lookalike.metrics.embedding import kmeans

_MOST_SUGGESTED_CLUSTERS, _IMAGES_TO_SUGGEST_FROM = 20, 2000


def assign_clusters(dataset: Dataset, vectors: np.ndarray, k: int | None) -> list[dict[str, Any]]:
    """Cluster the images by k-means, and return each image's path, cluster and similarity to the cluster's centre.

    Clusters are numbered by size, with 1 for the largest. If `k` is None, the number of clusters is chosen here.
    """
    clusters = kmeans(vectors, k or _suggest_k(vectors))
    by_size = sorted(set(clusters.tolist()), key=lambda label: -np.count_nonzero(clusters == label))

    assignments: list[dict[str, Any]] = []
    for number, cluster in enumerate(by_size, 1):
        rows = np.flatnonzero(clusters == cluster)
        centre = vectors[rows].mean(axis=0)
        similarities = vectors[rows] @ centre / np.linalg.norm(centre)
        assignments += [
            {"path": str(dataset.cases[rows[i]].path), "cluster": number, "similarity": float(similarities[i])}
            for i in np.argsort(-similarities, kind="stable")
        ]
    return assignments


def _suggest_k(vectors: np.ndarray) -> int:
    """Return the number of clusters that gives the best silhouette score, and print the best few choices."""
    from sklearn.metrics import silhouette_score

    sample = vectors[np.random.default_rng(0).permutation(len(vectors))[:_IMAGES_TO_SUGGEST_FROM]]
    distinct = len(np.unique(sample.round(5), axis=0))
    if distinct < 3:
        raise LookalikeError("Suggesting a number of clusters needs three different images. Add some, or give -k.")
    candidates = range(2, min(_MOST_SUGGESTED_CLUSTERS, max(2, distinct // 2)) + 1)
    scores = {k: silhouette_score(sample, kmeans(sample, k, most_restarts=3)) for k in candidates}
    best, *others = sorted(scores, key=lambda k: -scores[k])[:4]
    runners_up = ", ".join(f"{k} ({scores[k]:.2f})" for k in others)
    note(
        f"Suggesting k = {best} clusters, which has the best silhouette score ({scores[best]:.2f})"
        + (f". The next best values of k are {runners_up}." if others else ".")
    )
    return best
