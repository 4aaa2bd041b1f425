"""Make maps of where the object lies in an image from a model's attention.

Attention marks only the most distinctive parts of an object, on a coarse grid. Spreading the attention to similar
positions fills the object up to its edge.
"""

from collections.abc import Sequence

import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import layer_norm, normalize, pad

from lookalike.config.segmenter import SegmentSettings
from lookalike.networks.detectors import top_count
from lookalike.networks.devices import Runtime
from lookalike.networks.network import Network
from lookalike.networks.pixels import average_pooled
from lookalike.networks.positions import position_shares
from lookalike.segment.truths import BATCH
from lookalike.segment.unet import flips_of, frames_of, resized, stretched

_FEATURE_TEMPERATURE, _FEATURE_ROUNDS = 0.2, 3
_COLOUR_TEMPERATURE, _COLOUR_ROUNDS = 0.1, 10
# The distances to the neighbours are in pixels, so images are resized to a fixed area before their colours are
# compared.
_COLOUR_PIXELS, _NEIGHBOUR_DISTANCES = 48 * 64, (1, 2, 4, 8)
_OFFSETS = [(y * reach, x * reach) for reach in _NEIGHBOUR_DISTANCES for y in (-1, 0, 1) for x in (-1, 0, 1) if y or x]

# A grid with fewer positions than this is too coarse to learn outlines on, so its image is also seen in four tiles.
_ENOUGH_POSITIONS, _WEIGHT_OF_COLOURS = 400, 3


def along_features(maps: Tensor, features: Tensor) -> Tensor:
    """Spread maps (B, h, w) by a few steps of a random walk between positions with similar features (B, h·w, C)."""
    unit = normalize(features - features.mean(dim=1, keepdim=True), dim=2)
    walk, values = (unit @ unit.transpose(1, 2) / _FEATURE_TEMPERATURE).softmax(dim=2), maps.flatten(1)[:, :, None]
    for _ in range(_FEATURE_ROUNDS):
        values = walk @ values
    return stretched(values.reshape(maps.shape))


def along_colours(maps: Tensor, pixels: Tensor) -> Tensor:
    """Average each map pixel with its neighbours of similar colour, as in pixel-adaptive mask refinement (PAMR)."""
    scale = (_COLOUR_PIXELS / (pixels.shape[1] * pixels.shape[2])) ** 0.5
    size = [max(max(_NEIGHBOUR_DISTANCES) + 1, round(scale * side)) for side in pixels.shape[1:3]]
    colours = average_pooled(pixels.permute(0, 3, 1, 2) / 255, size).contiguous()
    gaps = torch.stack([(neighbour - colours).abs().mean(dim=1) for neighbour in _neighbours(colours)])
    weights = (-gaps / (_COLOUR_TEMPERATURE * gaps.mean(dim=0) + 1e-4)).softmax(dim=0)
    maps = resized(maps, size)
    for _ in range(_COLOUR_ROUNDS):
        neighbours, maps = _neighbours(maps[:, None]), torch.zeros_like(maps)
        for weight, neighbour in zip(weights, neighbours, strict=True):
            maps.addcmul_(weight, neighbour[:, 0])
    return stretched(maps)


def _neighbours(values: Tensor) -> list[Tensor]:
    """Return one shifted copy of the values (B, C, H, W) for each offset to a neighbouring pixel."""
    (height, width), margin = values.shape[2:], max(_NEIGHBOUR_DISTANCES)
    padded = pad(values, (margin,) * 4, mode="reflect")
    return [padded.narrow(2, margin + y, height).narrow(3, margin + x, width) for y, x in _OFFSETS]


