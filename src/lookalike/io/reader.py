"""The one image reader: from a file, its bytes or an array to pixels."""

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

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from lookalike.errors import LookalikeError
from lookalike.io.archives import is_member, member_content
from lookalike.io.faults import TOO_LARGE, budget, stop_if_passing
from lookalike.io.formats import DICOM_MARK_ENDS, FORMATS, is_dicom, jpeg, open_picture, tiff
from lookalike.io.raster import (
    Raster,
    Refused,
    Size,
    Window,
    bands_of,
    in_each_window,
    joined,
    on_white,
    rows_in_a_band,
    size_of,
)
from lookalike.io.slides import SLIDE_SUFFIXES, is_tile, tile_content

# --- The one image reader.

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
        if path.suffix.lower() in SLIDE_SUFFIXES and not re.match(tiff.SIGNATURE, start):
            raise Refused(tiff.WHOLE_SLIDE)
        if is_dicom(start):
            from lookalike.io.dicom import read_dicom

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


# --- Images that a program holds in memory: a file's bytes, a PIL image, or an array.

ANIMATIONS = ("GIF", "PNG", "WEBP", "AVIF")
"""Pillow's formats whose further pictures are frames. Those of MPO, ICO and PSD are views, sizes and layers."""
_DEEP_MODES = ("I", "F")
# Resampling can take a tone beyond black or white. Grey values beyond that may be measurements, but colours are not.
_GREY_TONES, _COLOUR_TONES, _DARKEST_WHITE = (-0.02, 1.02), (-0.1, 1.3), 8


@dataclass(frozen=True, repr=False)
class HeldImage:
    name: str
    content: bytes | Image.Image | np.ndarray
    """An array is (H, W, C)."""

    def __repr__(self) -> str:
        return self.name


AnyImage = Path | HeldImage


def held_image(name: str, image: Image.Image) -> HeldImage:
    """A TIFF of several pages is held as its file, since only the tags tell frames from a pyramid or a label."""
    with reading(Path(name)):
        if image.format == "TIFF" and getattr(image, "is_animated", False) and not image.tell():
            file = image.fp or image._fp  # type: ignore[attr-defined]
            file.seek(0)
            return HeldImage(name, file.read())
        image.load()  # Here, since threads must not share its file.
    return HeldImage(name, image)


def whole_image(image: AnyImage, window: Window | None) -> Image.Image:
    """Upright and RGB."""
    if isinstance(image, Path):
        return read_whole(image, window)
    content, path = image.content, Path(image.name)
    if isinstance(content, bytes):
        return decode(content, path, window).image
    with reading(path):
        if isinstance(content, Image.Image) and not content.mode.startswith(_DEEP_MODES):
            return upright_rgb(content)
        values = np.atleast_3d(np.asarray(content))
        values = values.astype(np.uint8) * 255 if values.dtype == bool else values
        white = None if isinstance(content, Image.Image) else _white_of(values)
        return on_white(in_each_window(Raster("array", size_of(values), bands_of(values), white).shown, window))


def _white_of(values: np.ndarray) -> int | None:
    """None for deep values, which are shown as those of a 16-bit file are."""
    if values.dtype == np.uint8:
        return 255
    if not np.isfinite(values).all():
        raise Refused("it holds NaN or infinite values")
    low, high, is_colour, is_float = values.min(), values.max(), values.shape[2] > 2, values.dtype.kind == "f"
    darkest, brightest = _COLOUR_TONES if is_colour else _GREY_TONES
    if is_float and low >= darkest and high <= brightest:
        return 1
    if is_colour and (low < 0 or (is_float and high < _DARKEST_WHITE and (values % 1).any())):
        raise Refused(
            f"its colours run from {low:.2f} to {high:.2f}, as if normalised. Give values from 0 to 1, or from 0 to 255"
        )
    has_deep_type = not is_float and values.dtype.itemsize == 2
    return 255 if low >= 0 and high <= 255 and not has_deep_type and (is_colour or not (values % 1).any()) else None
