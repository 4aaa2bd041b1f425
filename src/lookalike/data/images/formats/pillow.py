"""What Pillow reads by itself."""

from collections.abc import Callable
from typing import BinaryIO, NoReturn

import numpy as np
from PIL import ExifTags, Image

from lookalike.data.images.limits import budget, check_size
from lookalike.data.images.raster import Raster, bands_of
from lookalike.data.images.tones import Unsupported


def open_header(stream: BinaryIO, *formats: str) -> Image.Image:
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
    tags = Image.Exif()
    tags.load(exif)
    return tags.get(ExifTags.Base.Orientation, 1)


def refusal(what: str) -> Callable[[BinaryIO], NoReturn]:
    """A reader for files that Pillow opens, but not with their true values."""

    def refuse(stream: BinaryIO) -> NoReturn:
        raise Unsupported(f"format: {what}")

    return refuse
