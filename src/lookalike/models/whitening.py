"""Making all directions of some features count alike."""

import numpy as np


def whitening_of(features: np.ndarray, centred: bool = True) -> np.ndarray:
    """(C, C) for features (N, C), with the strongest direction in the first column.

    Ledoit and Wolf's covariance stays sound with fewer images than channels. Unless the features will be `centred`,
    their mean counts as one more direction.
    """
    from sklearn.covariance import ledoit_wolf

    variances, directions = np.linalg.eigh(ledoit_wolf(features.astype(np.float64), assume_centered=not centred)[0])
    return np.ascontiguousarray((directions / np.sqrt(variances.clip(1e-12)))[:, ::-1], np.float32)
