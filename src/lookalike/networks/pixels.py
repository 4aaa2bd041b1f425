"""Making batches of views on the device: cropping, rotating and changing colours.

Only operations that every kind of GPU supports are used, and they give the same views on every device.
"""

from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool2d, affine_grid, grid_sample, interpolate

from lookalike.cache.images import ImageCache
from lookalike.data.views import Views, ViewSettings, round_size
from lookalike.networks.devices import ResidentTensors, Runtime
from lookalike.settings import updated

DRAWS = 7
"""How many random numbers `jittered` needs for each image: rotation, saturation, contrast, brightness, R, G and B."""
# With this scale every sum of weighted pixels is below 2**24, and so is exact even where a runtime adds it in float32.
_FIXED_POINT_ONE = 2**15


class Pixels:
    """Makes batches of views on the device, from the numbers of images in an `ImageCache`.

    On a CPU, Pillow crops the views. A CUDA GPU keeps the images in its memory and crops the augmented views itself.
    """

    def __init__(self, images: ImageCache, runtime: Runtime) -> None:
        self._images, self._views, self._runtime = images, images.views, runtime
        self._resident, self._augmented_views = ResidentTensors(runtime), images.views

    def plain(self, numbers: Sequence[int]) -> Tensor:
        """Return the evaluation views as uint8 (B, H, W, 3). Pillow always makes these, as it does for a query."""
        return self._runtime.send(np.stack(list(map(self._views.evaluation_view, self._images.read_several(numbers)))))

    def shrink_augmented(self, scale: float, multiple: int) -> None:
        """Multiply the sides of all further random views by `scale`, and round them to multiples of `multiple`."""
        settings = self._views.settings
        size = round_size((scale * self._views.height, scale * self._views.width), multiple)
        self._augmented_views = self._views if scale == 1 else Views(updated(settings, image_size=size))

    def augmented(self, numbers: Sequence[int], rngs: Sequence[np.random.Generator]) -> Tensor:
        """Return a random view of each image as uint8 (B, H, W, 3). Each image has its own generator in `rngs`."""
        return randomly_jittered(self._cropped(numbers, rngs), rngs, self._views.settings, self._runtime)

    def _cropped(self, numbers: Sequence[int], rngs: Sequence[np.random.Generator]) -> Tensor:
        views, send = self._augmented_views, self._runtime.send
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


def cut_views(images: Tensor, sizes: Tensor, boxes: Tensor, height: int, width: int) -> Tensor:
    """Crop a box out of each uint8 image (B, H, W, 3) and resize it, which gives (B, height, width, 3).

    Each image fills the top left of its canvas, and `sizes` (B, 2) holds its width and height. `boxes` (B, 4) holds
    left, top, right and bottom, with two opposite sides swapped for a flip. The filter is the same as Pillow's, so that
    a GPU sees the views that a CPU would. PyTorch's resizing is not used, because it takes neither a box with
    fractional coordinates nor a different box for each image.
    """
    across = _resampling_weights(boxes[:, 0], boxes[:, 2], sizes[:, 0], images.shape[2], width)
    down = _resampling_weights(boxes[:, 1], boxes[:, 3], sizes[:, 1], images.shape[1], height)
    with torch.autocast(images.device.type, enabled=False):
        narrowed = torch.einsum("bxw,bhwc->bhxc", across, images.float()).clamp(0, 255)
        return torch.einsum("byh,bhxc->byxc", down, narrowed).round().clamp(0, 255).to(torch.uint8).contiguous()


class ExactResizing(nn.Module):
    """Resizes pixels (B, H, W, 3) bicubically to uint8 pixels, in integer arithmetic as Pillow does.

    A network that was trained on whole grey levels can be sensitive to a fraction of a level. In floating point, the
    result would have such fractions, and a runtime that computes in bfloat16 would add errors of that size.
    """

    def __init__(self, old: tuple[int, int], new: tuple[int, int]) -> None:
        super().__init__()
        self.size = new
        self.axes = nn.Sequential(*(_AxisResizing(axis, old[axis - 1], new[axis - 1]) for axis in (2, 1)))

    def forward(self, pixels: Tensor) -> Tensor:
        whole = pixels.detach().round().clamp(0, 255) if pixels.is_floating_point() else pixels
        resized = self.axes(whole.int()).to(torch.uint8)
        if not pixels.requires_grad:
            return resized
        # Rounding has no gradient, so the result borrows that of a resizing in floating point.
        smooth = interpolate(pixels.movedim(3, 1), self.size, mode="bicubic", antialias=True).movedim(1, 3)
        return resized + (smooth - smooth.detach())


