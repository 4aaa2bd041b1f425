"""Cutting volumes into slices in a standard orientation.

A volume gives the same slices however its axes are stored. NiBabel works out the orientation.
"""

import math
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image

from lookalike.io.faults import filling_temporary_file, write_at
from lookalike.io.grey_scales import GreyScale, ScanRules, Unit, grey_scale
from lookalike.io.raster import Refused, Window, in_each_window, window_curve
from lookalike.io.reader import UnreadableImage

LPS_TO_RAS = np.diag([-1.0, -1, 1, 1])
"""Converts the patient coordinates of DICOM and ITK to those of NIfTI, and back."""
# The radiological display convention. The patient's axes are 0 (right), 1 (anterior) and 2 (superior). For the axis
# that is perpendicular to the slices, this gives the axis that points up on the screen and the axis that points left.
UP_AND_LEFT = {0: (2, 1), 1: (2, 0), 2: (1, 0)}
PLANES = "sagittal", "coronal", "axial"
# Slices count as thick from this multiple of the pixel size. Nearly cubic voxels, such as 1.2 × 0.9 × 0.9 mm, stay
# below it. A slab is at most this share as deep as it is wide.
_THICK_SLICES, _THICK_SLICES_OF_0_2, _THIN_SLAB = 1.5, 1.25, 1 / 3
_MOST_STRETCH, _BYTES_OF_A_SLAB = 8, 128_000_000
_SLICES_FOR_THE_RANGE, _SAMPLES_ALONG_A_SLICE = 32, 256
# A mask has a few values. An atlas has many, but most of its voxels equal their neighbour.
_FEW_LABELS, _MOST_LABELS, _LEAST_FLAT_SHARE = 8, 256, 0.7


