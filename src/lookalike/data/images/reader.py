"""The one image reader."""

import io
import logging
import math
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import BinaryIO

from PIL import ExifTags, Image, UnidentifiedImageError

from lookalike.data.images.archives import is_member, member_content
from lookalike.data.images.faults import stop_if_passing
from lookalike.data.images.formats import DICOM_MARK_ENDS, FORMATS, is_dicom, jpeg, open_picture, tiff_pages
from lookalike.data.images.limits import TOO_LARGE, budget
from lookalike.data.images.raster import Raster, Size, joined, on_white, rows_in_a_band
from lookalike.data.images.slides import SLIDE_SUFFIXES, is_tile, tile_content
from lookalike.data.images.tones import Refused, Window, in_each_window
from lookalike.errors import LookalikeError

READER_VERSION = 3
"""Raise this whenever a file's pixels are read differently, so that caches and galleries drop what was made of the old
pixels. Release 0.1.0 had version 1, and release 0.2.0 had version 2."""
PICTURE_SUFFIXES = frozenset(suffix for one in FORMATS for suffix in one.suffixes.split())
IMAGE_SUFFIXES = PICTURE_SUFFIXES | {".dcm", ".dicom", ".dic", ".ima"}
VOLUME_SUFFIXES = (".nii", ".nii.gz")
# A JPEG is decoded this much larger than needed, so that resizing still has something to average.
_DRAFT_MARGIN = 1.25
_UNKNOWN_FORMAT = "unsupported format: not a JPEG, PNG, TIFF, DICOM or other known kind of image"

# Our own limit is lower than Pillow's, and gives an error in place of this warning.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning, module="PIL")
logging.getLogger("tifffile").addHandler(logging.NullHandler())

Source = bytes | Path
"""A file's content; or its path, and then no more of it is held in memory than is needed."""


class UnreadableImage(LookalikeError):
    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f"Cannot read the image {path}: {reason}.")
        self.reason = reason


@dataclass(frozen=True)
class Decoded:
    image: Image.Image
    """Upright and RGB."""
    size: Size
    """The whole image's, which `image` may fall short of."""
    format: str
    derived: str = ""
    """For a segmentation or the like, why a data set passes it over. Asked for by its name, it is still read."""

    def serves(self, scale: Callable[[Size], float]) -> bool:
        """Whether `decode` gives these very pixels for `scale`, which is no smaller than the one it was given."""
        share, sides = _DRAFT_MARGIN * scale(self.size), zip(self.size, self.image.size, strict=True)
        return self.image.size == self.size or all(share * whole <= drafted - 1 for whole, drafted in sides)


def read_whole(path: Path, window: Window | None) -> Image.Image:
    return decode(path, path, window).image


@contextmanager
def opened(source: Source) -> Iterator[BinaryIO]:
    if isinstance(source, bytes):
        yield io.BytesIO(source)
        return
    if is_tile(source):
        with reading(source):
            tile = tile_content(source)
        yield io.BytesIO(tile)
        return
    if is_member(source):
        if (content := member_content(source)) is None:
            raise UnreadableImage(source, "its archive has no such image")
        yield io.BytesIO(content)
        return
    try:
        with source.open("rb") as stream:
            yield stream if stream.seekable() else io.BytesIO(stream.read())
    except OSError as error:
        stop_if_passing(error, source)
        raise UnreadableImage(source, str(error.strerror).lower()) from error


def decode(source: Source, path: Path, window: Window | None, scale: Callable[[Size], float] | None = None) -> Decoded:
    """`scale` says how far the caller will shrink an image of that size. A JPEG is then not decoded in full."""
    with opened(source) as stream:
        decoded = decode_stream(stream, path, window, scale)
    return replace(decoded, format="NumPy array" if is_member(path) else "tile" if is_tile(path) else decoded.format)


def decode_stream(
    stream: BinaryIO, path: Path, window: Window | None, scale: Callable[[Size], float] | None
) -> Decoded:
    if window and len(window) > 2:
        once = cache(lambda one: decode_stream(stream, path, one, scale))
        return replace(once(window[:2]), image=in_each_window(lambda one: once(one).image, window))
    with reading(path):
        stream.seek(0)
        start = stream.read(DICOM_MARK_ENDS)
        # A MIRAX file is a JPEG of the whole glass, label included. The scan lies in a folder beside it.
        if path.suffix.lower() in SLIDE_SUFFIXES and not re.match(tiff_pages.SIGNATURE, start):
            raise Refused(tiff_pages.WHOLE_SLIDE)
        if is_dicom(start):
            from lookalike.data.images.dicom import read_dicom

            found: Raster | Image.Image = read_dicom(stream, window)
        else:
            found = open_picture(stream)
        if not isinstance(found, Raster):
            return _decode_plain(found, stream, scale)
        image, kind, derived = found.shown(window), found.format, found.derived
        del found  # Its values go before a grey image grows to four times its size.
        return Decoded(on_white(image), image.size, kind, derived)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Damage shows only as a file is used, and each decoder has its own kinds of error for it."""
    try:
        with budget.decoding():
            yield
    except LookalikeError:
        raise
    except Refused as error:
        stop_if_passing(error, path)
        raise UnreadableImage(path, str(error)) from error
    except Image.DecompressionBombError as error:
        raise UnreadableImage(path, TOO_LARGE) from error
    except UnidentifiedImageError as error:
        raise UnreadableImage(path, _UNKNOWN_FORMAT) from error
    except Exception as error:
        stop_if_passing(error, path)
        cause = " ".join(str(error).split())[:200]
        is_sound = isinstance(error, NotImplementedError) or cause.lower().startswith("unsupported")
        raise UnreadableImage(path, f"{'unsupported' if is_sound else 'damaged or truncated'}: {cause}") from error


def _decode_plain(image: Image.Image, stream: BinaryIO, scale: Callable[[Size], float] | None) -> Decoded:
    size, kind = image.size, "JPEG" if image.format == "MPO" else str(image.format)
    if scale:
        share = min(1, _DRAFT_MARGIN * scale(size))
        image.draft(None, (math.ceil(share * image.width), math.ceil(share * image.height)))
    budget.reserve(*(drafted := image.size))
    image.load()  # This turns a TIFF. Pillow's `exif_transpose` would fail on any mistyped tag.
    if kind == "JPEG":
        jpeg.check_not_filled(image, stream)
    image = upright_rgb(image)
    return Decoded(image, size if image.size == drafted else size[::-1], kind)


def upright_rgb(image: Image.Image) -> Image.Image:
    """A new image, so that none of the file's tags travels with a preview."""
    orientation, rows = image.getexif().get(ExifTags.Base.Orientation, 1), rows_in_a_band(image.width)
    if orientation == 1 and not image.has_transparency_data:
        image = image.convert("RGB")
        image.info = {}
        return image
    boxes = ((0, top, image.width, min(top + rows, image.height)) for top in range(0, image.height, rows))
    return joined((on_white(image.crop(box)) for box in boxes), image.size, orientation)
