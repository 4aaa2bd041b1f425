"""How evenly an embedding uses its dimensions."""

import numpy as np

# Below this share a singular value is rounding noise, and a zero would make the decay infinite.
_SMALLEST_SHARE = 1e-8


def spectrum(vectors: np.ndarray) -> np.ndarray:
    """The singular values of the uncentred (N, D) matrix as shares of their sum, largest first."""
    wide = vectors.astype(np.float64)
    values = np.sqrt(np.linalg.eigvalsh(wide.T @ wide).clip(0))[::-1][: len(vectors)]
    return np.maximum(values / values.sum(), _SMALLEST_SHARE)


def spectral_decay(vectors: np.ndarray) -> float:
    """KL(uniform ‖ spectrum), in nats. 0 means that every direction is used alike."""
    shares = spectrum(vectors)
    return float(-np.log(len(shares)) - np.log(shares).mean())
