"""A whole network: its frozen stages, its trainable stages, its appearance subspace and any added learners."""

import copy
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from lookalike.data.views import Views
from lookalike.errors import LookalikeError
from lookalike.inference.description import AddedLearner, AppearanceSettings, Description, Subspaces
from lookalike.inference.whitening import whitening_against
from lookalike.networks.backbones.family import ChannelsFirst, Stages, unusable
from lookalike.networks.heads import HEADS, FeatureMap, Head, Pooled
from lookalike.networks.pixels import ExactResizing, average_pooled
from lookalike.networks.stages import Branch, Emphasis, FrozenStages, ImageGate, Output, TrainableStages
from lookalike.settings import updated


class Appearance(nn.Module):
    """The subspace for what a finding looks like: middle features, pooled under the head's attention and whitened."""

    def __init__(self, settings: AppearanceSettings) -> None:
        super().__init__()
        self.settings = settings
        self.mean: Tensor
        self.whitening: Tensor
        self.register_buffer("mean", torch.zeros(settings.channels))
        self.register_buffer("whitening", torch.zeros(settings.channels, settings.dim))

    def forward(self, positions: Tensor, weights: Tensor | None) -> Tensor:
        """Return the unnormalised subspace (B, dim), from features (B, N, C) and `Output.position_weights`."""
        with torch.autocast(positions.device.type, enabled=False):
            return (pooled(positions, weights) - self.mean) @ self.whitening

    def spread(self, positions: Tensor, weights: Tensor | None) -> Tensor:
        """Return what each position adds to the appearance subspace, as (B, N, dim)."""
        with torch.autocast(positions.device.type, enabled=False):
            return _normalised(positions, weights) * (positions.float() - self.mean) @ self.whitening

    def fit(self, features: np.ndarray, noise: np.ndarray | None = None) -> None:
        """Fit the mean and the whitening to the training images' pooled features (N, C).

        `noise` holds differences between two views of the same image. Dimensions beyond the features' rank stay zero.
        """
        count = min(self.settings.dim, features.shape[1], max(1, len(features) - 1))
        self.mean[:] = torch.from_numpy(features.mean(axis=0))
        self.whitening[:, :count] = torch.from_numpy(whitening_against(features, noise)[:, :count])


