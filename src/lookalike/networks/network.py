"""A whole network: its frozen stages, its trainable stages and its appearance subspace."""

import copy
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from lookalike.data.views import Views
from lookalike.errors import LookalikeError
from lookalike.inference.description import AppearanceSettings, Description, Subspaces
from lookalike.inference.whitening import whitening_against
from lookalike.networks.backbones.family import ChannelsFirst, Stages, unusable
from lookalike.networks.heads import HEADS, FeatureMap, Head, Pooled
from lookalike.networks.pixels import average_pooled
from lookalike.networks.stages import Branch, Emphasis, FrozenStages, ImageGate, Output, TrainableStages
from lookalike.settings import updated

# --- The subspace of what a finding looks like: middle features, pooled under the head's attention and whitened.


class Appearance(nn.Module):
    def __init__(self, settings: AppearanceSettings) -> None:
        super().__init__()
        self.settings = settings
        self.mean: Tensor
        self.whitening: Tensor
        self.register_buffer("mean", torch.zeros(settings.channels))
        self.register_buffer("whitening", torch.zeros(settings.channels, settings.dim))

    def forward(self, positions: Tensor, attention: Tensor | None) -> Tensor:
        """From (B, N, C) and the head's (B, 1 or K, h, w) to (B, dim), not yet of unit length."""
        with torch.autocast(positions.device.type, enabled=False):
            return (pooled(positions, attention) - self.mean) @ self.whitening

    def spread(self, positions: Tensor, attention: Tensor | None) -> Tensor:
        """(B, N, dim): what each position adds."""
        with torch.autocast(positions.device.type, enabled=False):
            return _weights(positions, attention) * (positions.float() - self.mean) @ self.whitening

    def fit(self, features: np.ndarray, noise: np.ndarray | None = None) -> None:
        """To the training images' `pooled` features (N, C). Dimensions beyond their rank stay zero."""
        count = min(self.settings.dim, features.shape[1], max(1, len(features) - 1))
        self.mean[:] = torch.from_numpy(features.mean(axis=0))
        self.whitening[:, :count] = torch.from_numpy(whitening_against(features, noise)[:, :count])


def pooled(positions: Tensor, attention: Tensor | None) -> Tensor:
    """(B, C), in float32."""
    return (_weights(positions, attention) * positions.float()).sum(dim=1)


def _weights(positions: Tensor, attention: Tensor | None) -> Tensor:
    """(B, N, 1), which sum to 1 over the positions."""
    if attention is None:
        return torch.ones_like(positions[:, :, :1]).float() / positions.shape[1]
    weights = attention.float().mean(dim=1).flatten(1)[:, :, None] + 1e-6
    return weights / weights.sum(dim=1, keepdim=True)


# --- A whole network, and the description from which it is built.


class Network(nn.Module):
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
        self.to(memory_format=torch.channels_last).eval()

    @property
    def device(self) -> torch.device:
        return self.frozen.mean.device

    @property
    def subspaces(self) -> Subspaces:
        sizes, weights = self.trainable.sizes, self.trainable.weights
        knows_classes = self.description.method != "untrained"
        if (appearance := self.description.appearance) is None:
            return Subspaces(list(sizes), list(weights), False, knows_classes)
        rest = [(1 - appearance.share) * weight for weight in weights]
        return Subspaces([*sizes, appearance.dim], [*rest, appearance.share], True, knows_classes)

    def forward(self, pixels: Tensor) -> Output:
        """From uint8 (B, H, W, 3)."""
        return self.output(self.frozen(pixels.to(self.device)))

    def output(self, frozen_features: Tensor) -> Output:
        if self.appearance is None:
            return self.trainable(frozen_features)
        return self.pool(*self.features(frozen_features))

    def features(self, frozen_features: Tensor, tuned_layers: int | None = None) -> tuple[FeatureMap, Tensor]:
        """The map that the head pools, and middle features (B, N, C) on its grid, which keep what training discards.

        Those are the frozen features after `tuned_layers` more, by default the appearance's. With neither, the map.
        """
        if tuned_layers is None:
            tuned_layers = self.appearance.settings.tuned_layers if self.appearance else 0
        last, middle = self.trainable.tapped_features(frozen_features, tuned_layers)
        if self.frozen.is_empty and not tuned_layers:
            return last, last.positions
        if middle.ndim == 3:
            return last, middle[:, -last.positions.shape[1] :]
        if self.has_channels_last:
            middle = middle.permute(0, 3, 1, 2)
        return last, average_pooled(middle.float(), last.shape).flatten(2).transpose(1, 2)

    def pool(self, last: FeatureMap, middle: Tensor) -> Output:
        trained = self.trainable.pool(last)
        if self.appearance is None:
            return trained
        raw = torch.cat([trained.raw, self.appearance(middle, trained.attention)], dim=1)
        output = Output.of(raw, self.subspaces.sizes, trained.feature, trained.attention)
        return replace(output, middle_mean=middle.float().mean(dim=1))

    def add_appearance(self, appearance: Appearance) -> None:
        self.appearance = appearance.to(self.device)
        self.description = updated(self.description, appearance=appearance.settings)

    @torch.no_grad()
    def check_runs(self) -> None:
        size = self.views.height, self.views.width
        try:
            inputs = self.frozen(torch.zeros(1, *size, 3, dtype=torch.uint8, device=self.device))
            self.trainable.features(inputs)
        except (AssertionError, RuntimeError, ValueError) as error:
            raise unusable(self.description.architecture, size, error) from error


def _build_head(description: Description, channels: int) -> Head:
    if description.head is None:
        return _AsPooled(channels, [channels], None)
    kind, sizes = HEADS[description.head["name"]], list(description.first_sizes)
    copies = len(sizes) if kind.owns_branches else 1
    if description.backbone.copies != copies:
        raise LookalikeError(f"The {description.head['name']} head needs backbone.copies = {copies}.")
    head = kind(channels, sizes, HEADS.options(description.head))
    if description.grows:
        head.prepare_to_grow()
    return head


class _AsPooled(Head):
    def forward(self, features: FeatureMap) -> Pooled:
        return Pooled(features.positions[:, 0], features.positions[:, 0])
