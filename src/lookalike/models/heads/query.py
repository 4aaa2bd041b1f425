"""A-grouping's head: each subspace has a learned query, and all share the keys and values."""

from typing import Any

import torch
from pydantic import Field
from torch import Tensor, nn

from lookalike.models.feature_map import FeatureMap
from lookalike.models.heads.base import HEADS, Head, Pooled
from lookalike.settings import Settings


@HEADS.register("query")
class QueryHead(Head):
    class Options(Settings):
        key_reduction: int = Field(8, ge=1)
        query_decay: float | None = Field(None, ge=0)

    equal_sizes = True

    def __init__(self, channels: int, sizes: list[int], options: Options) -> None:
        super().__init__(channels, sizes, options)
        self.keys = nn.Linear(channels, max(1, channels // options.key_reduction), bias=False)
        self.values = nn.Linear(channels, sizes[0], bias=False)
        self.queries = self._new_queries(len(sizes))
        self._shares_values = True

    def forward(self, features: FeatureMap) -> Pooled:
        # Eq. 7 and 8, regrouped so that no key or value is made for each position. The result is the same.
        probes = self.queries[: len(self.sizes)] @ self.keys.weight
        logits = (probes @ features.positions.transpose(1, 2)).float()
        positions = features.positions
        if features.kept is not None:
            share = features.kept.float().mean(dim=1)[:, None, None]
            logits = (logits * share).masked_fill(~features.kept[:, None], -torch.inf)
        attention = logits.softmax(dim=2)
        attended = (attention if features.kept is None else attention * share) @ positions
        values = self.values(attended)
        if self._shares_values:
            raw = values.flatten(1)
        else:
            raw = torch.cat([part[:, index] for index, part in enumerate(values.split(self.sizes, dim=2))], dim=1)
        return Pooled(raw, attended.mean(dim=1), attention.unflatten(2, features.shape))

    def spread(self, features: FeatureMap) -> Tensor:
        attention, values = self(features).attention.flatten(2), self.values(features.positions)
        own_values = [values] * len(self.sizes) if self._shares_values else values.split(self.sizes, dim=2)
        return torch.cat([attention[:, index, :, None] * own for index, own in enumerate(own_values)], dim=2)

    def prepare_to_grow(self) -> None:
        """Subspaces of changing sizes cannot share values, so each gets rows of its own, and a query waits for it."""
        self.values = nn.Linear(self.channels, sum(self.sizes), bias=False)
        self.queries = self._new_queries(sum(self.sizes))
        self._shares_values = False

    def row_layers(self) -> list[nn.Linear]:
        return [] if self._shares_values else [self.values]

    def parameter_groups(self) -> list[dict[str, Any]]:
        decay = self.options.query_decay
        return [] if decay is None else [{"params": [self.queries], "weight_decay": decay}]

    def _new_queries(self, count: int) -> nn.Parameter:
        bound = self.keys.out_features**-0.5
        return nn.Parameter(torch.empty(count, self.keys.out_features).uniform_(-bound, bound))
