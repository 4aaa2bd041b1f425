"""Attention marks an object's most telling parts, on a coarse grid. Spreading it fills the object, up to its edge."""

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from lookalike.models.resampling import average_pooled
from lookalike.segment.frames import resized, stretched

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
