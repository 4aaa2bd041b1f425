"""Each file's size, format and thumbnail. They do not depend on a model's image size."""

from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from lookalike.data.cache.records import FileRecords, Product
from lookalike.data.checks.fine_detail import FINE_SIDE
from lookalike.data.checks.near_duplicates import COLOUR_SIDE, SIDE
from lookalike.data.images.reader import Decoded, Size
from lookalike.data.images.tones import Window
from lookalike.storage.cache import Cache

_DECODED_SIDE = 4 * SIDE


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
