"""Average pooling and one linear layer. Without a bias, this is the N head (one subspace) and the M head (several)."""

from pydantic import Field
from torch import Tensor, nn

from lookalike.models.feature_map import FeatureMap
from lookalike.models.heads.base import HEADS, Head, Pooled
from lookalike.settings import Settings


@HEADS.register("average")
class AverageHead(Head):
    class Options(Settings):
        bias: bool = True
        dropout: float = Field(0.0, ge=0, lt=1)

    def __init__(self, channels: int, sizes: list[int], options: Options) -> None:
        super().__init__(channels, sizes, options)
        self.dropout = nn.Dropout(options.dropout)
        self.projection = nn.Linear(channels, sum(sizes), bias=options.bias)
        for rows in self.projection.weight.data.split(sizes):
            nn.init.xavier_normal_(rows)

    def forward(self, features: FeatureMap) -> Pooled:
        return self._project(features.positions.mean(dim=1))

    def spread(self, features: FeatureMap) -> Tensor:
        return self.projection(features.positions) / features.positions.shape[1]

    def row_layers(self) -> list[nn.Linear]:
        return [self.projection]

    def _project(self, feature: Tensor, attention: Tensor | None = None) -> Pooled:
        return Pooled(self.projection(self.dropout(feature)), feature, attention)