class Network(nn.Module):
    """A backbone that is divided into frozen and trainable stages, with a head and an optional appearance subspace.

    A finished network may hold further networks as added learners. Those need an image's pixels, so the methods that
    start from frozen features leave them out.
    """

    def __init__(self, description: Description, stages: Stages) -> None:
        super().__init__()
        self.description, self.views = description, Views(description.views)
        settings = description.backbone
        assert settings.stage and settings.frozen is not None and settings.copies
        layers = [stages.stem, *stages.stages[: settings.stage], stages.finish]
        cut = settings.frozen + 1 if settings.frozen else 0
        if cut and not stages.divisible:
            cut = len(layers)
        self.frozen = FrozenStages(description.architecture, layers[:cut])
        self.is_divisible, self.has_channels_last = stages.divisible, isinstance(stages.finish, ChannelsFirst)

        self.can_drop_patches = bool(stages.tokens and stages.tokens.can_drop)

        channels = stages.channels[settings.stage - 1]
        branches = [
            Branch(copy.deepcopy(layers[cut:]) if index else layers[cut:], channels, stages.tokens, settings)
            for index in range(settings.copies)
        ]
        head = _build_head(description, (settings.neck or channels) * settings.copies)
        if stages.tokens and cut:
            head._offer_frozen(channels)
        emphasis = Emphasis(len(description.classes), sum(head.sizes)) if description.emphasises else None
        self.trainable = TrainableStages(branches, head, channels if settings.class_token else 0, emphasis)
        if description.cases.whole and description.method != "untrained":
            self.trainable.image_gate = ImageGate(head.channels)
        self.appearance = Appearance(description.appearance) if description.appearance else None
        self.learners: Sequence[ResizedNetwork] = nn.ModuleList()  # type: ignore[assignment]
        """The added learners whose weight is not 0."""
        self.to(memory_format=torch.channels_last).eval()

    @property
    def device(self) -> torch.device:
        return self.frozen.mean.device

    @property
    def subspaces(self) -> Subspaces:
        return Subspaces.of(self.description, self.trainable.sizes, self.trainable.weights)

    @property
    def own_sizes(self) -> list[int]:
        """The sizes of the subspaces without the dimensions of any added learners."""
        return [*self.trainable.sizes, *([self.appearance.settings.dim] if self.appearance else [])]

    def forward(self, pixels: Tensor) -> Output:
        """Run the whole network on uint8 pixels (B, H, W, 3)."""
        pixels = pixels.to(self.device)
        return self.with_learners(self.output(self.frozen(pixels)), pixels)

    def with_learners(self, own: Output, pixels: Tensor) -> Output:
        """Run any added learners on the pixels, and return the network's `own` output with their dimensions added."""
        if not self.description.learners:
            return own
        raws = [own.raw, *(learner.network(learner.resized(pixels)).raw for learner in self.learners)]
        joined = Output.of(self.join(raws, raws), self.subspaces.sizes, own.feature, own.attention)
        return replace(joined, middle_mean=own.middle_mean)

    def join(self, summands: Sequence[Tensor], raws: Sequence[Tensor]) -> Tensor:
        """Put the learners' vectors side by side, so that the similarity is the weighted mean of their similarities.

        Both lists begin with this network, and go on with `learners`. `raws` holds the raw embeddings (B, D), which set
        each learner's scale. `summands` holds the same tensors, or any parts of them as (B, ..., D).
        """
        size, own, pieces = self.trainable.sizes[0], summands[0], []
        pairs = zip([own[..., :size], *summands[1:]], [raws[0][:, :size], *raws[1:]], strict=True)
        dims = [size, *(learner.dim for learner in self.description.learners)]
        for number, (weight, dim) in enumerate(zip(self.description.learner_weights, dims, strict=True)):
            if weight or not number:
                summand, raw = next(pairs)
                scale = math.sqrt(weight) / raw.float().square().sum(dim=1).sqrt().clamp(min=1e-12)
                pieces.append(summand.float() * scale.reshape(-1, *[1] * (own.ndim - 1)))
            else:
                pieces.append(own.new_zeros(*own.shape[:-1], dim, dtype=torch.float32))
        return torch.cat([*pieces, *([own[..., size:].float()] if self.appearance else [])], dim=-1)

    def output(self, frozen_features: Tensor) -> Output:
        """Run everything after the frozen stages on their output."""
        if self.appearance is None:
            return self.trainable(frozen_features)
        return self.pool(*self.features(frozen_features))

    def features(self, frozen_features: Tensor, tuned_layers: int | None = None) -> tuple[FeatureMap, Tensor]:
        """Return the last feature map, which the head pools, and the middle features (B, N, C) on the same grid.

        The middle features keep details that training discards. They are the frozen features after `tuned_layers`
        trainable layers, by default as many as the appearance subspace was fitted with. If there are no frozen stages
        and `tuned_layers` is 0, they are the last feature map itself.
        """
        if tuned_layers is None:
            tuned_layers = self.appearance.settings.tuned_layers if self.appearance else 0
        last, middle = self.trainable.features_with_middle(frozen_features, tuned_layers)
        if self.frozen.is_empty and not tuned_layers:
            return last, last.positions
        if middle.ndim == 3:
            return last, middle[:, -last.positions.shape[1] :]
        if self.has_channels_last:
            middle = middle.permute(0, 3, 1, 2)
        return last, average_pooled(middle.float(), last.shape).flatten(2).transpose(1, 2)

    def pool(self, last: FeatureMap, middle: Tensor) -> Output:
        """Pool the two results of `features` into the embedding, including any appearance subspace."""
        trained = self.trainable.pool(last)
        if self.appearance is None:
            return trained
        weights = trained.position_weights
        raw = torch.cat([trained.raw, self.appearance(middle, weights)], dim=1)
        output = Output.of(raw, self.own_sizes, trained.feature, trained.attention)
        return replace(output, middle_mean=middle.float().mean(dim=1), position_weights=weights)

    def add_appearance(self, appearance: Appearance) -> None:
        self.appearance = appearance.to(self.device)
        self.description = updated(self.description, appearance=appearance.settings)

    def add_learners(self, learners: Sequence[AddedLearner], networks: Sequence["Network"]) -> None:
        """Add learners to a finished network. `networks` holds a network for each learner whose weight is not 0."""
        modules = nn.ModuleList(ResizedNetwork(network, self.views) for network in networks)
        self.learners = modules.to(self.device).eval()  # type: ignore[assignment]
        self.description = updated(self.description, learners=learners)

    @torch.no_grad()
    def check_runs(self) -> None:
        """Run the backbone on a blank image, and raise a clear error if it does not work at this image size."""
        size = self.views.height, self.views.width
        try:
            inputs = self.frozen(torch.zeros(1, *size, 3, dtype=torch.uint8, device=self.device))
            self.trainable.features(inputs)
        except (AssertionError, RuntimeError, ValueError) as error:
            raise unusable(self.description.architecture, size, error) from error


class ResizedNetwork(nn.Module):
    """An added learner's network, with the means to resize the model's input to the size that this network takes."""

    def __init__(self, network: Network, model_views: Views) -> None:
        super().__init__()
        self.network = network
        views = network.views
        self.resized = ExactResizing((model_views.height, model_views.width), (views.height, views.width))


def pooled(positions: Tensor, weights: Tensor | None) -> Tensor:
    """Return the mean of the features (B, N, C) under any `Output.position_weights`, as float32 (B, C)."""
    return (_normalised(positions, weights) * positions.float()).sum(dim=1)


def _normalised(positions: Tensor, weights: Tensor | None) -> Tensor:
    """Return one weight for each position (B, N, 1). An image's weights sum to 1, and are equal if none are given."""
    if weights is None:
        return torch.ones_like(positions[:, :, :1]).float() / positions.shape[1]
    weights = weights.float().mean(dim=1).flatten(1)[:, :, None] + 1e-6
    return weights / weights.sum(dim=1, keepdim=True)


def _build_head(description: Description, channels: int) -> Head:
    if description.head is None:
        return _BackbonePooling(channels, [channels], None)
    kind, sizes = HEADS[description.head["name"]], list(description.first_sizes)
    copies = len(sizes) if kind.owns_branches else 1
    if description.backbone.copies != copies:
        raise LookalikeError(
            f"The head {description.head['name']!r} does not work with this value of the setting backbone.copies. "
            f"Set it to {copies}, or leave it out."
        )
    head = kind(channels, sizes, HEADS.options(description.head))
    if description.grows:
        head.prepare_to_grow()
    return head


class _BackbonePooling(Head):
    """The head of a backbone that pools by itself. It passes on the single position of the feature map."""

    def forward(self, features: FeatureMap) -> Pooled:
        return Pooled(features.positions[:, 0], features.positions[:, 0])
