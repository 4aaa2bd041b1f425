"""PGM and PPM. Values of more than 8 bits are read directly, because Pillow would rescale them or cut them to 8."""

import re
from typing import BinaryIO

import numpy as np
from PIL import Image, ImageFile

from lookalike.data.images.formats.pillow import open_header
from lookalike.data.images.limits import budget
from lookalike.data.images.raster import Raster, bands_of, raw_bands


def read(stream: BinaryIO) -> Raster | Image.Image:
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
