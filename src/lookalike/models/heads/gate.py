"""ADSL's attention: one sigmoid map, shared by all subspaces, gates the features before they are averaged."""

from dataclasses import replace
from typing import Any

from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor, nn
from torch.nn.functional import layer_norm

from lookalike.models.feature_map import FeatureMap
from lookalike.models.heads.average import AverageHead
from lookalike.models.heads.base import HEADS, Pooled


@HEADS.register("gate")
class GateHead(AverageHead):
    class Options(AverageHead.Options):
        widths: tuple[PositiveInt, PositiveInt] = (128, 32)
        first_kernel: PositiveInt = 3
        settles_after: NonNegativeInt = 0
        """If not 0, the gate reads a transformer's frozen features, and learns only in this many first steps.

        Tuned blocks learn to move the evidence to any position, and the gate would follow them off the finding.
        """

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
        attention = self._attention(features)
        # Divided by the number of positions, not by the sum of the attention (ADSL §III-D).
        feature = (attention.flatten(2) @ features.positions)[:, 0] / features.positions.shape[1]
        return self._project(feature, attention)

    def spread(self, features: FeatureMap) -> Tensor:
        gated = self._attention(features).flatten(1)[:, :, None] * features.positions
        return self.projection(gated) / gated.shape[1]

    def parameter_groups(self) -> list[dict[str, Any]]:
        own = {"params": list(self.gate.parameters()), "steps": self.options.settles_after}
        return [own] if self._reads_frozen else []

    def _offer_frozen(self, channels: int) -> None:
        if self.options.settles_after:
            self._reads_frozen = True
            self.gate[0] = nn.Conv2d(channels, self.options.widths[0], self.options.first_kernel, padding="same")

    def _attention(self, features: FeatureMap) -> Tensor:
        if (frozen := features._frozen) is not None:
            features = replace(features, positions=layer_norm(frozen, frozen.shape[2:]))
        return self.gate(features.grid)
