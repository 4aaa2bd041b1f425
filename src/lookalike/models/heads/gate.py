"""ADSL's attention: one sigmoid map, shared by all subspaces, gates the features before they are averaged."""

from pydantic import PositiveInt
from torch import Tensor, nn

from lookalike.models.feature_map import FeatureMap
from lookalike.models.heads.average import AverageHead
from lookalike.models.heads.base import HEADS, Pooled


@HEADS.register("gate")
class GateHead(AverageHead):
    class Options(AverageHead.Options):
        widths: tuple[PositiveInt, PositiveInt] = (128, 32)
        first_kernel: PositiveInt = 3

    def __init__(self, channels: int, sizes: list[int], options: Options) -> None:
        super().__init__(channels, sizes, options)
        first, second = options.widths
        self.gate = nn.Sequential(
            nn.Conv2d(channels, first, options.first_kernel, padding="same"),
            nn.ReLU(),
            nn.Conv2d(first, second, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(second, 1, 3, padding=1),
            nn.Sigmoid(),
        )

    def forward(self, features: FeatureMap) -> Pooled:
        attention = self.gate(features.grid)
        # Divided by the number of positions, not by the sum of the attention (ADSL §III-D).
        feature = (attention.flatten(2) @ features.positions)[:, 0] / features.positions.shape[1]
        return self._project(feature, attention)

    def spread(self, features: FeatureMap) -> Tensor:
        gated = self.gate(features.grid).flatten(1)[:, :, None] * features.positions
        return self.projection(gated) / gated.shape[1]
