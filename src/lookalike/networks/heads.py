"""Heads, which pool a feature map into the subspaces of an embedding.

In shapes, B counts images, N positions, C channels, K subspaces and D the dimensions of the embedding.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor, nn
from torch.nn.functional import layer_norm

from lookalike.errors import LookalikeError
from lookalike.networks.detectors import Detectors
from lookalike.registry import Registry
from lookalike.settings import PartSettings, Settings

# Differences in an image's attention that are much smaller than the root of this are rounding errors.
_LEAST_VARIANCE = 1e-4
# With `batch_norm`, the head's linear layer starts at this fraction of its usual weights.
_SMALL_START = 0.05


@dataclass(frozen=True)
class FeatureMap:
    """The backbone's features for a batch of images, as a head receives them."""

    positions: Tensor
    """(B, N, C): the features of each position of the grid, row by row.

    A position that training dropped is zero, and the other positions are scaled up to keep the mean.
    """
    shape: tuple[int, int]
    """The height and width of the grid of positions. Their product is N."""
    kept: Tensor | None = None
    """(B, N): false where training dropped a position. It is None if no position was dropped."""
    class_token: Tensor | None = None
    """(B, C): a transformer's class token, or None if the network does not use one."""
    _frozen: Tensor | None = None
    """(B, N, C'): the frozen stages' features at the same positions. Only a head that reads them gets them."""

    @property
    def grid(self) -> Tensor:
        """The features laid out as (B, C, h, w) for convolutions, without a copy."""
        return self.positions.unflatten(1, self.shape).permute(0, 3, 1, 2)


@dataclass(frozen=True)
class Pooled:
    """What a head returns for a batch of images."""

    raw: Tensor
    """(B, D): the embeddings, with their subspaces side by side and not yet normalised."""
    feature: Tensor
    """(B, C): each image's pooled features, by which schedules cluster the images."""
    attention: Tensor | None = None
    """(B, 1 or K, h, w): one attention map for all subspaces or one for each, or None if the head has no attention."""
    _sharpened: Tensor | None = None
    """(B, 1, h, w): the weights that a gate pooled by, which differ from its attention once it is sharpened."""

    @property
    def _position_weights(self) -> Tensor | None:
        """(B, 1 or K, h, w): the weights by which the head pooled the positions, or None if they were equal."""
        return self.attention if self._sharpened is None else self._sharpened


class Head(nn.Module):
    """The base class of heads. A head pools features with `channels` channels into subspaces of the given `sizes`."""

    class Options(PartSettings):
        pass

    equal_sizes = False
    """True if the subspaces share weights, so that each must have ⌊D / K⌋ dimensions."""
    owns_branches = False
    """True if each subspace has its own copy of the trainable stages. The head gets their channels side by side."""
    _reads_frozen = False
    """True if the head needs the frozen stages' features in each `FeatureMap`."""
    _has_settled = False
    """True from the training step at which the head's attention stops learning."""

    def __init__(self, channels: int, sizes: list[int], options: Any) -> None:
        super().__init__()
        self.channels, self.sizes, self.options = channels, sizes, options

    def forward(self, features: FeatureMap) -> Pooled:
        """Pool the feature map into an unnormalised embedding for each image."""
        raise NotImplementedError

    def spread(self, features: FeatureMap) -> Tensor:
        """Return what each position adds to the raw embedding, as (B, N, D).

        Any attention is held fixed, so that the sum over the positions equals `Pooled.raw`.
        """
        raise LookalikeError(f"The head {type(self).__name__} has no `spread` method, so it cannot explain a match.")

    def row_layers(self) -> list[nn.Linear]:
        """Return the linear layers whose output i feeds only dimension i of the embedding.

        A schedule can split a subspace only if the head has such layers.
        """
        return []

    def prepare_to_grow(self) -> None:
        """Prepare the head for a schedule that may add subspaces. This is called once, before training or loading."""
        if not self.row_layers():
            raise LookalikeError(
                "The schedule adds subspaces during training, but this head cannot be split into more subspaces. "
                "Use the average, gate or query head, or another schedule."
            )

    def _offer_frozen(self, channels: int) -> None:
        """Tell the head that it may read a transformer's frozen features, which have this many channels.

        This is called once, and only if those features lie on the same grid as the last feature map.
        """

    def _begin_step(self, number: int, progress: float) -> None:
        """Tell the head the number of the next training step, and the share of the training that is done."""

    def _settle(self, batches: Iterable[FeatureMap], labels: Tensor) -> None:
        """Show the head a sample of the training images and their class numbers, once `_has_settled` is true.

        The feature maps hold only the frozen stages' features.
        """

    def parameter_groups(self) -> list[dict[str, Any]]:
        """Return optimiser groups for any parameters that need a separate learning rate or weight decay."""
        return []


