"""Cutting grey volumes into slices in a standard orientation, and reading NIfTI files.

A volume gives the same slices however its axes are stored. NiBabel works out the orientation.
"""

import gzip
import math
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image

from lookalike.io.faults import check_slices, filling_temporary_file, temporary_copy, write_at
from lookalike.io.raster import Curve, Refused, Unsupported, Window, between, in_each_window, window_curve
from lookalike.io.reader import VOLUME_SUFFIXES, UnreadableImage, reading

# The radiological display convention. The patient's axes are 0 (right), 1 (anterior) and 2 (superior). For the axis
# that is perpendicular to the slices, this gives the axis that points up on the screen and the axis that points left.
_UP_AND_LEFT = {0: (2, 1), 1: (2, 0), 2: (1, 0)}
_THICKER_THAN_A_PIXEL, _MOST_STRETCH = 1.25, 8
_SLICES_FOR_THE_RANGE, _PERCENTILES, _SAMPLES_ALONG_A_SLICE = 32, (0.5, 99.5), 256
_AIR, _LEAST_WHITE_OF_8_BITS, _BYTES_OF_A_SLAB = -1024, 64, 128_000_000
# The default curve for CT, from Hounsfield units to grey levels. Soft tissue gets most of the levels, but lung and bone
# still show.
_CT_UNITS, _CT_GREY_LEVELS = (-1000, -160, 240, 1400), (0, 40, 215, 255)
_RANGE_OF_CT = _CT_UNITS[0], _CT_UNITS[-1]