class Volume:
    """A 3-D volume, read as 2-D slices that are oriented as radiologists view them."""

    def __init__(
        self,
        shape: tuple[int, int, int],
        frame: Callable[[int], np.ndarray],
        affine: np.ndarray | None,
        *,
        aspect: float = 1,
        unit: Unit = "unknown",
        suv_factor: float = 1,
        is_inverted: bool = False,
        is_colour: bool = False,
        is_spatial: bool = True,
        sequence: str = "",
        rules: ScanRules = "series",
    ) -> None:
        """Describe a volume whose stored axes are (I, J, K).

        `frame(k)` returns the values of one stored frame, with the shape (I, J), or (I, J, 3) in colour. NaN is shown
        as black. `affine` maps voxel indices to RAS millimetres. If it is None, I runs to the right, J runs down, and a
        pixel is `aspect` times as high as it is wide.
        """
        from nibabel.affines import voxel_sizes
        from nibabel.orientations import io_orientation

        self.shape, self.affine, self._frame, self._unit = shape, affine, frame, unit
        self._suv_factor, self._is_inverted, self._colours = suv_factor, is_inverted, (3,) * is_colour
        self.is_spatial = is_spatial
        """Whether K runs through space. It is False for a loop of one slice, in which K is time."""
        self.sequence = sequence
        """The name that tells this volume from the other sequences of its study, such as `flair`. It may be empty."""
        placed = np.diag([-1.0, -aspect, 1, 1]) if affine is None else affine
        self.spacing: tuple[float, ...] = tuple(voxel_sizes(placed).tolist())
        """The size of a voxel along I, J and K. It is in millimetres if the volume has an affine."""
        if not np.isfinite(placed).all() or np.isnan(orientation := io_orientation(placed)).any():
            raise Refused("its orientation is damaged")
        if not is_spatial:
            orientation[2, 1] = 1
        self.orientation: np.ndarray = orientation
        """(3, 2): for each stored axis, the patient's axis that it follows, and 1 or -1 for its direction."""
        stored_axis = orientation[:, 0].astype(int).argsort()
        self.axis = self._own_axis(int(stored_axis[2]), rules)
        """The stored axis along which slices are taken."""
        self.plane = PLANES[patient_axis := int(orientation[self.axis, 0])]
        """The anatomical plane that is nearest to that of the slices."""
        self._up, self._left = stored_axis[list(UP_AND_LEFT[patient_axis])].tolist()
        stretch = float(np.clip(self.spacing[self._up] / self.spacing[self._left], 1 / _MOST_STRETCH, _MOST_STRETCH))
        self.size = round(shape[self._left] * max(1, 1 / stretch)), round(shape[self._up] * max(1, stretch))
        """The width and height of a slice in pixels, after it is stretched to have square pixels."""
        self.lost_frames: dict[int, str] = {}
        """The reason why each damaged frame could not be read. Such a frame is a black line in the slices that cross
        it."""
        self.header: Any = None
        """The header of a NIfTI file. A file that must lie on the volume copies its geometry from there."""
        self.origins: np.ndarray | None = None
        """For a DICOM series, the position of each frame's first voxel in RAS millimetres, as (K, 3).

        The affine assumes even spacing, whereas these positions are exact.
        """
        self.dicom_frames: list[tuple[Path, int | None]] = []
        """For a DICOM series, the file of each frame, and its index there if the file has several."""
        self.states_spacing = affine is not None
        """Whether the file gives the size of the voxels, so that `spacing` is no assumption."""
        self.as_files: Volume | None = None
        """The same volume in the grey levels that each frame has as a single file, if the model needs those."""
        self._time_points: list[Volume] = []
        self._lock = threading.RLock()

    def _own_axis(self, head_to_foot: int, rules: ScanRules) -> int:
        """Return the axis across which the volume was acquired, if its shape shows that, and otherwise head to foot."""
        if 1 in self.shape and self.is_spatial:
            return self.shape.index(1)
        if self.affine is None or not self.is_spatial:
            return 2
        spacing = np.array(self.spacing)
        if spacing.max() > (_THICK_SLICES_OF_0_2 if rules == "0.2" else _THICK_SLICES) * np.median(spacing):
            return int(spacing.argmax())
        extent = spacing * self.shape
        return (
            int(extent.argmin()) if rules != "0.2" and extent.min() < _THIN_SLAB * np.median(extent) else head_to_foot
        )

    def __len__(self) -> int:
        return self.shape[self.axis]

    def has_grid_of(self, other: "Volume") -> bool:
        """Return whether voxels with the same index lie at the same place in both volumes."""
        if self.affine is None or other.affine is None:
            return self.shape == other.shape and self.affine is other.affine
        return self.shape == other.shape and np.allclose(self.affine, other.affine, atol=0.01 * min(self.spacing))

    def share_range(self, time_points: list["Volume"]) -> None:
        """Use one grey scale for all these time points of a scan, so that changes in brightness stay visible."""
        self._time_points, self._lock = time_points, time_points[0]._lock

    def stored_index(self, index: int) -> int:
        """Return where slice `index` lies along the stored axis. Slices count from the feet, the back or the left."""
        return index if self.orientation[self.axis, 1] > 0 else len(self) - 1 - index

    def as_shown(self, plane: np.ndarray) -> np.ndarray:
        """Turn and flip a stored plane into the display orientation. The result is a view, so writing to it changes
        `plane`."""
        plane = plane if self._up < self._left else plane.swapaxes(0, 1)
        return plane[:: -int(self.orientation[self._up, 1]), :: -int(self.orientation[self._left, 1])]

    def image(self, index: int, window: Window | None) -> Image.Image:
        """Return a slice as it is displayed, with square pixels."""
        if self.as_files is not None and not window:
            return self.as_files.image(index, None)
        return in_each_window(partial(self._show, self._values(index), self.size), window).convert("RGB")

    def stored_image(self, frame: int, window: Window | None) -> Image.Image:
        """Return a stored frame as a single file of it would be displayed, neither turned nor stretched."""
        if self.as_files is not None and not window:
            return self.as_files.stored_image(frame, None)
        values = self._frame(frame).astype(np.float32).swapaxes(0, 1)
        return in_each_window(partial(self._show, values, self.shape[:2]), window).convert("RGB")

    def stored_values(self, frame: int) -> np.ndarray:
        """Return the values (I, J) of a stored frame, before any grey scale is applied."""
        return self._frame(frame)

    @property
    def range(self) -> tuple[float, float]:
        """The values that are displayed as black and as white in every slice, unless the user gives a window."""
        return self._scale.range

    @cached_property
    def _scale(self) -> GreyScale:
        if (volumes := self._time_points or [self])[0] is not self:
            return volumes[0]._scale

        def sample() -> np.ndarray:
            steps = ((values, max(1, max(values.shape) // _SAMPLES_ALONG_A_SLICE)) for values in _spread_over(volumes))
            values = np.concatenate([np.empty(0, np.float32), *(of[::step, ::step].ravel() for of, step in steps)])
            if not len(values := values[np.isfinite(values)]):
                raise Refused("all of its pixel values are NaN or infinite")
            return values

        return grey_scale(self._unit, sample, self._suv_factor)

    def is_label_map(self) -> bool:
        """Return whether the values look like those of a mask or an atlas, and not like measurements."""
        labels, flat, labelled = set[float](), 0, 0
        for number in np.unique(np.linspace(0, self.shape[2] - 1, _SLICES_FOR_THE_RANGE).round().astype(int)).tolist():
            values = self._frame(number)
            labels.update(np.unique(values).tolist())
            if (
                self._colours
                or len(labels) > _MOST_LABELS
                or not all(label >= 0 and label % 1 == 0 for label in labels)
            ):
                return False
            labelled += int(np.count_nonzero(values[1:]))
            flat += int(np.count_nonzero((values[1:] == values[:-1]) & (values[1:] > 0)))
        return len(labels) <= _FEW_LABELS or flat >= _LEAST_FLAT_SHARE * labelled

    def _show(self, values: np.ndarray, size: tuple[int, int], window: Window | None) -> Image.Image:
        is_known = ~np.isnan(values)
        with self._lock:
            curve = window_curve([values[is_known]], window) if window and not self._colours else self._scale.curve
        grey_levels = np.ascontiguousarray((255 - curve(values)) * is_known if self._is_inverted else curve(values))
        return Image.fromarray(grey_levels).resize(size, Image.Resampling.BICUBIC)

    def _values(self, index: int) -> np.ndarray:
        place = self.stored_index(index)
        if self.axis == 2:
            return self.as_shown(self._frame(place).astype(np.float32))
        plane = np.empty((self.shape[2], self.shape[1 - self.axis], *self._colours), np.float32)
        with self._lock:
            self._resliced_file.seek(place * plane.nbytes)
            self._resliced_file.readinto(plane)  # type: ignore[attr-defined]
        return self.as_shown(plane.swapaxes(0, 1))

    @cached_property
    def _resliced_file(self) -> IO[bytes]:
        """A temporary file that holds all slices in order, for a volume that is sliced across its stored frames.

        Each such slice needs a line from every frame. Writing this file first means that each frame is read only once.
        """
        frame_shape = (*self.shape[:2], *self._colours)
        depth, count = self.shape[2], max(1, _BYTES_OF_A_SLAB // (4 * math.prod(frame_shape)))
        with filling_temporary_file() as file:
            for first in range(0, depth, count):
                slab = np.full((min(count, depth - first), *frame_shape), np.nan, np.float32)
                for number, frame in enumerate(slab, first):
                    try:
                        frame[:] = self._frame(number)
                    except UnreadableImage as error:
                        self.lost_frames[number] = error.reason
                for place, lines in enumerate(np.moveaxis(slab, 1 + self.axis, 0)):
                    write_at(file, (place * depth + first) * lines[0].nbytes, lines.tobytes())
        weakref.finalize(self, file.close)
        return file


def _spread_over(volumes: list[Volume]) -> Iterator[np.ndarray]:
    """Yield the values of some readable slices, evenly spaced over volumes of the same shape."""
    count = len(volumes[0])
    for place in np.unique(
        np.linspace(0, len(volumes) * count - 1, _SLICES_FOR_THE_RANGE).round().astype(int)
    ).tolist():
        with suppress(UnreadableImage):
            yield volumes[place // count]._values(place % count)
