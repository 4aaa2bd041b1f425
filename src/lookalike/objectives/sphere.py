"""Distances between unit vectors."""

import torch
from torch import Tensor

_NEAREST = 0.5


def distances(first: Tensor, second: Tensor) -> Tensor:
    """(M, D) and (N, D) to (M, N). The small constant keeps the gradient finite at 0."""
    return ((2 - 2 * first @ second.T).clamp(min=0) + 1e-8).sqrt()


def log_inverse_density(distance: Tensor, dim: int) -> Tensor:
    """ln 1/q(d), up to a constant, where q is the density of distances between random unit vectors (DiVA §3.2)."""
    distance = distance.clamp(min=_NEAREST)
    return -(dim - 2) * distance.log() - (dim - 3) / 2 * torch.log((1 - distance**2 / 4).clamp(min=1e-8))
