"""Every random draw derives from the seed and a position, so that a run can be repeated and resumed."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


@contextmanager
def seeded(seed: int, purpose: str, position: int = 0) -> Iterator[np.random.Generator]:
    """Seed PyTorch's generators for the block, and yield a NumPy generator to match. The caller's draws are unmoved."""
    torch_seed, rng = seeds_of(seed, purpose, position)
    states = [(generator, generator.get_state()) for generator in _generators()]
    try:
        reseed_torch(torch_seed)
        yield rng
    finally:
        for generator, state in states:
            generator.set_state(state)


def seeds_of(seed: int, purpose: str, position: int) -> tuple[int, np.random.Generator]:
    """What `seeded` gives to PyTorch, and what it yields."""
    rng = np.random.default_rng([seed, zlib.crc32(purpose.encode()), position])
    return int(rng.integers(2**63)), rng


def reseed_torch(seed: int) -> None:
    """For use within `seeded`."""
    for generator in _generators():
        generator.manual_seed(seed)


def _generators() -> list[torch.Generator]:
    """Only those in use. `torch.manual_seed` records a stack trace for each kind of device that is not."""
    if torch.cuda.is_initialized():
        return [torch.default_generator, *torch.cuda.default_generators]
    return [torch.default_generator, *([torch.mps._get_default_mps_generator()] if torch.mps.is_available() else [])]