HEADS: Registry[Head] = Registry("head", Head)


@HEADS.register("average")
class AverageHead(Head):
    """Average pooling followed by one linear layer.

    Without a bias, this is the A-grouping paper's N head (with one subspace) or M head (with several).
    """

    class Options(Settings):
        bias: bool = True
        dropout: float = Field(0.0, ge=0, lt=1)
        batch_norm: bool = False
        """Whether to standardise the pooled features before the linear layer, which then starts with small weights.

        Such a layer finds the classes within a few steps, before its random start can distort a pretrained backbone.
        """

    def __init__(self, channels: int, sizes: list[int], options: Options) -> None:
        super().__init__(channels, sizes, options)
        self.dropout, self.norm = nn.Dropout(options.dropout), _Standardise(channels) if options.batch_norm else None
        self.projection = nn.Linear(channels, sum(sizes), bias=options.bias)
        for rows in self.projection.weight.data.split(sizes):
            nn.init.xavier_normal_(rows)
        for parameter in self.projection.parameters() if options.batch_norm else ():
            parameter.data *= _SMALL_START

    def forward(self, features: FeatureMap) -> Pooled:
        return self._project(features.positions.mean(dim=1))

    def spread(self, features: FeatureMap) -> Tensor:
        return self._spread(features.positions)

    def row_layers(self) -> list[nn.Linear]:
        return [self.projection]

    def _project(self, feature: Tensor) -> Pooled:
        return Pooled(self.projection(self.dropout(self.norm(feature) if self.norm else feature)), feature)

    def _spread(self, weighted: Tensor) -> Tensor:
        """Return what each position adds to the embedding, if the pooled features are the mean of `weighted`."""
        return self.projection(self.norm.fixed(weighted) if self.norm else weighted) / weighted.shape[1]


