"""An average head for each copy of the backbone, so that the subspaces share nothing that is trained."""

import torch
from torch import Tensor, nn

from lookalike.models.feature_map import FeatureMap
from lookalike.models.heads.base import HEADS, Head, Pooled


@HEADS.register("separate")
class SeparateHead(Head):
    owns_branches = True

    def __init__(self, channels: int, sizes: list[int], options: Head.Options) -> None:
        super().__init__(channels, sizes, options)
        self.projections = nn.ModuleList(nn.Linear(channels // len(sizes), size) for size in sizes)

    def forward(self, features: FeatureMap) -> Pooled:
        feature = features.positions.mean(dim=1)
        return Pooled(self._project(feature), feature)

    def spread(self, features: FeatureMap) -> Tensor:
        return self._project(features.positions) / features.positions.shape[1]

    def _project(self, features: Tensor) -> Tensor:
        pairs = zip(self.projections, features.chunk(len(self.sizes), dim=-1), strict=True)
        return torch.cat([project(own) for project, own in pairs], dim=-1)
