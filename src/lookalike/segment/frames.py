"""Whole images and their maps as tensors: pixels are (B, H, W, 3) from 0 to 255, and maps (B, H, W)."""

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample, interpolate

from lookalike.data.views import ViewSettings

Shape = tuple[int, int]
"""Height and width, as in an array. A file's `Size` has them the other way round."""


def frames_of(images: Sequence[Image.Image], size: Shape) -> Tensor:
    """Never cropped, since a mask must cover its whole image."""
    return torch.from_numpy(np.array([image.resize(size[::-1], Image.Resampling.BICUBIC) for image in images]))


def resized(maps: Tensor, size: Sequence[int]) -> Tensor:
    return interpolate(maps[:, None].float(), tuple(size), mode="bilinear")[:, 0]


def at_size(values: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """One map or mask as float32 of another height and width."""
    picture = Image.fromarray(values.astype(np.float32))
    return np.asarray(picture.resize((size[1], size[0]), Image.Resampling.BILINEAR))


def stretched(maps: Tensor) -> Tensor:
    """Each from 0 to 1. A flat map, whose differences are only rounding, becomes 0."""
    low, high = maps.amin(dim=(-2, -1), keepdim=True), maps.amax(dim=(-2, -1), keepdim=True)
    return torch.where(high - low > 1e-5 * high.abs(), (maps - low) / (high - low), 0)


def flips_of(views: ViewSettings, wanted: bool = True) -> list[list[int]]:
    """The axes of each flip that the images allow, starting with none."""
    flips: list[list[int]] = [[]]
    for axis, allowed in zip((2, 1), views.flips, strict=True):
        if allowed and wanted:
            flips += [[*axes, axis] for axes in flips]
    return flips


def augmented(pixels: Tensor, maps: Tensor, zooms: Tensor, shift: float, views: ViewSettings) -> tuple[Tensor, Tensor]:
    """Move, flip and tint each image at random, and move its map with it. A zoom is the share of each side shown."""
    count = len(pixels)
    may_flip = torch.tensor(views.flips)
    scales = zooms[:, None] * torch.where(may_flip & (torch.rand(count, 2) < 0.5), -1, 1)
    theta = torch.cat([scales.diag_embed(), torch.empty(count, 2, 1).uniform_(-shift, shift)], dim=2)
    both = torch.cat([pixels.permute(0, 3, 1, 2).float(), maps[:, None].float()], dim=1)
    grid = affine_grid(theta.to(both.device), list(both.shape), align_corners=False)
    both = grid_sample(both, grid, padding_mode="reflection", align_corners=False)
    gains = torch.empty(count, 1, 1, 1).uniform_(0.8, 1.2) * torch.empty(count, 1, 1, 3).uniform_(0.95, 1.05)
    return (both[:, :3].permute(0, 2, 3, 1) * gains.to(both.device)).clamp(0, 255).contiguous(), both[:, 3]
