"""Reading the formats that need nothing but Pillow, and helpers for the readers of the other formats."""

from collections.abc import Callable
from typing import BinaryIO, NoReturn

import numpy as np
from PIL import ExifTags, Image

from lookalike.data.images.limits import budget, check_size
from lookalike.data.images.raster import Raster, bands_of
from lookalike.data.images.tones import Unsupported


def open_header(stream: BinaryIO, *formats: str) -> Image.Image:
    """Open the file as one of `formats` without decoding its pixels, and refuse it if it is too large."""
    image = Image.open(stream, formats=formats)
    check_size(*image.size)
    return image


def read(stream: BinaryIO, *formats: str) -> Raster | Image.Image:
    image = open_header(stream, *formats)
    if not image.mode.startswith(("I", "F")):
        return image
    budget.reserve(*image.size)
    # Converting these modes to RGB would clip them.
    return Raster(f"{image.format}, {'float' if image.mode == 'F' else 'deep'}", image.size, bands_of(np.array(image)))


def orientation_in(exif: bytes) -> int:
    """Return the EXIF orientation, from 1 to 8. The default, 1, means upright."""
    tags = Image.Exif()
    tags.load(exif)
    return tags.get(ExifTags.Base.Orientation, 1)


def refusal(description: str) -> Callable[[BinaryIO], NoReturn]:
    """Return a reader that refuses every file. It is for files that Pillow would open with wrong values."""

    def refuse(stream: BinaryIO) -> NoReturn:
        raise Unsupported(f"format: {description}")

    return refuse
