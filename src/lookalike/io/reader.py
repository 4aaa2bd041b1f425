"""The image reader, which turns a file, its bytes, a PIL image or an array into upright RGB pixels."""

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
from lookalike.io.slides import SLIDE_SUFFIXES, TileStream, is_tile
from lookalike.io.video import NOT_A_VIDEO, VIDEO_SUFFIXES, Video, container_of, frame_content, is_frame_path

READER_VERSION = 3
"""Increase this number whenever a change makes any file decode to different pixels.

Caches and galleries then discard what they computed from the old pixels. Release 0.1.0 had version 1, and release 0.2.0
had version 2.
"""
PICTURE_SUFFIXES = frozenset(suffix for file_format in FORMATS for suffix in file_format.suffixes.split())
IMAGE_SUFFIXES = PICTURE_SUFFIXES | {".dcm", ".dicom", ".dic", ".ima"}
VOLUME_SUFFIXES = (".nii", ".nii.gz", ".nrrd", ".nhdr", ".mha", ".mhd")
# A JPEG is decoded this much larger than needed, so that resizing still has something to average.
_DRAFT_MARGIN = 1.25
_UNKNOWN_FORMAT = "unsupported format: not a JPEG, PNG, TIFF, DICOM or other known kind of image"

# lookalike has its own limit on image size, which is lower than Pillow's and gives an error instead of this warning.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning, module="PIL")
logging.getLogger("tifffile").addHandler(logging.NullHandler())

Source = bytes | Path
"""An image file, given as its bytes or as its path. With a path, only the needed parts are read into memory."""

ANIMATIONS = ("GIF", "PNG", "WEBP", "AVIF")
"""The Pillow formats in which extra pictures are frames. In MPO, ICO and PSD files they are views, sizes or layers."""
_DEEP_MODES = ("I", "F")
# A float array within these ranges is taken to run from 0 to 1, since resampling can overshoot black and white. The
# range for grey is tighter, because grey values outside it may be measurements.
_UNIT_RANGE_OF_GREY, _UNIT_RANGE_OF_COLOUR, _DARKEST_WHITE = (-0.02, 1.02), (-0.1, 1.3), 8


class UnreadableImage(LookalikeError):
    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f"Cannot read the image {path}: {reason}.")
        self.reason = reason


@dataclass(frozen=True)
class Decoded:
    """A decoded image, with its original size and the name of its file format."""

    image: Image.Image
    """The upright RGB image."""
    size: Size
    """The full width and height of the image. `image` is smaller if a JPEG was decoded at a reduced scale."""
    format: str
    derived: str = ""
    """For a derived object such as a DICOM segmentation, the reason why data sets skip it. Otherwise it is empty.

    Such a file is still read if the user names it directly.
    """

    def serves(self, scale: Callable[[Size], float]) -> bool:
        """Return whether decoding the file for `scale` would give these same pixels, so that they can be reused.

        `scale` must be at least the scale for which this image was decoded.
        """
        share, sides = _DRAFT_MARGIN * scale(self.size), zip(self.size, self.image.size, strict=True)
        return self.image.size == self.size or all(share * whole <= drafted - 1 for whole, drafted in sides)


def read_whole(path: Path, window: Window | None) -> Image.Image:
    """Read an image file at its full size, as an upright RGB image."""
    return decode(path, path, window).image


@contextmanager
def opened(source: Source) -> Iterator[BinaryIO]:
    """Open a file, its bytes, a slide's tile, a video's frame or an archive's image as a seekable stream."""
    if isinstance(source, bytes):
        yield io.BytesIO(source)
        return
    if is_tile(source) or is_frame_path(source):
        with reading(source):
            pixels = TileStream(source) if is_tile(source) else io.BytesIO(frame_content(source))
        yield pixels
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
    """Decode an image file or its bytes. `path` names the image in errors.

    Given the image's size, `scale` returns the factor by which the caller will shrink it. A JPEG is then decoded at a
    reduced size, which is faster.
    """
    with opened(source) as stream:
        decoded = decode_stream(stream, path, window, scale)
    kinds = {"NumPy array": is_member, "video frame": is_frame_path}
    return replace(decoded, format=next((name for name, is_kind in kinds.items() if is_kind(path)), decoded.format))


