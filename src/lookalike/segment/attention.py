"""A run's own maps of where the object lies."""

from collections.abc import Sequence

import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import layer_norm

from lookalike.models.devices import Runtime
from lookalike.models.network import Network
from lookalike.models.positions import own_shares
from lookalike.planning.segmenter import SegmentSettings
from lookalike.segment.frames import flips_of, frames_of, stretched
from lookalike.segment.spreading import along_colours, along_features


class AttentionMaps:
    """A source of maps: called with images and their class names, it returns (B, h, w) from 0 to 1."""

    def __init__(
        self, network: Network, settings: SegmentSettings, runtime: Runtime, evidence: Tensor | None = None
    ) -> None:
        self._network, self._settings, self._runtime = network.to(runtime.device), settings, runtime
        self.evidence = None if evidence is None else evidence.to(runtime.device)

    def __call__(self, images: Sequence[Image.Image], labels: Sequence[str]) -> Tensor:
        pixels, flips = self._pixels(images), flips_of(self._network.description.views, self._settings.flips)
        looks = [[part.flip(axes) for part in self._look(pixels.flip(axes))] for axes in flips]
        maps = torch.stack([attention for attention, _ in looks]).mean(dim=0)
        if not self._settings.spread:
            return (stretched(maps) if self._settings.scale_maps else maps).cpu()
        features = looks[0][1].flatten(1, 2)
        maps = along_features(maps, features)
        # 0.1.0 took the rows of a Swin's map for channels, and such evidence cannot be used.
        if self.evidence is not None and len(self.evidence) == features.shape[2] + 1:
            scores = torch.stack([own @ self.evidence[:-1] for _, own in looks]).mean(dim=0) + self.evidence[-1]
            # Spreading leaks from a small object into the whole organ, which the second product takes back.
            maps = stretched(along_features(maps * scores.clamp(min=0), features) * scores.clamp(min=0))
        return along_colours(maps, pixels).cpu()

    def positions(self, images: Sequence[Image.Image]) -> tuple[Tensor, Tensor]:
        """Their attention (B, h·w), and their features (B, h·w, C)."""
        attention, features = self._look(self._pixels(images))
        return attention.flatten(1), features.flatten(1, 2)

    def _pixels(self, images: Sequence[Image.Image]) -> Tensor:
        return frames_of(images, (self._network.views.height, self._network.views.width)).to(self._runtime.device)

    @torch.no_grad()
    def _look(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """The attention (B, h, w), and features (B, h, w, C) on the same grid."""
        frozen, trainable = self._network.frozen, self._network.trainable
        with self._runtime.autocast():
            inputs = frozen(pixels)
            tuned, middle = self._network.features(inputs)
            attention = trainable.pool(tuned).attention
            if attention is None:
                shares = own_shares(self._network, inputs)[:, : len(trainable.sizes)]
                attention = stretched(shares.float().mean(dim=1, keepdim=True).clamp(min=0).sqrt())
        features = middle.unflatten(1, tuned.shape)
        attention = stretched(attention) if self._settings.scale_maps else attention
        return attention.mean(dim=1), layer_norm(features.float(), features.shape[3:])
