"""The G head: each subspace multiplies every feature by a linear, signed mask of its own."""

from pydantic import Field
from torch import Tensor, nn

from lookalike.models.feature_map import FeatureMap
from lookalike.models.heads.base import HEADS, Head, Pooled
from lookalike.settings import Settings


@HEADS.register("mask")
class MaskHead(Head):
    class Options(Settings):
        reduction: int = Field(8, ge=1)

    equal_sizes = True

    def __init__(self, channels: int, sizes: list[int], options: Options) -> None:
        super().__init__(channels, sizes, options)
        hidden = max(1, channels // options.reduction)
        self.reduce = nn.Linear(channels, hidden)
        self.masks = nn.Linear(hidden, len(sizes) * channels)
        self.projection = nn.Linear(channels, sizes[0], bias=False)

    def forward(self, features: FeatureMap) -> Pooled:
        masked = self.weighted(features).mean(dim=1)
        return Pooled(self.projection(masked).flatten(1), masked.mean(dim=1))

    def spread(self, features: FeatureMap) -> Tensor:
        return self.projection(self.weighted(features)).flatten(2) / features.positions.shape[1]

    def weighted(self, features: FeatureMap) -> Tensor:
        """(B, N, K, C)."""
        positions = features.positions
        # The mask must see features at their own scale, whatever share of the positions was dropped.
        unscaled = positions if features.kept is None else positions * features.kept.float().mean().to(positions.dtype)
        masks = self.masks(self.reduce(unscaled)).unflatten(2, (len(self.sizes), self.channels))
        return masks * positions[:, :, None]
