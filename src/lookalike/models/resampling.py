"""Cutting views on the device. The filter is Pillow's, so that a GPU sees the views that a CPU would.

PyTorch's own resizing takes neither a box between pixels nor another box for each image of a batch.
"""

import torch
from torch import Tensor


def cut_views(images: Tensor, sizes: Tensor, boxes: Tensor, height: int, width: int) -> Tensor:
    """uint8 (B, H, W, 3) to (B, height, width, 3).

    Each image fills the top left of its canvas, to its `sizes` (B, 2: width, height). `boxes` (B, 4) are left, top,
    right and bottom, with two sides swapped for a flip.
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
