"""A grey volume as slices, which are the same however it is stored. NiBabel works out the orientation."""

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial

import numpy as np
from PIL import Image

from lookalike.data.images.reader import UnreadableImage
from lookalike.data.images.tones import Refused, Window, between, in_each_window, window_curve

# By the patient's axis that the slices cross (right, anterior, superior): the one that runs up the picture, and the
# one that runs to its left. That is how radiologists view them.
_UP_AND_LEFT = {0: (2, 1), 1: (2, 0), 2: (1, 0)}
_THICKER_THAN_A_PIXEL, _MOST_STRETCH = 1.25, 8
_SLICES_FOR_THE_RANGE, _PERCENTILES, _SAMPLES_ALONG_A_SLICE = 32, (0.5, 99.5), 256
_AIR, _LEAST_WHITE_OF_TONES, _BYTES_OF_A_SLAB = -1024, 64, 128_000_000


class Volume:
    def __init__(
        self,
        shape: tuple[int, int, int],
        frame: Callable[[int], np.ndarray],
        affine: np.ndarray | None,
        aspect: float = 1,
        is_inverted: bool = False,
    ) -> None:
        """`frame` gives the values (I, J) at one place of the last axis. `affine` leads from there to RAS millimetres.

        Without one, as in a loop, I runs to the right and J down, and a pixel is `aspect` times as high as wide.
        """
        from nibabel.affines import voxel_sizes
        from nibabel.orientations import io_orientation

        self.shape, self.affine, self._frame, self._is_inverted = shape, affine, frame, is_inverted
        placed = np.diag([-1.0, -aspect, _THICKER_THAN_A_PIXEL * (1 + aspect), 1]) if affine is None else affine
        self._towards, spacing = io_orientation(placed), voxel_sizes(placed)
        if np.isnan(self._towards).any() or not np.isfinite(spacing).all():
            raise Refused("its orientation is damaged")
        stored_axis = self._towards[:, 0].astype(int).argsort()
        is_thick = spacing.max() > _THICKER_THAN_A_PIXEL * np.median(spacing)
        self.axis = shape.index(1) if 1 in shape else int(spacing.argmax() if is_thick else stored_axis[2])
        """The stored one that the slices cross: that of thick slices, and else the body's long one."""
        self._up, self._left = stored_axis[list(_UP_AND_LEFT[int(self._towards[self.axis, 0])])].tolist()
        stretch = float(np.clip(spacing[self._up] / spacing[self._left], 1 / _MOST_STRETCH, _MOST_STRETCH))
        self.size = round(shape[self._left] * max(1, 1 / stretch)), round(shape[self._up] * max(1, stretch))
        """Width and height of a slice in its true shape."""
        self._slab: tuple[int, np.ndarray] = -1, np.empty(0)
        self._lock = threading.RLock()

    def __len__(self) -> int:
        return self.shape[self.axis]

    def stored_index(self, index: int) -> int:
        """Slices count from the feet, the back or the left."""
        return index if self._towards[self.axis, 1] > 0 else len(self) - 1 - index

    def as_shown(self, plane: np.ndarray) -> np.ndarray:
        """A view of a stored plane, so that what is written to it lands in the stored place."""
        plane = plane if self._up < self._left else plane.T
        return plane[:: -int(self._towards[self._up, 1]), :: -int(self._towards[self._left, 1])]

    def image(self, index: int, window: Window | None) -> Image.Image:
        return in_each_window(partial(self._show, self._values(index)), window).convert("RGB")

    @cached_property
    def range(self) -> tuple[float, float]:
        """From black to white, for all slices. A DICOM window would not do, since a NIfTI file of them has none."""
        samples = []
        for index in np.unique(np.linspace(0, len(self) - 1, _SLICES_FOR_THE_RANGE).round().astype(int)).tolist():
            with suppress(UnreadableImage):
                step = max(1, max((values := self._values(index)).shape) // _SAMPLES_ALONG_A_SLICE)
                samples.append(values[::step, ::step].ravel())
        values = np.concatenate([np.empty(0, np.float32), *samples])
        if not len(values := values[np.isfinite(values)]):
            raise Refused("none of its values is a number")
        if values.min() >= 0 and _LEAST_WHITE_OF_TONES <= values.max() <= 255 and not (values % 1).any():
            return 0, 255
        # What lies below air in a CT is padding.
        is_ct = np.mean(np.abs(values - _AIR) < 100) > 0.02
        low, high = np.percentile(values.clip(_AIR) if is_ct else values, _PERCENTILES).tolist()
        return (low, high) if high > low else (float(values.min()), float(values.max()))

    def _show(self, values: np.ndarray, window: Window | None) -> Image.Image:
        with self._lock:
            curve = (
                window_curve([values], window) if window else partial(between, low=self.range[0], high=self.range[1])
            )
        tones = np.ascontiguousarray(255 - curve(values) if self._is_inverted else curve(values))
        return Image.fromarray(tones).resize(self.size, Image.Resampling.BICUBIC)

    def _values(self, index: int) -> np.ndarray:
        place = self.stored_index(index)
        if self.axis == 2:
            return self.as_shown(self._frame(place).astype(np.float32))
        # Such a slice crosses every frame, so many are gathered in one pass.
        count = max(1, _BYTES_OF_A_SLAB // (4 * self.shape[1 - self.axis] * self.shape[2]))
        with self._lock:
            if self._slab[0] != (first := place // count * count):
                wanted = np.arange(first, min(first + count, len(self)))
                parts = [self._frame(k).take(wanted, self.axis).astype(np.float32) for k in range(self.shape[2])]
                self._slab = first, np.stack(parts, axis=2)
            return self.as_shown(self._slab[1].take(place - first, self.axis))
