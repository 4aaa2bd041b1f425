"""Making all directions of some features count alike."""

import numpy as np


def whitening_of(features: np.ndarray, strength: float = 1) -> np.ndarray:
    """(C, C) for features (N, C), with the strongest direction in the first column. At strength 0 it only turns them.

    Ledoit and Wolf's covariance stays sound with fewer images than channels.
    """
    from sklearn.covariance import ledoit_wolf

    variances, directions = np.linalg.eigh(ledoit_wolf(features.astype(np.float64))[0])
    return np.ascontiguousarray((directions / variances.clip(1e-12) ** (strength / 2))[:, ::-1], np.float32)


def whitening_against(features: np.ndarray, noise: np.ndarray | None, strength: float = 1) -> np.ndarray:
    """With `noise`, the differences between two views of an image, it is those that are made alike.

    The first columns are then the directions in which images differ most for how little their views do.
    """
    if noise is None:
        return whitening_of(features, strength)
    matrix = whitening_of(noise, strength)
    return matrix @ whitening_of(features @ matrix, 0)
