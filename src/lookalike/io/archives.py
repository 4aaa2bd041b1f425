"""Reading images from a NumPy archive in MedMNIST's layout.

Each image is called a member, and has a path below the archive, such as `a.npz/train_00017`.
"""

import io
import math
import re
import shutil
import tempfile
import threading
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import IO

import numpy as np

from lookalike.errors import LookalikeError
from lookalike.io.faults import MOST_ARCHIVE_ROWS, PastLimit, stop_if_passing, temporary_copy
from lookalike.io.slides import is_tile
from lookalike.io.stamps import file_stamp
from lookalike.io.video import is_frame_path

_MEMBER = re.compile(r"(train|val|test)_(\d+)")
_OPEN_ARRAYS, _LONGEST_SIDE, _MOST_CHANNELS = 6, 4096, 4
_reading = threading.Lock()


def is_archive(path: Path) -> bool:
    return path.suffix.lower() == ".npz" and path.is_file()


def is_member(path: Path) -> bool:
    """Return whether the path names an image inside an `.npz` archive, such as `a.npz/train_00017`."""
    return bool(_MEMBER.fullmatch(path.name)) and is_archive(path.parent)


def member_path(archive: Path, split: str, row: int) -> Path:
    return archive / f"{split}_{row:05d}"


def file_of(image: Path) -> Path:
    """Return the file on disk that holds an image: its archive, its slide or its video, or else the path itself."""
    return image.parent if is_member(image) or is_tile(image) or is_frame_path(image) else image


def member_pixels(path: Path) -> np.ndarray | None:
    """Return the uint8 pixels of an image in an archive, or None if the archive has no such image.

    The shape is (H, W, C) for an image, and (D, H, W, 1) for a volume.
    """
    split, row = path.name.split("_")
    with _reading:
        images = _unpacked_images(path.parent, split, file_stamp(path.parent))
        if images is None or int(row) >= images.shape[0]:
            return None
        images.file.seek(int(row) * (size := math.prod(images.shape[1:])))
        return np.frombuffer(images.file.read(size), np.uint8).reshape(images.shape[1:])


def member_content(path: Path) -> bytes | None:
    """Return an image in an archive as the bytes of a Netpbm file, or None if the archive has no such image.

    These bytes depend only on the pixels, so they give a stable digest. A volume's slices are stacked vertically.
    """
    if (pixels := member_pixels(path)) is None:
        return None
    *heights, width, channels = pixels.shape
    return b"P%d %d %d 255\n" % (5 if channels == 1 else 6, width, math.prod(heights)) + pixels.tobytes()


@dataclass(frozen=True)
class _UnpackedImages:
    """The pixels of one split's images, decompressed into a temporary file."""

    shape: tuple[int, ...]
    file: IO[bytes]

    def __del__(self) -> None:
        self.file.close()


@lru_cache(_OPEN_ARRAYS)
def _unpacked_images(archive: Path, split: str, stamp: tuple[int, ...]) -> _UnpackedImages | None:
    """Decompress a split's images into a temporary file. Return None if the archive has no such split.

    A compressed array can be read only from its start, and may not fit in memory. `stamp` is only part of the cache
    key, so that a changed archive is unpacked again.
    """
    with opened_archive(archive) as opened:
        if f"{split}_images.npy" not in opened.namelist():
            return None
        with opened.open(f"{split}_images.npy") as array:
            shape = images_shape(array, archive)
            if (size := math.prod(shape)) > shutil.disk_usage(folder := tempfile.gettempdir()).free:
                raise LookalikeError(
                    f"Unpacking {archive} needs {size / 1e9:.1f} GB of free space in {folder}. "
                    "Free some space there, or set TMPDIR to another folder."
                )
            images = _UnpackedImages(shape, temporary_copy(array))
            if images.file.seek(0, io.SEEK_END) != size:
                raise ValueError(f"{split}_images is not as long as its header says")
            return images


@contextmanager
def opened_archive(archive: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(archive) as opened:
            yield opened
    except (OSError, EOFError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        stop_if_passing(error, archive)
        raise LookalikeError(f"Cannot read the archive {archive} ({error}). Download or save it again.") from error


def array_header(array: IO[bytes], archive: Path) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Read the header of an `.npy` file, and leave the stream at the first value.

    Return the array's shape, whether it is in Fortran order, and its dtype.
    """
    formats = np.lib.format
    read = formats.read_array_header_1_0 if formats.read_magic(array) == (1, 0) else formats.read_array_header_2_0
    shape, is_fortran_order, dtype = read(array)
    if shape and shape[0] > MOST_ARCHIVE_ROWS:
        excess = f"has {shape[0]:,} rows according to its header, and the limit for one array is {MOST_ARCHIVE_ROWS:,}"
        raise PastLimit(archive, excess, "If it is damaged, download or save it again.")
    return shape, is_fortran_order, dtype


def images_shape(array: IO[bytes], archive: Path) -> tuple[int, ...]:
    """Read and check the header of an `.npy` file of images, and leave the stream at the first pixel.

    Return the shape as (N, H, W, C) for images, or as (N, D, H, W, 1) for volumes.
    """
    shape, is_fortran_order, dtype = array_header(array, archive)
    is_volume = len(shape) == 4 and min(shape[1:]) > _MOST_CHANNELS
    full_shape = (*shape, 1) if len(shape) == 3 or is_volume else shape
    is_image = (
        len(full_shape) == 4 and full_shape[3] in (1, 3) and 0 not in full_shape[1:] and full_shape[1] not in (1, 3)
    )
    if not (is_image or is_volume) or max(full_shape[1:]) > _LONGEST_SIDE:
        raise LookalikeError(
            f"{archive} has images of shape {shape}. They must be (N, H, W), (N, H, W, 3) or volumes (N, D, H, W), "
            f"of up to {_LONGEST_SIDE:,} pixels a side."
        )
    if dtype != np.uint8 or is_fortran_order:
        raise LookalikeError(
            f"{archive} must hold its images as uint8 in C order, as MedMNIST does. "
            "Convert the arrays, and save the archive again."
        )
    return full_shape
