"""Batches of views on the device. A CPU cuts them with Pillow; a GPU keeps the images and cuts them itself."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from lookalike.data.cache.images import ImageCache
from lookalike.data.views import Views
from lookalike.models.devices import Resident, Runtime


class Pixels:
    """Both methods return uint8 (B, H, W, 3)."""

    def __init__(self, images: ImageCache, runtime: Runtime) -> None:
        self._images, self._views, self._runtime = images, images.views, runtime
        self._resident = Resident(runtime)

    def plain(self, rows: Sequence[int]) -> Tensor:
        """Always by Pillow, as a query's will be."""
        return self._runtime.send(np.stack([self._views.evaluation_view(self._images[row]) for row in rows]))

    def augmented(self, rows: Sequence[int], rngs: Sequence[np.random.Generator]) -> Tensor:
        views, pairs = self._views, zip(rows, rngs, strict=True)
        if not self._runtime.is_cuda:
            return self._runtime.send(np.stack([views.training_view(self._images[row], rng) for row, rng in pairs]))
        return torch.stack([cut_view(self._resident.get(row, self._images.pixels), views, rng) for row, rng in pairs])


def cut_view(image: Tensor, views: Views, rng: np.random.Generator) -> Tensor:
    """`Views.training_view` of uint8 (H, W, 3) on its device, with the box rounded to whole pixels."""
    left, top, right, bottom = views.training_box(image.shape[1], image.shape[0], rng)
    rows, columns = (slice(math.floor(min(ends)), math.ceil(max(ends))) for ends in ((top, bottom), (left, right)))
    view = image[rows, columns].permute(2, 0, 1)[None].float()
    # Across and then down, clipped in between, as Pillow does it.
    for size in ((view.shape[2], views.width), (views.height, views.width)):
        view = interpolate(view, size, mode="bicubic", antialias=True).clamp(0, 255)
    flips = [axis for axis, flipped in enumerate((top > bottom, left > right)) if flipped]
    return view[0].permute(1, 2, 0).flip(flips).round().to(torch.uint8)
