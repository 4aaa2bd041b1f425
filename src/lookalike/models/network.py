"""A whole network, and the description from which it is built."""

import copy
from dataclasses import replace

import torch
from torch import Tensor, nn

from lookalike.data.views import Views
from lookalike.errors import LookalikeError
from lookalike.inference.description import Description
from lookalike.inference.subspaces import Subspaces
from lookalike.models.appearance import Appearance
from lookalike.models.backbones.building import unusable
from lookalike.models.backbones.stages import ChannelsFirst, Stages
from lookalike.models.branch import Branch
from lookalike.models.emphasis import Emphasis
from lookalike.models.feature_map import FeatureMap
from lookalike.models.frozen_stages import FrozenStages
from lookalike.models.heads import HEADS, Head, Pooled
from lookalike.models.image_gate import ImageGate
from lookalike.models.resampling import average_pooled
from lookalike.models.trainable_stages import Output, TrainableStages
from lookalike.settings import updated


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
