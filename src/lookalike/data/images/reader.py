"""The one image reader."""

import errno
import io
import logging
import math
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from lookalike.data.images.deep import read_deep, upright
from lookalike.data.images.tones import MAX_PIXELS, Refused, Window, check_size
from lookalike.errors import LookalikeError
from lookalike.settings import Settings, parse_settings

PICTURE_SUFFIXES = frozenset({".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".tif", ".tiff", ".bmp", ".webp"})
IMAGE_SUFFIXES = PICTURE_SUFFIXES | {".dcm", ".dicom", ".dic", ".ima"}
DICOM_MARK_ENDS = 132
_FIRST_DICOM_TAG = re.compile(rb"[\x02\x08]\0.\0|\0\x08\0", re.DOTALL)
_FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "WEBP")
# A JPEG is decoded this much larger than needed, so that resizing still has something to average.
_DRAFT_MARGIN = 1.25

# Our own limit is lower than Pillow's, and gives an error in place of this warning.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning, module="PIL")
logging.getLogger("tifffile").addHandler(logging.NullHandler())

Size = tuple[int, int]
"""Width and height."""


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


class _Arguments(Settings):
    window: Window | None


def read_image(path: str | Path, *, window: tuple[float, float] | None = None) -> np.ndarray:
    """Read an image as a viewer would show it.

    Args:
        path: A JPEG, PNG, TIFF, BMP, WebP or DICOM file.
        window: A centre and a width, such as `(40, 400)`. They replace the own window of a grey DICOM file, or the
            range of a deep grey image.

    Returns:
        uint8 (H, W, 3), upright and RGB.
    """
    return np.array(read_whole(Path(path), parse_settings(_Arguments, {"window": window}).window))


def read_whole(path: Path, window: Window | None) -> Image.Image:
    return decode(read_file(path), path, window).image


def read_file(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        # A skipped image is remembered in the cache, so a fault that may pass must not skip it.
        if error.errno in (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.EMFILE, errno.ENFILE, errno.ENOTCONN):
            raise LookalikeError(f"Cannot read {path}: {error.strerror}. Check the disk, and try again.") from error
        raise UnreadableImage(path, str(error.strerror).lower()) from error


def is_dicom(start: bytes) -> bool:
    """Old files have no mark, and open with one of the first tags of group 2 or 8."""
    return start[128:DICOM_MARK_ENDS] == b"DICM" or bool(_FIRST_DICOM_TAG.match(start))


def decode(content: bytes, path: Path, window: Window | None, scale: Callable[[Size], float] | None = None) -> Decoded:
    """`scale` says how far the caller will shrink an image of that size. A JPEG is then not decoded in full."""
    with reading(path):
        if is_dicom(content):
            from lookalike.data.images.dicom import read_dicom

            image, kind = read_dicom(content, window)
        elif deep := read_deep(content):
            image, kind = deep.shown(window), deep.format
        else:
            return _decode_plain(content, scale)
        return Decoded(_to_rgb(image), image.size, kind)


def open_plain(content: bytes) -> Image.Image:
    """Only the header is read so far."""
    image = Image.open(io.BytesIO(content), formats=_FORMATS)
    check_size(*image.size)
    return image


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Damage shows only as a file is used, and each decoder has its own kinds of error for it."""
    try:
        yield
    except (LookalikeError, MemoryError, ImportError):
        raise
    except Refused as error:
        raise UnreadableImage(path, str(error)) from error
    except Image.DecompressionBombError as error:
        raise UnreadableImage(path, f"more than {MAX_PIXELS // 10**6} megapixels") from error
    except UnidentifiedImageError as error:
        raise UnreadableImage(path, "not a JPEG, PNG, TIFF, BMP, WebP or DICOM image") from error
    except Exception as error:
        raise UnreadableImage(path, f"damaged or truncated: {' '.join(str(error).split())[:200]}") from error


def _decode_plain(content: bytes, scale: Callable[[Size], float] | None) -> Decoded:
    image = open_plain(content)
    size, kind = image.size, "JPEG" if image.format == "MPO" else str(image.format)
    if scale:
        share = min(1, _DRAFT_MARGIN * scale(size))
        image.draft(None, (math.ceil(share * image.width), math.ceil(share * image.height)))
    drafted = image.size
    image.load()  # This turns a TIFF. Pillow's `exif_transpose` would fail on any mistyped tag.
    orientation, image = image.getexif().get(ExifTags.Base.Orientation, 1), _to_rgb(image)
    if orientation != 1:
        image = Image.fromarray(upright(np.asarray(image), orientation))
    return Decoded(image, size if image.size == drafted else size[::-1], kind)


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    image.info = {}  # None of the file's tags may travel with a preview.
    return image
