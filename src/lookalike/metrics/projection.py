"""Embeddings on a plane."""

import numpy as np
from sklearn.manifold import TSNE

MOST_POINTS = 1500


def plane_layout(vectors: np.ndarray) -> np.ndarray:
    """(N, 2) from 0 to 1, by t-SNE."""
    if len(vectors) < 3:
        return np.linspace([0.25, 0.5], [0.75, 0.5], len(vectors))
    perplexity = min(30, (len(vectors) - 1) / 3)
    points = TSNE(perplexity=perplexity, init="random", max_iter=500, random_state=0).fit_transform(vectors)
    return (points - points.min(axis=0)) / np.maximum(np.ptp(points, axis=0), 1e-9)
