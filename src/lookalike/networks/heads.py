"""Heads, which pool a feature map into the subspaces of an embedding."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor, nn
from torch.nn.functional import layer_norm

from lookalike.errors import LookalikeError
from lookalike.registry import Registry
from lookalike.settings import PartSettings, Settings

# --- What a head is given.


@dataclass(frozen=True)
class FeatureMap:
    positions: Tensor
    """(B, N, C), row by row. A position dropped in training is zero, and the others are scaled to keep the mean."""
    shape: tuple[int, int]
    """Height and width, whose product is N."""
    kept: Tensor | None = None
    """(B, N), false where a position was dropped."""
    class_token: Tensor | None = None
    """(B, C), a transformer's class token."""
    _frozen: Tensor | None = None
    """(B, N, C'), the frozen features of the same positions, for a head that reads them."""

    @property
    def grid(self) -> Tensor:
        """(B, C, h, w), with no copy."""
        return self.positions.unflatten(1, self.shape).permute(0, 3, 1, 2)


# --- What every head provides.


@dataclass(frozen=True)
class Pooled:
    raw: Tensor
    """(B, D): the subspaces side by side, not yet of unit length."""
    feature: Tensor
    """(B, C): the pooled feature, by which schedules cluster the images."""
    attention: Tensor | None = None
    """(B, 1 or K, h, w)."""


class Head(nn.Module):
    class Options(PartSettings):
        pass

    equal_sizes = False
    """True if the subspaces share weights, so that each must have ⌊D / K⌋ dimensions."""
    owns_branches = False
    """True if each subspace has its own copy of the tuned stages, whose channels then arrive side by side."""
    _reads_frozen = False

    def __init__(self, channels: int, sizes: list[int], options: Any) -> None:
        super().__init__()
        self.channels, self.sizes, self.options = channels, sizes, options

    def forward(self, features: FeatureMap) -> Pooled:
        raise NotImplementedError

    def spread(self, features: FeatureMap) -> Tensor:
        """(B, N, D): what each position adds to `raw` with the attention held fixed, so that they sum to it."""
        raise LookalikeError(f"The head {type(self).__name__} has no `spread` method, so it cannot explain a match.")

    def row_layers(self) -> list[nn.Linear]:
        """The layers whose output i feeds only dimension i of the embedding. A head with none cannot be split."""
        return []

    def prepare_to_grow(self) -> None:
        """Called once, before training or loading, if the schedule may add subspaces."""
        if not self.row_layers():
            raise LookalikeError(
                "This head cannot be split, since its subspaces share their last layer. "
                "Use the average, gate or query head, or another schedule."
            )

    def _offer_frozen(self, channels: int) -> None:
        """Called once, if a transformer's frozen features lie on the same grid."""

    def parameter_groups(self) -> list[dict[str, Any]]:
        """Optimiser groups for any parameters that need a rate or a decay of their own."""
        return []


HEADS: Registry[Head] = Registry("head", Head)


# --- Average pooling and one linear layer. Without a bias, this is the N head (one subspace) and the M head (several).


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


# --- ADSL's attention: one sigmoid map, shared by all subspaces, gates the features before they are averaged.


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


# --- A-grouping's head: each subspace has a learned query, and all share the keys and values.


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


# --- The G head: each subspace multiplies every feature by a linear, signed mask of its own.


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


# --- The C head: each subspace weighs the channels by squeeze and excitation.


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


# --- An average head for each copy of the backbone, so that the subspaces share nothing that is trained.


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


# --- How subspaces pool the feature map. Importing a head's module registers it.

__all__ = ["HEADS", "Head", "Pooled"]
