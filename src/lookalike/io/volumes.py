"""Grey volumes as slices in a standard orientation, and NIfTI files."""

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

# --- A grey volume as slices, which are the same however it is stored. NiBabel works out the orientation.

# By the patient's axis that the slices cross (right, anterior, superior): the one that runs up the picture, and the
# one that runs to its left. That is how radiologists view them.
_UP_AND_LEFT = {0: (2, 1), 1: (2, 0), 2: (1, 0)}
_THICKER_THAN_A_PIXEL, _MOST_STRETCH = 1.25, 8
_SLICES_FOR_THE_RANGE, _PERCENTILES, _SAMPLES_ALONG_A_SLICE = 32, (0.5, 99.5), 256
_AIR, _LEAST_WHITE_OF_TONES, _BYTES_OF_A_SLAB = -1024, 64, 128_000_000
# Hounsfield units and their tones. Soft tissue gets most, yet lung and bone still show.
_CT_UNITS, _CT_TONES = (-1000, -160, 240, 1400), (0, 40, 215, 255)
_RANGE_OF_CT = _CT_UNITS[0], _CT_UNITS[-1]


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
        self._time_points: list[Volume] = []
        self.lost_frames: dict[int, str] = {}
        """Damaged ones that the slices cross, and so show as a black line; each with the reason."""
        self._lock = threading.RLock()

    def __len__(self) -> int:
        return self.shape[self.axis]

    def share_tones(self, time_points: list["Volume"]) -> None:
        """So that what brightens over time shows."""
        self._time_points, self._lock = time_points, time_points[0]._lock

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
            raise Refused("none of its values is a number")
        if np.mean(np.abs(values - _AIR) < 100) > 0.02:
            return _RANGE_OF_CT
        low, high = np.percentile(values, _PERCENTILES).tolist()
        if values.min() >= 0 and _LEAST_WHITE_OF_TONES <= values.max() <= 255 and not (values % 1).any():
            low, high = 0, 255
        elif high <= low:
            low, high = float(values.min()), float(values.max())
        return low, high

    @property
    def _curve(self) -> Curve:
        if self.range is _RANGE_OF_CT:
            return lambda units: between(np.interp(units, _CT_UNITS, _CT_TONES), 0, 255)
        return partial(between, low=self.range[0], high=self.range[1])

    def _show(self, values: np.ndarray, window: Window | None) -> Image.Image:
        with self._lock:
            curve = window_curve([values], window) if window else self._curve
        tones = np.ascontiguousarray(255 - curve(values) if self._is_inverted else curve(values))
        return Image.fromarray(tones).resize(self.size, Image.Resampling.BICUBIC)

    def _values(self, index: int) -> np.ndarray:
        place = self.stored_index(index)
        if self.axis == 2:
            return self.as_shown(self._frame(place).astype(np.float32))
        plane = np.empty((self.shape[2], self.shape[1 - self.axis]), np.float32)
        with self._lock:
            self._recut.seek(place * plane.nbytes)
            self._recut.readinto(plane)  # type: ignore[attr-defined]
        return self.as_shown(plane.T)

    @cached_property
    def _recut(self) -> IO[bytes]:
        """Slices that cross every frame, one after the other in a nameless file, so that each frame is read once."""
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


# --- NIfTI files, a frame at a time.


def is_nifti(path: Path) -> bool:
    return path.name.lower().endswith(VOLUME_SUFFIXES) and not path.is_dir()


def read_nifti(path: Path) -> tuple[list[Volume], list[str]]:
    """One for each time point or channel, and the file's faults."""
    with reading(path):
        file = _Nifti(path)
        header, (width, height, depth) = file.image.header, (*file.image.shape, 1, 1)[:3]
        if file.image.get_data_dtype().kind not in "uif":
            raise Unsupported("values: NIfTI with colours or complex numbers")
        places = np.ndindex(file.image.shape[3:])
        volumes = [Volume((width, height, depth), partial(file.frame, place), file.image.affine) for place in places]
        # Channels, unlike time points, may each have a scale of their own.
        if volumes[1:] and (depth == 1 or header.get_xyzt_units()[1] != "unknown"):
            for volume in volumes:
                volume.share_tones(volumes)
        is_oriented = header["qform_code"] or header["sform_code"]
        return volumes, [] if is_oriented else ["it states no orientation, so left and right may be swapped"]


class _Nifti:
    def __init__(self, path: Path) -> None:
        import nibabel

        self._path, self._lock = path, threading.Lock()
        is_packed = path.suffix.lower() == ".gz"
        with gzip.open(path) if is_packed else path.open("rb") as stream:
            is_second = nibabel.Nifti2Header.may_contain_header(stream.read(nibabel.Nifti2Header.sizeof_hdr))
            kind = nibabel.Nifti2Image if is_second else nibabel.Nifti1Image
            stream.seek(0)
            header = kind.header_class(stream.read(kind.header_class.sizeof_hdr))
            shape: tuple[int, ...] = (*header.get_data_shape(), 1, 1)
            check_slices(path, math.prod(shape[2:]), (shape[0], shape[1]))
            stream.seek(0)
            # A compressed file can be read only from its start.
            self._stream: IO[bytes] = temporary_copy(stream) if is_packed else path.open("rb")
        weakref.finalize(self, self._stream.close)
        self.image: Any = kind.from_file_map(kind.make_file_map({"image": self._stream}), mmap=False)  # type: ignore[dict-item]
        values = self.image.dataobj
        if self._stream.seek(0, 2) < values.offset + math.prod(values.shape) * values.dtype.itemsize:
            raise ValueError("it has fewer voxels than its header says")

    def frame(self, later: tuple[int, ...], index: int) -> np.ndarray:
        with self._lock, reading(self._path):
            return np.asarray(self.image.dataobj[(slice(None), slice(None), index, *later)[: self.image.ndim]])
