"""Images inside a NumPy archive, as MedMNIST has them. Each gets a path below the file, such as `a.npz/train_00017`."""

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

_MEMBER = re.compile(r"(train|val|test)_(\d+)")
_OPEN_ARRAYS, _LONGEST_SIDE, _MOST_CHANNELS = 6, 4096, 4
_reading = threading.Lock()


def is_archive(path: Path) -> bool:
    return path.suffix.lower() == ".npz" and path.is_file()


def is_member(path: Path) -> bool:
    return bool(_MEMBER.fullmatch(path.name)) and is_archive(path.parent)


def member_path(archive: Path, split: str, row: int) -> Path:
    return archive / f"{split}_{row:05d}"


def file_of(image: Path) -> Path:
    """The file that holds an image: its own, its archive or its slide."""
    return image.parent if is_member(image) or is_tile(image) else image


def member_pixels(path: Path) -> np.ndarray | None:
    """(H, W, C), or a volume's (D, H, W, 1). None if the archive has no such image."""
    (split, row), status = path.name.split("_"), path.parent.stat()
    with _reading:
        images = _inflated(path.parent, split, (status.st_size, status.st_mtime_ns, status.st_ctime_ns))
        if images is None or int(row) >= images.shape[0]:
            return None
        images.file.seek(int(row) * (size := math.prod(images.shape[1:])))
        return np.frombuffer(images.file.read(size), np.uint8).reshape(images.shape[1:])


def member_content(path: Path) -> bytes | None:
    """As a Netpbm file, whose bytes depend on the pixels alone. A volume's slices lie one below the other."""
    if (pixels := member_pixels(path)) is None:
        return None
    *heights, width, channels = pixels.shape
    return b"P%d %d %d 255\n" % (5 if channels == 1 else 6, width, math.prod(heights)) + pixels.tobytes()


@dataclass(frozen=True)
class _Images:
    shape: tuple[int, ...]
    file: IO[bytes]

    def __del__(self) -> None:
        self.file.close()


@lru_cache(_OPEN_ARRAYS)
def _inflated(archive: Path, split: str, stamp: tuple[int, ...]) -> _Images | None:
    """A compressed array can be read only from its start, and may not fit in memory. So it goes to a nameless file."""
    with opened_archive(archive) as opened:
        if f"{split}_images.npy" not in opened.namelist():
            return None
        with opened.open(f"{split}_images.npy") as array:
            shape = images_shape(array, archive)
            if (size := math.prod(shape)) > shutil.disk_usage(folder := tempfile.gettempdir()).free:
                raise LookalikeError(
                    f"Reading {archive} takes {size / 1e9:.1f} GB in {folder}. Free some, or set TMPDIR."
                )
            images = _Images(shape, temporary_copy(array))
            if images.file.seek(0, io.SEEK_END) != size:
                raise ValueError(f"{split}_images is not as long as its shape says")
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
    """The shape of an `.npy` file, whether it is in Fortran order, and its type. The values come next."""
    formats = np.lib.format
    read = formats.read_array_header_1_0 if formats.read_magic(array) == (1, 0) else formats.read_array_header_2_0
    shape, is_transposed, dtype = read(array)
    if shape and shape[0] > MOST_ARCHIVE_ROWS:
        excess = f"claims {shape[0]:,} rows, and the limit for one array is {MOST_ARCHIVE_ROWS:,}"
        raise PastLimit(archive, excess, "If it is damaged, download or save it again.")
    return shape, is_transposed, dtype


def images_shape(array: IO[bytes], archive: Path) -> tuple[int, ...]:
    """(N, H, W, C) or (N, D, H, W, 1), from the header of an `.npy` file. The pixels come next."""
    shape, is_transposed, dtype = array_header(array, archive)
    is_volume = len(shape) == 4 and min(shape[1:]) > _MOST_CHANNELS
    full = (*shape, 1) if len(shape) == 3 or is_volume else shape
    is_image = len(full) == 4 and full[3] in (1, 3) and 0 not in full[1:] and full[1] not in (1, 3)
    if not (is_image or is_volume) or max(full[1:]) > _LONGEST_SIDE:
        raise LookalikeError(
            f"{archive} has images of shape {shape}. They must be (N, H, W), (N, H, W, 3) or volumes (N, D, H, W), "
            f"of up to {_LONGEST_SIDE:,} pixels a side."
        )
    if dtype != np.uint8 or is_transposed:
        raise LookalikeError(f"{archive} must hold its images as uint8 in C order, as MedMNIST does. Save them so.")
    return full
