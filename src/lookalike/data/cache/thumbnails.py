"""Each file's size, format and thumbnail. They do not depend on a model's image size."""

from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from lookalike.data.cache.records import FileRecords, Product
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


def _describe(decoded: Decoded) -> tuple[Size, bytes]:
    if decoded.derived:
        return (0, 0), decoded.derived.encode()
    return decoded.size, thumbnail_of(decoded.image) + decoded.format.encode()
