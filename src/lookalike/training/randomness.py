"""All chance in training derives from the seed and a position, so that a run can be repeated and resumed."""

import zlib

import numpy as np
import torch


def reseed(seed: int, purpose: str, position: int = 0) -> np.random.Generator:
    """Seed PyTorch's generators, and return a NumPy generator to match."""
    rng = np.random.default_rng([seed, zlib.crc32(purpose.encode()), position])
    torch.manual_seed(int(rng.integers(2**63)))
    return rng
