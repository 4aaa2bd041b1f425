"""Each file's size, format and thumbnail. They do not depend on a model's image size."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from lookalike.data.cache.records import FileRecords, Product
from lookalike.data.images.reader import Decoded, Size
from lookalike.data.images.tones import Window
from lookalike.storage.cache import Cache

SIDE, COLOUR_SIDE, FINE_SIDE = 32, 4, 128
"""The sides of the grey thumbnail, the colour thumbnail, and the larger thumbnail that confirms a duplicate."""
_DECODED_SIDE = 4 * SIDE

FineThumbnails = Callable[[int], Sequence[Image.Image]]
"""Gives a row's larger grey thumbnails: one for an image, and several for a case."""


@dataclass(frozen=True)
class Thumbnails:
    grey: np.ndarray
    """uint8 (N, SIDE, SIDE)."""
    colours: np.ndarray
    """uint8 (N, COLOUR_SIDE, COLOUR_SIDE, 3)."""
    read_fine: Callable[[list[int]], FineThumbnails]
    """Prepares the larger thumbnails of some rows. Few images need them, so they are made on demand."""
    further: tuple[np.ndarray, ...] = ()
    """For cases, more of their images like `grey`, since two patients are often alike in one."""


def thumbnail_records(paths: Sequence[Path], window: Window | None, cache: Cache) -> FileRecords:
    """A record's content is the thumbnail, then the format's name."""
    return FileRecords(paths, Product("survey", SIDE, window, lambda size: _DECODED_SIDE / min(size), _describe), cache)


def thumbnail_of(image: Image.Image) -> bytes:
    small = image.resize((SIDE, SIDE), Image.Resampling.BICUBIC)
    return small.convert("L").tobytes() + small.reduce(SIDE // COLOUR_SIDE).tobytes()


def fine_thumbnail_records(paths: Sequence[Path], window: Window | None, cache: Cache) -> FileRecords:
    """A record's content is the grey pixels of `fine_thumbnail_of`."""

    def make(decoded: Decoded) -> tuple[Size, bytes]:
        thumbnail = fine_thumbnail_of(decoded.image)
        return thumbnail.size, thumbnail.tobytes()

    return FileRecords(paths, Product("survey", FINE_SIDE, window, lambda size: FINE_SIDE / min(size), make), cache)


def fine_thumbnail_of(image: Image.Image) -> Image.Image:
    """A small image is not enlarged, since its size says how much detail can be compared."""
    size = min(image.width, FINE_SIDE), min(image.height, FINE_SIDE)
    return image.convert("L").resize(size, Image.Resampling.BICUBIC)


def _describe(decoded: Decoded) -> tuple[Size, bytes]:
    if decoded.derived:
        return (0, 0), decoded.derived.encode()
    return decoded.size, thumbnail_of(decoded.image) + decoded.format.encode()
