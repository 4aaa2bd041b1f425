"""Embeddings on a plane."""

import numpy as np

MOST_POINTS = 1500
_NEAREST, _REACH, _SHARPNESS, _AT_ONCE = 15, 0.08, 3, 4096


def plane_layout(vectors: np.ndarray) -> np.ndarray:
    """(N, 2) from 0 to 1, by t-SNE."""
    # scikit-learn takes a second or two to import.
    from sklearn.manifold import TSNE

    if len(vectors) < 3:
        return np.linspace([0.25, 0.5], [0.75, 0.5], len(vectors))
    perplexity = min(30, (len(vectors) - 1) / 3)
    points = TSNE(perplexity=perplexity, init="random", max_iter=500, random_state=0).fit_transform(vectors)
    return (points - points.min(axis=0)) / np.maximum(np.ptp(points, axis=0), 1e-9)


def placed_among(vectors: np.ndarray, landmarks: np.ndarray, places: np.ndarray) -> np.ndarray:
    """(N, 2): each vector between the `places` of its nearest `landmarks`, all of unit length.

    Only those close to the very nearest count. A mean of two distant islands would lie in the sea between them.
    """
    count, placed = min(_NEAREST, len(landmarks)), np.empty((len(vectors), 2))
    for start in range(0, len(vectors), _AT_ONCE):
        distances = 1 - vectors[start : start + _AT_ONCE] @ landmarks.T
        nearest = np.argpartition(distances, count - 1, axis=1)[:, :count]
        nearest = np.take_along_axis(nearest, np.take_along_axis(distances, nearest, 1).argsort(axis=1), 1)
        squares, near = np.maximum(np.take_along_axis(distances, nearest, 1), 1e-6), places[nearest]
        apart = np.linalg.norm(near - near[:, :1], axis=2)
        weights = (squares[:, :1] / squares) ** _SHARPNESS * np.exp(-((apart / _REACH) ** 2))
        placed[start : start + _AT_ONCE] = (weights[..., None] * near).sum(axis=1) / weights.sum(axis=1, keepdims=True)
    return placed
