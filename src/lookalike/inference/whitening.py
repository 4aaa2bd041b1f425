"""Whitening, which rescales features so that every direction has the same variance."""

import numpy as np


def whitening_of(features: np.ndarray, strength: float = 1) -> np.ndarray:
    """Return the matrix (C, C) that whitens features (N, C), with the direction of most variance in the first column.

    A `strength` of 1 whitens fully, and 0 only rotates the features. The Ledoit-Wolf estimate of the covariance is
    used, because it stays well conditioned with fewer images than channels.
    """
    from sklearn.covariance import ledoit_wolf

    variances, directions = np.linalg.eigh(ledoit_wolf(features.astype(np.float64))[0])
    return np.ascontiguousarray((directions / variances.clip(1e-12) ** (strength / 2))[:, ::-1], np.float32)


def whitening_against(features: np.ndarray, noise: np.ndarray | None, strength: float = 1) -> np.ndarray:
    """Return a matrix (C, C) that whitens the `noise`, or that whitens the features if `noise` is None.

    `noise` holds the differences between two views of the same image. The first columns are then the directions in
    which different images vary most, relative to how much the views of one image vary.
    """
    if noise is None:
        return whitening_of(features, strength)
    matrix = whitening_of(noise, strength)
    return matrix @ whitening_of(features @ matrix, 0)
