"""Batches of views on the device: cutting, turning and changing their colours."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, affine_grid, grid_sample, interpolate

from lookalike.cache.images import ImageCache
from lookalike.data.views import ViewSettings
from lookalike.networks.devices import Resident, Runtime

# --- Cutting, pooling and warping images and feature maps, with operations that every kind of GPU has.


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


# --- Turning a batch of views and changing their colours, alike on every device.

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


# --- Batches of views on the device. A CPU cuts them with Pillow; a GPU keeps the images and cuts them itself.


class Pixels:
    """Both methods take the numbers of images in an `ImageCache`, and return uint8 (B, H, W, 3)."""

    def __init__(self, images: ImageCache, runtime: Runtime) -> None:
        self._images, self._views, self._runtime = images, images.views, runtime
        self._resident = Resident(runtime)

    def plain(self, numbers: Sequence[int]) -> Tensor:
        """Always by Pillow, as a query's will be."""
        return self._runtime.send(np.stack(list(map(self._views.evaluation_view, self._images.read_several(numbers)))))

    def augmented(self, numbers: Sequence[int], rngs: Sequence[np.random.Generator]) -> Tensor:
        pixels, settings = self._cropped(numbers, rngs), self._views.settings
        if not (settings.max_turn or settings.colour_jitter):
            return pixels
        draws = np.array([rng.uniform(-1, 1, DRAWS) for rng in rngs], np.float32)
        return jittered(pixels, self._runtime.send(draws), settings)

    def _cropped(self, numbers: Sequence[int], rngs: Sequence[np.random.Generator]) -> Tensor:
        views, send = self._views, self._runtime.send
        if not self._runtime.is_cuda:
            pairs = zip(self._images.read_several(numbers), rngs, strict=True)
            return send(np.stack([views.training_view(image, rng) for image, rng in pairs]))
        unsent = [number for number in numbers if number not in self._resident]
        read = dict(zip(unsent, map(np.array, self._images.read_several(unsent)), strict=True))
        images = [self._resident.get(number, read.__getitem__) for number in numbers]
        sizes = np.array([(image.shape[1], image.shape[0]) for image in images])
        boxes = [views.training_box(w, h, rng) for (w, h), rng in zip(sizes.tolist(), rngs, strict=True)]
        if (sizes == sizes[0]).all():
            canvas = torch.stack(images)
        else:
            canvas = images[0].new_zeros(len(images), *sizes.max(axis=0)[::-1].tolist(), 3)
            for place, image in zip(canvas, images, strict=True):
                place[: image.shape[0], : image.shape[1]] = image
        return cut_views(canvas, send(sizes), send(np.array(boxes, np.float32)), views.height, views.width)
