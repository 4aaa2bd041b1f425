"""The C head: each subspace weighs the channels by squeeze and excitation."""

import torch
from pydantic import Field
from torch import Tensor, nn

from lookalike.models.feature_map import FeatureMap
from lookalike.models.heads.base import HEADS, Head, Pooled
from lookalike.settings import Settings


@HEADS.register("channel")
class ChannelHead(Head):
    class Options(Settings):
        reduction: int = Field(5, ge=1)

    equal_sizes = True

    def __init__(self, channels: int, sizes: list[int], options: Options) -> None:
        super().__init__(channels, sizes, options)
        hidden = max(1, channels // options.reduction)
        self.excitations = nn.ModuleList(
            nn.Sequential(
                nn.Linear(channels, hidden, bias=False),
                nn.ReLU(),
                nn.Linear(hidden, channels, bias=False),
                nn.Sigmoid(),
            )
            for _ in sizes
        )
        self.projection = nn.Linear(channels, sizes[0])

    def forward(self, features: FeatureMap) -> Pooled:
        feature = features.positions.mean(dim=1)
        return Pooled(self.projection(self._weights(feature) * feature[:, None]).flatten(1), feature)

    def spread(self, features: FeatureMap) -> Tensor:
        return self.projection(self.weighted(features)).flatten(2) / features.positions.shape[1]

    def weighted(self, features: FeatureMap) -> Tensor:
        """(B, N, K, C)."""
        return self._weights(features.positions.mean(dim=1))[:, None] * features.positions[:, :, None]

    def _weights(self, feature: Tensor) -> Tensor:
        """(B, K, C)."""
        return torch.stack([excite(feature) for excite in self.excitations], dim=1)
