"""All chance in training derives from the seed and a position, so that a run can be repeated and resumed."""

import zlib

import numpy as np
import torch


def reseed(seed: int, purpose: str, position: int = 0) -> np.random.Generator:
    """Seed PyTorch's generators, and return a NumPy generator to match."""
    rng = np.random.default_rng([seed, zlib.crc32(purpose.encode()), position])
    reseed_torch(int(rng.integers(2**63)))
    return rng


def reseed_torch(seed: int) -> None:
    """Only the generators in use. `torch.manual_seed` records a stack trace for each kind of device that is not."""
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)
    elif torch.backends.mps.is_available():
        torch.mps.manual_seed(seed)
