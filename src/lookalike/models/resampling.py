"""Cutting, pooling and warping images and feature maps, with operations that every kind of GPU has."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, grid_sample


def cut_views(images: Tensor, sizes: Tensor, boxes: Tensor, height: int, width: int) -> Tensor:
    """uint8 (B, H, W, 3) to (B, height, width, 3).

    Each image fills the top left of its canvas, to its `sizes` (B, 2: width, height). `boxes` (B, 4) are left, top,
    right and bottom, with two sides swapped for a flip. The filter is Pillow's, so that a GPU sees the views that a CPU
    would. PyTorch's own resizing takes neither a box between pixels nor another box for each image of a batch.
    """
    across = _weights(boxes[:, 0], boxes[:, 2], sizes[:, 0], images.shape[2], width)
    down = _weights(boxes[:, 1], boxes[:, 3], sizes[:, 1], images.shape[1], height)
    with torch.autocast(images.device.type, enabled=False):
        narrowed = torch.einsum("bxw,bhwc->bhxc", across, images.float()).clamp(0, 255)
        return torch.einsum("byh,bhxc->byxc", down, narrowed).round().clamp(0, 255).to(torch.uint8).contiguous()


def _weights(start: Tensor, end: Tensor, size: Tensor, canvas: int, count: int) -> Tensor:
    """(B, count, canvas): a bicubic kernel for each new pixel, widened when shrinking."""
    step = ((end - start) / count)[:, None, None]
    old, new = (torch.arange(length, device=start.device) + 0.5 for length in (canvas, count))
    gap = ((old - (start[:, None, None] + step * new[:, None])) / step.abs().clamp(min=1)).abs()
    kernel = torch.where(gap < 1, (1.5 * gap - 2.5) * gap**2 + 1, ((2.5 - 0.5 * gap) * gap - 4) * gap + 2)
    kernel = kernel * ((gap < 2) & (old < size[:, None, None]))
    return kernel / kernel.sum(dim=2, keepdim=True)


def average_pooled(maps: Tensor, size: Sequence[int]) -> Tensor:
    """Adaptive average pooling of float32 maps (B, C, H, W) to this height and width."""
    if maps.device.type == "cpu":
        return adaptive_avg_pool2d(maps, (size[0], size[1]))
    return pooled_by_products(maps, size)


def pooled_by_products(maps: Tensor, size: Sequence[int]) -> Tensor:
    """The same as two matrix products, since Apple's GPU refuses adaptive pooling between sizes that do not divide."""

    def averages(old: int, new: int) -> Tensor:
        pixels, bins = torch.arange(old, device=maps.device), torch.arange(new, device=maps.device)[:, None]
        overlaps = ((pixels + 1) * new > bins * old) & (pixels * new < (bins + 1) * old)
        return overlaps / overlaps.sum(dim=1, keepdim=True)

    with torch.autocast(maps.device.type, enabled=False):
        return averages(maps.shape[2], size[0]) @ maps @ averages(maps.shape[3], size[1]).T


def warped(images: Tensor, grid: Tensor) -> Tensor:
    """Bicubic samples of images (B, C, H, W) at the points of an `affine_grid`, with reflection at the edges."""
    if images.device.type == "cpu":
        return grid_sample(images, grid, "bicubic", "reflection", align_corners=False)
    return warped_by_bilinear_samples(images, grid)


def warped_by_bilinear_samples(images: Tensor, grid: Tensor) -> Tensor:
    """The same as a weighted sum of nine bilinear samples, since Apple's GPU lacks bicubic ones in older PyTorch."""
    across, down = _bicubic_taps(grid[..., 0], images.shape[3]), _bicubic_taps(grid[..., 1], images.shape[2])
    total = images.new_zeros(*images.shape[:2], *grid.shape[1:3])
    for x, x_weight in across:
        for y, y_weight in down:
            samples = grid_sample(images, torch.stack([x, y], dim=3), "bilinear", "reflection", align_corners=False)
            total.addcmul_(samples, (x_weight * y_weight)[:, None])
    return total


def _bicubic_taps(points: Tensor, length: int) -> list[tuple[Tensor, Tensor]]:
    """Three positions and weights along one axis. One bilinear sample stands for the two inner pixels of the four."""
    pixel = ((points + 1) * length - 1) / 2
    left = pixel.floor()
    fraction = pixel - left
    # PyTorch's cubic kernel, whose parameter is -0.75.
    before, after = -0.75 * fraction * (1 - fraction) ** 2, -0.75 * fraction**2 * (1 - fraction)
    inner, right = 1 - before - after, (1.25 * (1 - fraction) - 2.25) * (1 - fraction) ** 2 + 1
    taps = (left - 1, before), (left + right / inner, inner), (left + 2, after)
    return [((2 * position + 1) / length - 1, weight) for position, weight in taps]