class Volume:
    """A grey 3-D volume, read as 2-D slices that are oriented as radiologists view them."""

    def __init__(
        self,
        shape: tuple[int, int, int],
        frame: Callable[[int], np.ndarray],
        affine: np.ndarray | None,
        aspect: float = 1,
        is_inverted: bool = False,
    ) -> None:
        """Describe a volume whose stored axes are (I, J, K).

        `frame(k)` returns the values of one stored frame, with the shape (I, J). `affine` maps voxel indices to RAS
        millimetres. If it is None, as for a loop, I runs to the right, J runs down, and a pixel is `aspect` times as
        high as it is wide.
        """
        from nibabel.affines import voxel_sizes
        from nibabel.orientations import io_orientation

        self.shape, self.affine, self._frame, self._is_inverted = shape, affine, frame, is_inverted
        placed = np.diag([-1.0, -aspect, _THICKER_THAN_A_PIXEL * (1 + aspect), 1]) if affine is None else affine
        self._orientation, spacing = io_orientation(placed), voxel_sizes(placed)
        if np.isnan(self._orientation).any() or not np.isfinite(spacing).all():
            raise Refused("its orientation is damaged")
        stored_axis = self._orientation[:, 0].astype(int).argsort()
        is_thick = spacing.max() > _THICKER_THAN_A_PIXEL * np.median(spacing)
        self.axis = shape.index(1) if 1 in shape else int(spacing.argmax() if is_thick else stored_axis[2])
        """The stored axis along which slices are taken: the axis of thick slices if there is one, or else head to foot.
        """
        self._up, self._left = stored_axis[list(_UP_AND_LEFT[int(self._orientation[self.axis, 0])])].tolist()
        stretch = float(np.clip(spacing[self._up] / spacing[self._left], 1 / _MOST_STRETCH, _MOST_STRETCH))
        self.size = round(shape[self._left] * max(1, 1 / stretch)), round(shape[self._up] * max(1, stretch))
        """The width and height of a slice in pixels, after it is stretched to have square pixels."""
        self._time_points: list[Volume] = []
        self.lost_frames: dict[int, str] = {}
        """The reason why each damaged frame could not be read. Such a frame is a black line in the slices that cross
        it."""
        self._lock = threading.RLock()

    def __len__(self) -> int:
        return self.shape[self.axis]

    def share_range(self, time_points: list["Volume"]) -> None:
        """Use one grey scale for all these time points of a scan, so that changes in brightness stay visible."""
        self._time_points, self._lock = time_points, time_points[0]._lock

    def stored_index(self, index: int) -> int:
        """Return where slice `index` lies along the stored axis. Slices count from the feet, the back or the left."""
        return index if self._orientation[self.axis, 1] > 0 else len(self) - 1 - index

    def as_shown(self, plane: np.ndarray) -> np.ndarray:
        """Turn and flip a stored plane into the display orientation. The result is a view, so writing to it changes
        `plane`."""
        plane = plane if self._up < self._left else plane.T
        return plane[:: -int(self._orientation[self._up, 1]), :: -int(self._orientation[self._left, 1])]

    def image(self, index: int, window: Window | None) -> Image.Image:
        return in_each_window(partial(self._show, self._values(index)), window).convert("RGB")

    @cached_property
    def range(self) -> tuple[float, float]:
        """The values that are displayed as black and as white in every slice, unless the user gives a window.

        The window in a DICOM file's tags is not used, so that a NIfTI copy of the scan, which has none, looks the same.
        """
        if (volumes := self._time_points or [self])[0] is not self:
            return volumes[0].range
        samples, last = [], len(volumes) * len(self) - 1
        for place in np.unique(np.linspace(0, last, _SLICES_FOR_THE_RANGE).round().astype(int)).tolist():
            with suppress(UnreadableImage):
                values = volumes[place // len(self)]._values(place % len(self))
                step = max(1, max(values.shape) // _SAMPLES_ALONG_A_SLICE)
                samples.append(values[::step, ::step].ravel())
        values = np.concatenate([np.empty(0, np.float32), *samples])
        if not len(values := values[np.isfinite(values)]):
            raise Refused("all of its pixel values are NaN or infinite")
        if np.mean(np.abs(values - _AIR) < 100) > 0.02:
            return _RANGE_OF_CT
        low, high = np.percentile(values, _PERCENTILES).tolist()
        if values.min() >= 0 and _LEAST_WHITE_OF_8_BITS <= values.max() <= 255 and not (values % 1).any():
            low, high = 0, 255
        elif high <= low:
            low, high = float(values.min()), float(values.max())
        return low, high

    @property
    def _curve(self) -> Curve:
        if self.range is _RANGE_OF_CT:
            return lambda units: between(np.interp(units, _CT_UNITS, _CT_GREY_LEVELS), 0, 255)
        return partial(between, low=self.range[0], high=self.range[1])

    def _show(self, values: np.ndarray, window: Window | None) -> Image.Image:
        with self._lock:
            curve = window_curve([values], window) if window else self._curve
        grey_levels = np.ascontiguousarray(255 - curve(values) if self._is_inverted else curve(values))
        return Image.fromarray(grey_levels).resize(self.size, Image.Resampling.BICUBIC)

    def _values(self, index: int) -> np.ndarray:
        place = self.stored_index(index)
        if self.axis == 2:
            return self.as_shown(self._frame(place).astype(np.float32))
        plane = np.empty((self.shape[2], self.shape[1 - self.axis]), np.float32)
        with self._lock:
            self._resliced_file.seek(place * plane.nbytes)
            self._resliced_file.readinto(plane)  # type: ignore[attr-defined]
        return self.as_shown(plane.T)

    @cached_property
    def _resliced_file(self) -> IO[bytes]:
        """A temporary file that holds all slices in order, for a volume that is sliced across its stored frames.

        Each such slice needs a line from every frame. Writing this file first means that each frame is read only once.
        """
        depth, count = self.shape[2], max(1, _BYTES_OF_A_SLAB // (4 * self.shape[0] * self.shape[1]))
        with filling_temporary_file() as file:
            for first in range(0, depth, count):
                slab = np.full((min(count, depth - first), *self.shape[:2]), np.nan, np.float32)
                for number, frame in enumerate(slab, first):
                    try:
                        frame[:] = self._frame(number)
                    except UnreadableImage as error:
                        self.lost_frames[number] = error.reason
                for place, lines in enumerate(np.moveaxis(slab, 1 + self.axis, 0)):
                    write_at(file, (place * depth + first) * lines[0].nbytes, lines.tobytes())
        weakref.finalize(self, file.close)
        return file


def is_nifti(path: Path) -> bool:
    return path.name.lower().endswith(VOLUME_SUFFIXES) and not path.is_dir()


def read_nifti(path: Path) -> tuple[list[Volume], list[str]]:
    """Open a NIfTI file. Return a volume for each time point or channel, and a list of problems with its geometry."""
    with reading(path):
        file = _NiftiFile(path)
        header, (width, height, depth) = file.image.header, (*file.image.shape, 1, 1)[:3]
        if file.image.get_data_dtype().kind not in "uif":
            raise Unsupported("values: NIfTI with colours or complex numbers")
        places = np.ndindex(file.image.shape[3:])
        volumes = [Volume((width, height, depth), partial(file.frame, place), file.image.affine) for place in places]
        # Time points share one grey scale. Channels do not, since each may measure something different.
        if volumes[1:] and (depth == 1 or header.get_xyzt_units()[1] != "unknown"):
            for volume in volumes:
                volume.share_range(volumes)
        is_oriented = header["qform_code"] or header["sform_code"]
        return volumes, [] if is_oriented else ["it states no orientation, so left and right may be swapped"]


class _NiftiFile:
    """An open NIfTI file, which is read one frame at a time."""

    def __init__(self, path: Path) -> None:
        import nibabel

        self._path, self._lock = path, threading.Lock()
        is_compressed = path.suffix.lower() == ".gz"
        with gzip.open(path) if is_compressed else path.open("rb") as stream:
            is_nifti2 = nibabel.Nifti2Header.may_contain_header(stream.read(nibabel.Nifti2Header.sizeof_hdr))
            kind = nibabel.Nifti2Image if is_nifti2 else nibabel.Nifti1Image
            stream.seek(0)
            header = kind.header_class(stream.read(kind.header_class.sizeof_hdr))
            shape: tuple[int, ...] = (*header.get_data_shape(), 1, 1)
            check_slices(path, math.prod(shape[2:]), (shape[0], shape[1]))
            stream.seek(0)
            # A compressed file can be read only from its start, so it is unpacked into a temporary file.
            self._stream: IO[bytes] = temporary_copy(stream) if is_compressed else path.open("rb")
        weakref.finalize(self, self._stream.close)
        self.image: Any = kind.from_file_map(kind.make_file_map({"image": self._stream}), mmap=False)  # type: ignore[dict-item]
        values = self.image.dataobj
        if self._stream.seek(0, 2) < values.offset + math.prod(values.shape) * values.dtype.itemsize:
            raise ValueError("it has fewer voxels than its header says")

    def frame(self, volume_index: tuple[int, ...], index: int) -> np.ndarray:
        """Return frame `index` of the volume that `volume_index` selects along the fourth and further axes."""
        with self._lock, reading(self._path):
            return np.asarray(self.image.dataobj[(slice(None), slice(None), index, *volume_index)[: self.image.ndim]])
