"""Maps of where the object lies, made from a model's attention."""

from collections.abc import Sequence

import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import layer_norm, normalize, pad, softplus

from lookalike.config.segmenter import SegmentSettings
from lookalike.networks.devices import Runtime
from lookalike.networks.network import Network
from lookalike.networks.pixels import average_pooled
from lookalike.networks.positions import own_shares
from lookalike.segment.unet import flips_of, frames_of, resized, stretched

# --- Attention marks an object's most telling parts, on a coarse grid. Spreading it fills the object, up to its edge.

_FEATURE_TEMPERATURE, _FEATURE_ROUNDS = 0.2, 3
_COLOUR_TEMPERATURE, _COLOUR_ROUNDS = 0.1, 10
# The reach of the neighbours is in pixels, so colours are always compared at one scale.
_COLOUR_PIXELS, _REACHES = 48 * 64, (1, 2, 4, 8)
_OFFSETS = [(y * reach, x * reach) for reach in _REACHES for y in (-1, 0, 1) for x in (-1, 0, 1) if y or x]


def along_features(maps: Tensor, features: Tensor) -> Tensor:
    """A few steps of a random walk between an image's similar positions. Maps (B, h, w), features (B, h·w, C)."""
    unit = normalize(features - features.mean(dim=1, keepdim=True), dim=2)
    walk, values = (unit @ unit.transpose(1, 2) / _FEATURE_TEMPERATURE).softmax(dim=2), maps.flatten(1)[:, :, None]
    for _ in range(_FEATURE_ROUNDS):
        values = walk @ values
    return stretched(values.reshape(maps.shape))


def along_colours(maps: Tensor, pixels: Tensor) -> Tensor:
    """Average each pixel with its neighbours of like colour, as in pixel-adaptive mask refinement (PAMR)."""
    scale = (_COLOUR_PIXELS / (pixels.shape[1] * pixels.shape[2])) ** 0.5
    size = [max(max(_REACHES) + 1, round(scale * side)) for side in pixels.shape[1:3]]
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
    (height, width), margin = values.shape[2:], max(_REACHES)
    padded = pad(values, (margin,) * 4, mode="reflect")
    return [padded.narrow(2, margin + y, height).narrow(3, margin + x, width) for y, x in _OFFSETS]


# --- A run's own maps of where the object lies.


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


# --- What sets images with an object apart from those of the background class, position by position.

_TOP_SHARE, _DECAY = 0.05, 0.2
_STEPS, _FIRST_STEPS = 150, 30


def fit_evidence(features: Tensor, attention: Tensor, has_object: Tensor) -> Tensor:
    """From features (B, N, C) to the C weights and the bias of a score that is 0 for an average position.

    This is multiple-instance learning: an image is judged by its highest few positions. The decay keeps the score on
    what most objects share. The features are standardised in place.
    """
    mean, deviation = features.mean(dim=(0, 1)), features.std(dim=(0, 1)) + 1e-6
    features, top = features.sub_(mean).div_(deviation), max(1, round(features.shape[1] * _TOP_SHARE))
    weights, offset = (features.new_zeros(size, requires_grad=True) for size in (features.shape[2], 1))
    optimiser = torch.optim.Adam([{"params": [weights], "lr": 3e-3}, {"params": [offset], "lr": 0.05}])
    for step in range(_STEPS):
        # At first the attention (B, N) picks them. Left to itself, the score may settle on the object's surroundings.
        scores = features @ weights
        logits = scores.gather(1, (attention if step < _FIRST_STEPS else scores).topk(top).indices).mean(dim=1) + offset
        loss = softplus(-logits[has_object]).mean() + softplus(logits[~has_object]).mean()
        optimiser.zero_grad()
        (loss + _DECAY * weights.square().sum()).backward()
        optimiser.step()
    plain = weights.detach() / deviation
    return torch.cat([plain, -(plain @ mean)[None]])