class _AxisResizing(nn.Module):
    def __init__(self, axis: int, old: int, new: int) -> None:
        super().__init__()
        matrix = (resizing_matrix(old, new) * _FIXED_POINT_ONE).round().int()
        sources = matrix.abs().topk(int(matrix.count_nonzero(dim=1).max())).indices
        weights = matrix.gather(1, sources).T.reshape(-1, new, *[1] * (3 - axis))
        self.axis = axis
        self.sources: Tensor
        self.weights: Tensor
        self.register_buffer("sources", sources.T.contiguous(), persistent=False)
        self.register_buffer("weights", weights.contiguous(), persistent=False)

    def forward(self, values: Tensor) -> Tensor:
        taps = range(len(self.sources))
        terms = (values.index_select(self.axis, self.sources[tap]) * self.weights[tap] for tap in taps)
        total = cast(Tensor, sum(terms, _FIXED_POINT_ONE // 2)).clamp(0, 255 * _FIXED_POINT_ONE)
        return total.div(_FIXED_POINT_ONE, rounding_mode="trunc")


def resizing_matrix(old: int, new: int) -> Tensor:
    """Return the matrix (new, old) that resizes one axis bicubically. Each of its rows sums to 1."""
    length = torch.tensor([float(old)])
    return _resampling_weights(0 * length, length, length, old, new)[0]


def _resampling_weights(start: Tensor, end: Tensor, size: Tensor, canvas: int, count: int) -> Tensor:
    """Return the bicubic weights (B, count, canvas) that resample one axis from `canvas` pixels to `count` pixels.

    The kernel is widened when the image shrinks, to prevent aliasing.
    """
    step = ((end - start) / count)[:, None, None]
    old, new = (torch.arange(length, device=start.device) + 0.5 for length in (canvas, count))
    gap = ((old - (start[:, None, None] + step * new[:, None])) / step.abs().clamp(min=1)).abs()
    kernel = torch.where(gap < 1, (1.5 * gap - 2.5) * gap**2 + 1, ((2.5 - 0.5 * gap) * gap - 4) * gap + 2)
    kernel = kernel * ((gap < 2) & (old < size[:, None, None]))
    return kernel / kernel.sum(dim=2, keepdim=True)


def average_pooled(maps: Tensor, size: Sequence[int]) -> Tensor:
    """Reduce float32 feature maps (B, C, H, W) to the height and width `size` by adaptive average pooling."""
    if maps.device.type == "cpu":
        return adaptive_avg_pool2d(maps, (size[0], size[1]))
    return pooled_by_products(maps, size)


def pooled_by_products(maps: Tensor, size: Sequence[int]) -> Tensor:
    """Compute adaptive average pooling as two matrix products.

    Apple's GPU refuses PyTorch's adaptive pooling unless the old size is a multiple of the new size.
    """

    def averages(old: int, new: int) -> Tensor:
        pixels, bins = torch.arange(old, device=maps.device), torch.arange(new, device=maps.device)[:, None]
        overlaps = ((pixels + 1) * new > bins * old) & (pixels * new < (bins + 1) * old)
        return overlaps / overlaps.sum(dim=1, keepdim=True)

    with torch.autocast(maps.device.type, enabled=False):
        return averages(maps.shape[2], size[0]) @ maps @ averages(maps.shape[3], size[1]).T


def warped(images: Tensor, grid: Tensor) -> Tensor:
    """Sample images (B, C, H, W) bicubically at the points of an `affine_grid`, with reflection at the edges."""
    if images.device.type == "cpu":
        return grid_sample(images, grid, "bicubic", "reflection", align_corners=False)
    return warped_by_bilinear_samples(images, grid)


def warped_by_bilinear_samples(images: Tensor, grid: Tensor) -> Tensor:
    """Compute bicubic sampling as a weighted sum of nine bilinear samples.

    In older versions of PyTorch, Apple's GPU has no bicubic sampling.
    """
    across, down = _bicubic_taps(grid[..., 0], images.shape[3]), _bicubic_taps(grid[..., 1], images.shape[2])
    total = images.new_zeros(*images.shape[:2], *grid.shape[1:3])
    for x, x_weight in across:
        for y, y_weight in down:
            samples = grid_sample(images, torch.stack([x, y], dim=3), "bilinear", "reflection", align_corners=False)
            total.addcmul_(samples, (x_weight * y_weight)[:, None])
    return total


def _bicubic_taps(points: Tensor, length: int) -> list[tuple[Tensor, Tensor]]:
    """Return the positions and weights of three bilinear samples that make up a bicubic sample along one axis.

    A bicubic sample reads four pixels, and the middle bilinear sample covers the inner two.
    """
    pixel = ((points + 1) * length - 1) / 2
    left = pixel.floor()
    fraction = pixel - left
    # These weights come from PyTorch's cubic kernel, whose parameter is -0.75.
    before, after = -0.75 * fraction * (1 - fraction) ** 2, -0.75 * fraction**2 * (1 - fraction)
    inner, right = 1 - before - after, (1.25 * (1 - fraction) - 2.25) * (1 - fraction) ** 2 + 1
    taps = (left - 1, before), (left + right / inner, inner), (left + 2, after)
    return [((2 * position + 1) / length - 1, weight) for position, weight in taps]


def randomly_jittered(
    pixels: Tensor, rngs: Sequence[np.random.Generator], settings: ViewSettings, runtime: Runtime
) -> Tensor:
    """Apply `jittered` with draws from each image's generator, if the view settings allow any such change."""
    if not (settings.max_turn or settings.colour_jitter):
        return pixels
    draws = np.array([rng.uniform(-1, 1, DRAWS) for rng in rngs], np.float32)
    return jittered(pixels, runtime.send(draws), settings)


def jittered(pixels: Tensor, draws: Tensor, settings: ViewSettings) -> Tensor:
    """Rotate uint8 images (B, H, W, 3) and change their colours, as far as the view settings allow.

    `draws` (B, DRAWS) holds random numbers between -1 and 1, which set the size of each change.
    """
    images = pixels.permute(0, 3, 1, 2).float()
    with torch.autocast(pixels.device.type, enabled=False):
        if settings.max_turn:
            images = _turned(images, torch.deg2rad(settings.max_turn * draws[:, 0]))
        if settings.colour_jitter:
            images = _colour_jittered(images, settings.colour_jitter * draws[:, 1:, None, None])
    return images.permute(0, 2, 3, 1).round().clamp(0, 255).to(torch.uint8).contiguous()


def turned_by_quarters(pixels: Tensor, quarters: np.ndarray) -> Tensor:
    """Rotate each uint8 image (B, H, W, 3) by its number of quarter turns, and keep the shape of the batch.

    Only the middle square is used, so that the stretching does not reveal the rotation to the network.
    """
    (height, width), side = pixels.shape[1:3], min(pixels.shape[1:3])
    squares = pixels.narrow(1, (height - side) // 2, side).narrow(2, (width - side) // 2, side)
    turned = torch.stack([square.rot90(count) for square, count in zip(squares, quarters.tolist(), strict=True)])
    stretched = interpolate(turned.permute(0, 3, 1, 2).float(), (height, width), mode="bilinear")
    return stretched.permute(0, 2, 3, 1).round().to(torch.uint8).contiguous()


def _turned(images: Tensor, angles: Tensor) -> Tensor:
    """Rotate each image by its angle in radians.

    The corners are filled by reflection, because black corners would be a cue that no query image has.
    """
    cos, sin, zero, aspect = angles.cos(), angles.sin(), torch.zeros_like(angles), images.shape[3] / images.shape[2]
    theta = torch.stack([cos, -sin / aspect, zero, sin * aspect, cos, zero], dim=1).unflatten(1, (2, 3))
    grid = affine_grid(theta, list(images.shape), align_corners=False)
    return warped(images, grid)


def _colour_jittered(images: Tensor, changes: Tensor) -> Tensor:
    """Change the saturation, contrast, brightness and colour balance of each image. A grey image stays grey."""
    saturation, contrast, brightness, balance = changes.split([1, 1, 1, 3], dim=1)
    grey, level = images.mean(dim=1, keepdim=True), images.mean(dim=(1, 2, 3), keepdim=True)
    has_colour = (images - grey).abs().amax(dim=(1, 2, 3), keepdim=True) > 1
    images = grey + (1 + saturation) * (images - grey)
    return (level + (1 + contrast) * (images - level)) * (1 + brightness) * (1 + has_colour * balance / 4)
