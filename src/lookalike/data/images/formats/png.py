"""PNG. Pillow reads the header and ordinary files. libpng decodes files of 16 bits, which Pillow would cut to 8."""

import logging
from typing import BinaryIO

from PIL import ExifTags, Image, PngImagePlugin

from lookalike.data.images.formats.pillow import open_header
from lookalike.data.images.limits import budget
from lookalike.data.images.raster import Raster, bands_of

# Pillow refuses a file with a text chunk or colour profile of more than 1 MB, and image editors write such files.
# Its limit on all the text of a file together, 64 MB, still holds.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY)
# libpng warns about flaws in chunks that do not affect the pixels.
logging.getLogger("imagecodecs").addHandler(logging.NullHandler())


def read(stream: BinaryIO) -> Raster | Image.Image:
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