def decode_stream(
    stream: BinaryIO, path: Path, window: Window | None, scale: Callable[[Size], float] | None
) -> Decoded:
    """Decode an image from an open stream. The other arguments are as for `decode`."""
    if isinstance(stream, TileStream):
        return Decoded(tile := stream.image(), tile.size, "tile")
    if window and len(window) > 2:
        decode_in = cache(lambda single_window: decode_stream(stream, path, single_window, scale))
        return replace(
            decode_in(window[:2]), image=in_each_window(lambda single_window: decode_in(single_window).image, window)
        )
    with reading(path):
        stream.seek(0)
        start = stream.read(DICOM_MARK_ENDS)
        # A MIRAX file is a JPEG of the whole glass slide, including its label, and must not be read as an image. The
        # scan itself lies in a folder beside that file.
        if path.suffix.lower() in SLIDE_SUFFIXES and not re.match(tiff.SIGNATURE, start):
            raise Refused(tiff.WHOLE_SLIDE)
        if container_of(start):
            cover = Video(stream).cover()
            return Decoded(cover, cover.size, "video")
        if is_dicom(start):
            from lookalike.io.dicom import read_dicom

            stored: Raster | Image.Image = read_dicom(stream, window)
        elif start and path.suffix.lower() in VIDEO_SUFFIXES:
            raise Refused(NOT_A_VIDEO)
        else:
            stored = open_picture(stream)
        if not isinstance(stored, Raster):
            return _decode_with_pillow(stored, stream, scale)
        image, format_name, derived = stored.shown(window), stored.format, stored.derived
        del stored  # Free the stored values first, since a grey image takes four times the memory as RGB.
        return Decoded(on_white(image), image.size, format_name, derived)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn any decoder's error in this block into `UnreadableImage`, and release reserved pixels when the block ends.

    Damage shows only while a file is being read, and each decoder raises different errors for it.
    """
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
        cause = " ".join(re.sub(r"\(\d+ bytes not processed\)", "", str(error)).split())[:200]
        is_intact = isinstance(error, NotImplementedError) or cause.lower().startswith("unsupported")
        raise UnreadableImage(path, f"{'unsupported' if is_intact else 'damaged or truncated'}: {cause}") from error


def _decode_with_pillow(image: Image.Image, stream: BinaryIO, scale: Callable[[Size], float] | None) -> Decoded:
    size, format_name = image.size, "JPEG" if image.format == "MPO" else str(image.format)
    if scale:
        share = min(1, _DRAFT_MARGIN * scale(size))
        image.draft(None, (math.ceil(share * image.width), math.ceil(share * image.height)))
    budget.reserve(*(drafted := image.size))
    image.load()  # This also turns a TIFF upright. Pillow's `exif_transpose` would fail on any mistyped tag.
    if format_name == "JPEG":
        jpeg.check_not_filled(image, stream)
    image = upright_rgb(image)
    return Decoded(image, size if image.size == drafted else size[::-1], format_name)


def upright_rgb(image: Image.Image) -> Image.Image:
    """Return an upright RGB copy of a PIL image. The copy has no metadata, so a preview cannot reveal any."""
    orientation, rows = image.getexif().get(ExifTags.Base.Orientation, 1), rows_in_a_band(image.width)
    if orientation == 1 and not image.has_transparency_data:
        image = image.convert("RGB")
        image.info = {}
        return image
    boxes = ((0, top, image.width, min(top + rows, image.height)) for top in range(0, image.height, rows))
    return joined((on_white(image.crop(box)) for box in boxes), image.size, orientation)


@dataclass(frozen=True, repr=False)
class HeldImage:
    """An image that a Python caller gave in memory instead of as a path. `name` stands for it in messages."""

    name: str
    content: bytes | Image.Image | np.ndarray
    """The bytes of an image file, a PIL image, or an array of shape (H, W, C)."""

    def __repr__(self) -> str:
        return self.name


AnyImage = Path | HeldImage


def held_image(name: str, image: Image.Image) -> HeldImage:
    """Wrap a caller's PIL image as a `HeldImage`.

    A multi-page TIFF is held as the bytes of its file, because only the file's tags tell frames from pyramid levels or
    a slide's label.
    """
    with reading(Path(name)):
        if image.format == "TIFF" and getattr(image, "is_animated", False) and not image.tell():
            file = image.fp or image._fp  # type: ignore[attr-defined]
            file.seek(0)
            return HeldImage(name, file.read())
        image.load()  # Load it now, because threads must not share its open file.
    return HeldImage(name, image)


def whole_image(image: AnyImage, window: Window | None) -> Image.Image:
    """Return a file or an image in memory at its full size, as an upright RGB image."""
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
    """Infer the value that means white in a caller's array, which is 1 or 255.

    Return None for any other range. Such an array is scaled by a window or by its range, as a 16-bit file is.
    """
    if values.dtype == np.uint8:
        return 255
    if not np.isfinite(values).all():
        raise Refused("it holds NaN or infinite values")
    low, high, is_colour, is_float = values.min(), values.max(), values.shape[2] > 2, values.dtype.kind == "f"
    darkest, brightest = _UNIT_RANGE_OF_COLOUR if is_colour else _UNIT_RANGE_OF_GREY
    if is_float and low >= darkest and high <= brightest:
        return 1
    if is_colour and (low < 0 or (is_float and high < _DARKEST_WHITE and (values % 1).any())):
        raise Refused(
            f"its colours run from {low:.2f} to {high:.2f}, as if normalised. Give values from 0 to 1, or from 0 to 255"
        )
    has_deep_type = not is_float and values.dtype.itemsize == 2
    return 255 if low >= 0 and high <= 255 and not has_deep_type and (is_colour or not (values % 1).any()) else None
