"""The formats that Pillow reads, and the PNG, AVIF and Netpbm files of more than 8 bits that Pillow would cut to 8."""

import logging
import re
from collections.abc import Callable
from typing import BinaryIO, NoReturn

import numpy as np
from PIL import ExifTags, Image, ImageFile, PngImagePlugin

from lookalike.io.faults import budget, check_size
from lookalike.io.raster import Raster, Unsupported, bands_of, raw_bands, size_of

# Pillow refuses a file with a text chunk or colour profile of more than 1 MB, and image editors write such files.
# Its limit on all the text of a file together, 64 MB, still holds.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY)

# Flags in the AV1 configuration box, av1C.
_HIGH_DEPTH, _TWELVE_BITS = 0x40, 0x20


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


# libpng warns about flaws in chunks that do not affect the pixels.
logging.getLogger("imagecodecs").addHandler(logging.NullHandler())


def read_png(stream: BinaryIO) -> Raster | Image.Image:
    """Open a PNG file. Pillow reads the header and 8-bit files, and libpng decodes 16-bit files at their full depth."""
    image = open_header(stream, "PNG")
    assert isinstance(image, PngImagePlugin.PngImageFile)
    if not any(";16" in str(tile.args) for tile in image.tile):
        return image
    from imagecodecs import png_decode

    size, is_animated = image.size, image.is_animated
    budget.reserve(*size)
    stream.seek(0)
    content = stream.read()
    # Pillow decodes the whole image to look for an EXIF chunk behind the pixels, so ask only if there may be one.
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1) if b"eXIf" in content else 1
    del image
    bands = bands_of(png_decode(content))
    return Raster("PNG, 16 bits", size, bands, orientation=orientation, has_more_pages=is_animated)


def read_avif(stream: BinaryIO) -> Raster | Image.Image:
    """Open an AVIF file. Pillow reads 8-bit files, and imagecodecs decodes all bits of 10-bit and 12-bit files."""
    content = stream.read()
    image = open_header(stream, "AVIF")
    flags = content[content.index(b"av1C") + 6]
    if not flags & _HIGH_DEPTH:
        return image
    from imagecodecs import avif_decode

    budget.reserve(*image.size)
    values = avif_decode(content, index=0)
    return Raster(
        f"AVIF, {12 if flags & _TWELVE_BITS else 10} bits",
        size_of(values),
        bands_of(values),
        orientation=orientation_in(image.info.get("exif", b"")),
        has_more_pages=getattr(image, "is_animated", False),
    )


def read_netpbm(stream: BinaryIO) -> Raster | Image.Image:
    """Open a PGM or PPM file. Values of more than 8 bits are read directly, since Pillow would rescale or cut them."""
    image = open_header(stream, "PPM")
    assert isinstance(image, ImageFile.ImageFile)
    codec, _, offset, arguments = image.tile[0]
    # The decoder's arguments end with the file's maximum value only if Pillow is going to rescale.
    if image.mode != "I" and not (isinstance(arguments, tuple) and arguments[-1] > 255):
        return image
    budget.reserve(*image.size)
    shape = image.height, image.width, len(image.getbands())
    if codec != "ppm_plain":
        return Raster("PPM, 16 bits", image.size, lambda: raw_bands(stream, offset, shape, np.dtype(">u2")))
    stream.seek(offset)
    values = np.fromstring(re.sub(rb"#.*", b"", stream.read()), np.uint16, sep=" ")
    return Raster("PPM, 16 bits", image.size, bands_of(values[: np.prod(shape)].reshape(shape)))
