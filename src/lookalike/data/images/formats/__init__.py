"""The formats of pictures. To add one, give it a row in `FORMATS`.

Pillow reads a format unless its row has a reader. That is needed for whatever Pillow would cut to 8 bits, clip, misread
or fail to open. A reader calls `budget.reserve` before it decodes, and leaves ordinary files to Pillow.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import BinaryIO

from PIL import Image, UnidentifiedImageError

from lookalike.data.images.formats import avif, jpeg, jpeg2000, netpbm, pillow, png, tiff
from lookalike.data.images.raster import Raster
from lookalike.data.images.tones import Refused


@dataclass(frozen=True)
class Format:
    name: str
    """Pillow's."""
    suffixes: str = ""
    """Without those that commonly mean something else, as .bw, .fit and .rgb do."""
    signature: bytes = b""
    """A pattern for the first bytes of the files that go to `read`."""
    read: Callable[[BinaryIO], Raster | Image.Image] | None = None


# Left out: EPS starts Ghostscript; BUFR, GRIB, HDF5, MPEG and WMF are stubs; IPTC opens a nested file of any format;
# IM is deprecated; and FLI, PCD and a few more have no suffix of their own.
FORMATS = (
    Format("JPEG", ".jpg .jpeg .jpe .jfif .mpo", rb"\xff\xd8", jpeg.read),
    Format("PNG", ".png .apng", rb"\x89PNG", png.read),
    Format("TIFF", ".tif .tiff .btf", rb"II[*+]\0|MM\0[*+]", tiff.read),
    Format("JPEG2000", ".jp2 .j2k .j2c .jpc .jpf .jpx .jph", jpeg2000.SIGNATURE, jpeg2000.read),
    Format("PPM", ".pbm .pgm .ppm .pnm .pfm", rb"P[2356]\s", netpbm.read),
    Format("AVIF", ".avif .avifs", rb"....ftyp(avi[fs]|m(if|sf)1.{4,40}avi[fs])", avif.read),
    Format("SGI", ".sgi", rb"\x01\xda[\0\x01]\x02", pillow.refusal("SGI of 16 bits")),
    Format("FITS", ".fits", rb"SIMPLE  =.{71}BITPIX  = *(-|16|32|64)", pillow.refusal("FITS of more than 8 bits")),
    Format("BMP", ".bmp"),
    Format("DIB", ".dib"),
    Format("WEBP", ".webp"),
    Format("GIF", ".gif"),
    Format("PCX", ".pcx"),
    Format("DCX", ".dcx"),
    Format("PSD", ".psd"),
    Format("QOI", ".qoi"),
    Format("SUN", ".ras"),
    Format("DDS", ".dds", rb"DDS .{80}DX10.{40}[\x5f\x60]", pillow.refusal("DDS with floats")),
    Format("BLP", ".blp"),
    Format("ICO", ".ico"),
    Format("ICNS", ".icns"),
    Format("MSP"),
    Format("PIXAR", ".pxr"),
    Format("XBM", ".xbm"),
    Format("XPM", ".xpm"),
    # It has no signature, so it is tried last.
    Format("TGA", ".tga"),
)
_SIGNATURE_ENDS = 132


def open_picture(stream: BinaryIO) -> Raster | Image.Image:
    """Its values; or an image of 8 bits, which Pillow may not have decoded yet."""
    stream.seek(0)
    start = stream.read(_SIGNATURE_ENDS)
    if not start:
        raise Refused("the file is empty")
    stream.seek(0)
    for one in FORMATS:
        if one.read and re.match(one.signature, start, re.DOTALL):
            try:
                return one.read(stream)
            except UnidentifiedImageError as error:
                raise ValueError(f"its {one.name} header is invalid") from error
    return pillow.read(stream, *(one.name for one in FORMATS))
