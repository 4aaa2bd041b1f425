"""The image file formats other than DICOM. To add a format, give it a row in `FORMATS`.

Pillow reads a format unless its row names a reader. A format needs a reader if Pillow would cut its values to 8 bits,
clip them, misread them or fail to open the file. A reader calls `budget.reserve` before it decodes, and leaves
ordinary files to Pillow.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import BinaryIO

from PIL import Image, UnidentifiedImageError

from lookalike.io.formats import jpeg, jpeg2000, pillow, tiff
from lookalike.io.raster import Raster, Refused

DICOM_MARK_ENDS = 132
"""The number of bytes to read in order to see DICOM's `DICM` marker, which follows a preamble of 128 bytes.

Every other format's signature is shorter.
"""
# This matches the first tag of a DICOM file without a preamble. A TGA file with an id of 2 or 8 bytes starts the same
# way, but has zeros where a DICOM tag has its length.
_FIRST_DICOM_TAG = re.compile(rb"[\x02\x08]\0(?![\x02\x03\x0a\x0b]\0{5}).\0|\0\x08\0", re.DOTALL)


@dataclass(frozen=True)
class Format:
    name: str
    """Pillow's name for the format."""
    suffixes: str = ""
    """The format's file suffixes, separated by spaces. Suffixes such as .bw, .fit and .rgb are left out, because they
    commonly mean something else."""
    signature: bytes = b""
    """A regular expression for the format's first bytes. Files that match it are passed to `read`."""
    read: Callable[[BinaryIO], Raster | Image.Image] | None = None


# Some of Pillow's formats are left out. EPS starts Ghostscript. BUFR, GRIB, HDF5, MPEG and WMF have no decoder. IPTC
# opens a nested file of any format. IM is deprecated. FLI, PCD and a few more share their suffixes with other files.
FORMATS = (
    Format("JPEG", ".jpg .jpeg .jpe .jfif .mpo", rb"\xff\xd8", jpeg.read),
    Format("PNG", ".png .apng", rb"\x89PNG", pillow.read_png),
    Format("TIFF", ".tif .tiff .btf", tiff.SIGNATURE, tiff.read),
    Format("JPEG2000", ".jp2 .j2k .j2c .jpc .jpf .jpx .jph", jpeg2000.SIGNATURE, jpeg2000.read),
    Format("PPM", ".pbm .pgm .ppm .pnm .pfm", rb"P[2356]\s", pillow.read_netpbm),
    Format("AVIF", ".avif .avifs", rb"....ftyp(avi[fs]|m(if|sf)1.{4,40}avi[fs])", pillow.read_avif),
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
    # TGA has no signature, so it is tried last.
    Format("TGA", ".tga"),
)


def is_dicom(start: bytes) -> bool:
    """Return whether a file's first bytes are DICOM. Old files lack the `DICM` marker, and start with a tag of group 2
    or 8."""
    return start[128:DICOM_MARK_ENDS] == b"DICM" or bool(_FIRST_DICOM_TAG.match(start))


def open_picture(stream: BinaryIO) -> Raster | Image.Image:
    """Return the file's values as a `Raster`, or else an 8-bit Pillow image, which may not be decoded yet."""
    stream.seek(0)
    start = stream.read(DICOM_MARK_ENDS)
    if not start:
        raise Refused("the file is empty")
    stream.seek(0)
    for file_format in FORMATS:
        if file_format.read and re.match(file_format.signature, start, re.DOTALL):
            try:
                return file_format.read(stream)
            except UnidentifiedImageError as error:
                raise ValueError(f"its {file_format.name} header is invalid") from error
    return pillow.read(stream, *(file_format.name for file_format in FORMATS))