class AttentionMaps:
    """Makes maps of where the object lies from the attention of a run's model.

    Called with images and their class names, it returns maps (B, h, w) with values from 0 to 1. For a model of cases of
    many images, the images must be those of one case. Then only the images that matter most get full maps.
    """

    def __init__(
        self, network: Network, settings: SegmentSettings, runtime: Runtime, evidence: Tensor | None = None
    ) -> None:
        self._network, self._settings, self._runtime = network.to(runtime.device), settings, runtime
        self.evidence = None if evidence is None else evidence.to(runtime.device)

    def __call__(self, images: Sequence[Image.Image], labels: Sequence[str]) -> Tensor:
        batches = (images[start : start + BATCH] for start in range(0, len(images), BATCH))
        maps, relevance = map(torch.cat, zip(*map(self._maps_and_relevance, batches), strict=True))
        return maps * _stretched_over_images(relevance) if self._network.description.cases.whole else maps

    def _maps_and_relevance(self, images: Sequence[Image.Image]) -> tuple[Tensor, Tensor]:
        """Return the maps (B, h, w), and a score (B,) of how much each image matters within its case."""
        pixels, flips = self._pixels(images), flips_of(self._network.description.views, self._settings.flips)
        outputs = [self._attention_and_features(pixels.flip(axes)) for axes in flips]
        per_flip = [[part.flip(axes) for part in output[:2]] for output, axes in zip(outputs, flips, strict=True)]
        maps, relevance = torch.stack([attention for attention, _ in per_flip]).mean(dim=0), outputs[0][2]
        if not self._settings.spread:
            return (stretched(maps) if self._settings.scale_maps else maps).cpu(), relevance.cpu()
        features = per_flip[0][1].flatten(1, 2)
        maps = along_features(maps, features)
        # Release 0.1.0 mistook the rows of a Swin feature map for channels. Evidence weights stored by it have the
        # wrong length, and are ignored.
        if self.evidence is not None and len(self.evidence) == features.shape[2] + 1:
            scores = (
                torch.stack([flip_features @ self.evidence[:-1] for _, flip_features in per_flip]).mean(dim=0)
                + self.evidence[-1]
            )
            # Spreading leaks from a small object into the whole organ. Multiplying by the scores again removes that
            # leak.
            maps = stretched(along_features(maps * scores.clamp(min=0), features) * scores.clamp(min=0))
            relevance = scores.flatten(1).topk(top_count(features.shape[1])).values.mean(dim=1)
        return along_colours(maps, pixels).cpu(), relevance.cpu()

    def positions(self, images: Sequence[Image.Image]) -> tuple[Tensor, Tensor]:
        """Return the attention (B, h·w) and the features (B, h·w, C) at every position of the images.

        The images of a case count as one image with all their positions.
        """
        attention, features, relevance = self._attention_and_features(self._pixels(images))
        if self._network.description.cases.whole:
            return (attention * _stretched_over_images(relevance)).flatten()[None], features.flatten(0, 2)[None]
        return attention.flatten(1), features.flatten(1, 2)

    def fine_features(self, images: Sequence[Image.Image]) -> Tensor:
        """Return features (B, h, w, C) on a grid that is fine enough to learn outlines on.

        They join the middle and last features of the whole image and of its enlarged quarters, and the colours.
        """
        pixels, (height, width) = self._pixels(images), (self._network.views.height, self._network.views.width)
        features = self._all_features(pixels)
        if features.shape[2] * features.shape[3] < _ENOUGH_POSITIONS:
            enlarged = frames_of(images, (2 * height, 2 * width)).to(pixels.device)
            rows = [[self._all_features(tile) for tile in row.chunk(2, dim=2)] for row in enlarged.chunk(2, dim=1)]
            tiles = torch.cat([torch.cat(row, dim=3) for row in rows], dim=2)
            features = torch.cat([resized(features, tiles.shape[2:]), tiles], dim=1)
        colours = average_pooled(pixels.permute(0, 3, 1, 2) / 64, features.shape[2:])
        return torch.cat([features, _WEIGHT_OF_COLOURS * colours], dim=1).permute(0, 2, 3, 1).contiguous().cpu()

    @torch.no_grad()
    def _all_features(self, pixels: Tensor) -> Tensor:
        with self._runtime.autocast():
            last, middle = self._network.features(self._network.frozen(pixels))
        both = torch.cat([layer_norm(part.float(), part.shape[2:]) for part in (middle, last.positions)], dim=2)
        return both.transpose(1, 2).unflatten(2, last.shape)

    def _pixels(self, images: Sequence[Image.Image]) -> Tensor:
        return frames_of(images, (self._network.views.height, self._network.views.width)).to(self._runtime.device)

    @torch.no_grad()
    def _attention_and_features(self, pixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the attention (B, h, w), the features (B, h, w, C), and the score (B,) of the gate over images."""
        frozen, trainable = self._network.frozen, self._network.trainable
        with self._runtime.autocast():
            inputs = frozen(pixels)
            tuned, middle = self._network.features(inputs)
            attention = (output := trainable.pool(tuned)).attention
            relevance = trainable.image_scores(output.feature).float()
            if attention is None:
                shares = position_shares(self._network, inputs)[:, : len(trainable.sizes)]
                attention = stretched(shares.float().mean(dim=1, keepdim=True).clamp(min=0).sqrt())
        features = middle.unflatten(1, tuned.shape)
        attention = stretched(attention) if self._settings.scale_maps else attention
        return attention.mean(dim=1), layer_norm(features.float(), features.shape[3:]), relevance


def _stretched_over_images(relevance: Tensor) -> Tensor:
    """Rescale the scores (B,) of a case's images to factors (B, 1, 1) from 0 to 1. Equal scores all become 1."""
    return 1 - stretched(-relevance[None])[0, :, None, None]