class _Standardise(nn.BatchNorm1d):
    """BatchNorm in float32 and without a learned scale. A batch of one image uses the running statistics."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels, affine=False)

    def forward(self, features: Tensor) -> Tensor:
        return super().forward(features.float()) if self.training and len(features) > 1 else self.fixed(features)

    def fixed(self, features: Tensor) -> Tensor:
        """Standardise features (..., C) with the running statistics, which is a linear map."""
        assert self.running_mean is not None and self.running_var is not None
        return (features.float() - self.running_mean) * (self.running_var + self.eps).rsqrt()


@HEADS.register("gate")
class GateHead(AverageHead):
    """ADSL's head: one sigmoid attention map, shared by all subspaces, gates the features before they are averaged."""

    class Options(AverageHead.Options):
        widths: tuple[PositiveInt, PositiveInt] = (128, 32)
        first_kernel: PositiveInt = 3
        settles_after: NonNegativeInt = 0
        """If not 0, the gate reads a transformer's frozen features, and stops learning after this many steps.

        Otherwise the trainable blocks learn to move the evidence to any position, and the gate follows the evidence
        away from the finding.
        """
        sharpness: float | None = Field(None, ge=0, le=10)
        """If above 0, a gate that has settled pools by the softmax of this factor times its standardised attention.

        The attention itself differs little between a small finding and the rest of the image, so under it most of the
        embedding would come from elsewhere.
        """
        detectors: NonNegativeInt | None = None
        """The number of classes for which a sharpened gate fits a detector as it settles, or 0 for none.

        The attention may cover a whole organ. It is multiplied by the root of the detectors' probability first.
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
        self.detectors: Detectors | None = None

    def forward(self, features: FeatureMap) -> Pooled:
        attention = self._attention(features)
        weights = self._sharpen(features, attention)
        # The sum is divided by the number of positions, not by the sum of the attention (ADSL §III-D).
        feature = (weights.to(attention.dtype).flatten(2) @ features.positions)[:, 0] / features.positions.shape[1]
        return replace(self._project(feature), attention=attention, _sharpened=weights)

    def spread(self, features: FeatureMap) -> Tensor:
        weights = self._sharpen(features, self._attention(features))
        return self._spread(weights.flatten(1)[:, :, None] * features.positions)

    def parameter_groups(self) -> list[dict[str, Any]]:
        gate_group = {"params": list(self.gate.parameters()), "steps": self.options.settles_after}
        return [gate_group] if self._reads_frozen else []

    def _offer_frozen(self, channels: int) -> None:
        if self.options.settles_after:
            self._reads_frozen = True
            self.gate[0] = nn.Conv2d(channels, self.options.widths[0], self.options.first_kernel, padding="same")
            self.detectors = Detectors(channels, self.options.detectors) if self.options.detectors else None

    def _begin_step(self, number: int, progress: float) -> None:
        # In a short training, the later layers still need half of the steps to adapt to the sharper weights.
        self._has_settled = number >= self.options.settles_after or progress >= 0.5

    @torch.no_grad()
    def _settle(self, batches: Iterable[FeatureMap], labels: Tensor) -> None:
        if self.detectors:
            pairs = ((_normalised_frozen(batch).float(), self._attention(batch).flatten(1)) for batch in batches)
            features, attention = map(torch.cat, zip(*pairs, strict=True))
            self.detectors.fit(features, attention, labels.to(features.device))

    def _sharpen(self, features: FeatureMap, attention: Tensor) -> Tensor:
        """Return the weights (B, 1, h, w) to pool by. They are the attention itself unless the gate is sharpened."""
        if not (self.options.sharpness and self._reads_frozen) or (self.training and not self._has_settled):
            return attention
        values = attention.detach().float().flatten(1)
        if self.detectors:
            # Under the probability itself, a lesion that the attention outlines well would shrink to one spot.
            values = values * self.detectors(_normalised_frozen(features)).float().sqrt()
        values = values - values.mean(dim=1, keepdim=True)
        standardised = values * (values.square().mean(dim=1, keepdim=True) + _LEAST_VARIANCE).rsqrt()
        # The weights have the mean of an undecided gate, so that the embedding keeps its scale.
        weights = (self.options.sharpness * standardised).softmax(dim=1).view_as(attention) * (0.5 * values.shape[1])
        # A distributed training needs every step to use the same parameters.
        return weights + 0 * attention if self.training else weights

    def _attention(self, features: FeatureMap) -> Tensor:
        if features._frozen is not None:
            features = replace(features, positions=_normalised_frozen(features))
        return self.gate(features.grid)


def _normalised_frozen(features: FeatureMap) -> Tensor:
    assert features._frozen is not None
    return layer_norm(features._frozen, features._frozen.shape[2:])


@HEADS.register("query")
class QueryHead(Head):
    """A-grouping's attention head: each subspace has a learned query, and all subspaces share the keys and values."""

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
        # These are the paper's equations 7 and 8, regrouped so that no key or value is computed for each position.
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
        values_by_subspace = [values] * len(self.sizes) if self._shares_values else values.split(self.sizes, dim=2)
        return torch.cat(
            [attention[:, index, :, None] * value for index, value in enumerate(values_by_subspace)], dim=2
        )

    def prepare_to_grow(self) -> None:
        """Give each subspace separate rows of the value layer, and create queries for the subspaces to come.

        Subspaces whose sizes change cannot share their values.
        """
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


@HEADS.register("mask")
class MaskHead(Head):
    """The A-grouping paper's G head: each subspace multiplies the features by a separate, signed, linear mask."""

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
        """Return each position's features multiplied by each subspace's mask, as (B, N, K, C)."""
        positions = features.positions
        # Dropping positions scaled the others up. The mask must see the features at their original scale.
        unscaled = positions if features.kept is None else positions * features.kept.float().mean().to(positions.dtype)
        masks = self.masks(self.reduce(unscaled)).unflatten(2, (len(self.sizes), self.channels))
        return masks * positions[:, :, None]


@HEADS.register("channel")
class ChannelHead(Head):
    """The A-grouping paper's C head: each subspace weights the channels by squeeze and excitation."""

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
        """Return each position's features multiplied by each subspace's channel weights, as (B, N, K, C)."""
        return self._weights(features.positions.mean(dim=1))[:, None] * features.positions[:, :, None]

    def _weights(self, feature: Tensor) -> Tensor:
        """Return each subspace's weights for the channels (B, K, C), from the pooled features (B, C)."""
        return torch.stack([excite(feature) for excite in self.excitations], dim=1)


@HEADS.register("separate")
class SeparateHead(Head):
    """An average head for each copy of the trainable stages, so that the subspaces share no trained weights."""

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
        return torch.cat([project(chunk) for project, chunk in pairs], dim=-1)
