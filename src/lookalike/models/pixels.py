"""Batches of views on the device. A CPU cuts them with Pillow; a GPU keeps the images and cuts them itself."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from lookalike.data.cache.images import ImageCache
from lookalike.models.devices import Resident, Runtime
from lookalike.models.jitter import DRAWS, jittered
from lookalike.models.resampling import cut_views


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
