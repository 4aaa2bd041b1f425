"""Turning a batch of views and changing their colours, alike on every device."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import affine_grid, interpolate

from lookalike.data.views import ViewSettings
from lookalike.models.resampling import warped

DRAWS = 7


def jittered(pixels: Tensor, draws: Tensor, settings: ViewSettings) -> Tensor:
    """uint8 (B, H, W, 3) to the same. `draws` (B, DRAWS) lie between -1 and 1."""
    images = pixels.permute(0, 3, 1, 2).float()
    with torch.autocast(pixels.device.type, enabled=False):
        if settings.max_turn:
            images = _turned(images, torch.deg2rad(settings.max_turn * draws[:, 0]))
        if settings.colour_jitter:
            images = _tinted(images, settings.colour_jitter * draws[:, 1:, None, None])
    return images.permute(0, 2, 3, 1).round().clamp(0, 255).to(torch.uint8).contiguous()


def turned_by_quarters(pixels: Tensor, quarters: np.ndarray) -> Tensor:
    """uint8 (B, H, W, 3) to the same. Only the middle square is turned, so that no stretch gives the turn away."""
    (height, width), side = pixels.shape[1:3], min(pixels.shape[1:3])
    squares = pixels.narrow(1, (height - side) // 2, side).narrow(2, (width - side) // 2, side)
    turned = torch.stack([square.rot90(count) for square, count in zip(squares, quarters.tolist(), strict=True)])
    stretched = interpolate(turned.permute(0, 3, 1, 2).float(), (height, width), mode="bilinear")
    return stretched.permute(0, 2, 3, 1).round().to(torch.uint8).contiguous()


def _turned(images: Tensor, angles: Tensor) -> Tensor:
    """The corners are filled by reflection, since black ones would be a sign that no query has."""
    cos, sin, zero, aspect = angles.cos(), angles.sin(), torch.zeros_like(angles), images.shape[3] / images.shape[2]
    theta = torch.stack([cos, -sin / aspect, zero, sin * aspect, cos, zero], dim=1).unflatten(1, (2, 3))
    grid = affine_grid(theta, list(images.shape), align_corners=False)
    return warped(images, grid)


def _tinted(images: Tensor, changes: Tensor) -> Tensor:
    """A grey image stays grey."""
    saturation, contrast, brightness, balance = changes.split([1, 1, 1, 3], dim=1)
    grey, level = images.mean(dim=1, keepdim=True), images.mean(dim=(1, 2, 3), keepdim=True)
    has_colour = (images - grey).abs().amax(dim=(1, 2, 3), keepdim=True) > 1
    images = grey + (1 + saturation) * (images - grey)
    return (level + (1 + contrast) * (images - level)) * (1 + brightness) * (1 + has_colour * balance / 4)
