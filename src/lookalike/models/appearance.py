"""The subspace of what a finding looks like: middle features, pooled under the head's attention and whitened."""

import numpy as np
import torch
from torch import Tensor, nn

from lookalike.inference.description import AppearanceSettings
from lookalike.inference.whitening import whitening_against


class Appearance(nn.Module):
    def __init__(self, settings: AppearanceSettings) -> None:
        super().__init__()
        self.settings = settings
        self.mean: Tensor
        self.whitening: Tensor
        self.register_buffer("mean", torch.zeros(settings.channels))
        self.register_buffer("whitening", torch.zeros(settings.channels, settings.dim))

    def forward(self, positions: Tensor, attention: Tensor | None) -> Tensor:
        """From (B, N, C) and the head's (B, 1 or K, h, w) to (B, dim), not yet of unit length."""
        with torch.autocast(positions.device.type, enabled=False):
            return (pooled(positions, attention) - self.mean) @ self.whitening

    def spread(self, positions: Tensor, attention: Tensor | None) -> Tensor:
        """(B, N, dim): what each position adds."""
        with torch.autocast(positions.device.type, enabled=False):
            return _weights(positions, attention) * (positions.float() - self.mean) @ self.whitening

    def fit(self, features: np.ndarray, noise: np.ndarray | None = None) -> None:
        """To the training images' `pooled` features (N, C). Dimensions beyond their rank stay zero."""
        count = min(self.settings.dim, features.shape[1], max(1, len(features) - 1))
        self.mean[:] = torch.from_numpy(features.mean(axis=0))
        self.whitening[:, :count] = torch.from_numpy(whitening_against(features, noise)[:, :count])


def pooled(positions: Tensor, attention: Tensor | None) -> Tensor:
    """(B, C), in float32."""
    return (_weights(positions, attention) * positions.float()).sum(dim=1)


def _weights(positions: Tensor, attention: Tensor | None) -> Tensor:
    """(B, N, 1), which sum to 1 over the positions."""
    if attention is None:
        return torch.ones_like(positions[:, :, :1]).float() / positions.shape[1]
    weights = attention.float().mean(dim=1).flatten(1)[:, :, None] + 1e-6
    return weights / weights.sum(dim=1, keepdim=True)
