"""JPEG 2000 (ITU-T T.800) and its high-throughput form, as files and as the frames of DICOM files.

OpenJPEG reads the depth, the colour space and the pixels. This module looks up only what OpenJPEG does not report:
the size, before any memory is allocated for it; the colour transform; and missing tiles, which it would leave blank.
"""

import math
import re
import struct
from collections import Counter
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np
from PIL import Image

from lookalike.io.faults import budget, check_size
from lookalike.io.formats.pillow import open_header
from lookalike.io.raster import Raster, Refused, Unsupported, bands_of, size_of

SIGNATURE = rb"\xff\x4f\xff\x51|\0\0\0\x0cjP  "
_START, _TILE_PART, _END = b"\xff\x4f\xff\x51", b"\xff\x90\0\x0a", b"\xff\xd9"
# A coding style segment (T.800 A.6.1), up to its flag for the colour transform.
_CODING_STYLE = re.compile(rb"\xff\x52\0[\x0c-\x2d][\0-\x1f][\0-\x04]..(.)", re.DOTALL)


@dataclass(frozen=True)
class Header:
    size: tuple[int, int]
    components: int
    bits: int
    is_signed: bool
    is_subsampled: bool
    is_cmyk: bool
    decodes_to_rgb: bool
    """Whether the decoder converts the stored components from YCbCr to RGB."""
    tiles: int


def read(stream: BinaryIO) -> Raster | Image.Image:
    header = read_header(content := stream.read())
    if header.is_cmyk:
        _with_all_tiles(content, header)
        return open_header(stream, "JPEG2000")
    values, is_deep = decode(content, header), header.bits > 8 or header.is_signed
    # With a palette, the header describes the indices, and the decoder returns the colours.
    white = 2**header.bits - 1 if np.atleast_3d(values).shape[2] == header.components else np.iinfo(values.dtype).max
    kind = f"JPEG2000, {header.bits} bits" if is_deep else "JPEG2000"
    return Raster(kind, size_of(values), bands_of(values), white=None if is_deep else white)


def read_header(content: bytes) -> Header:
    """Describe the image without decoding it, and refuse it if it is too large."""
    from openjpeg import get_parameters

    start = _codestream_start(content)
    *sizes, components = struct.unpack_from(">8IH", content, start + 8)
    right, bottom, left, top, tile_width, tile_height, tile_left, tile_top = sizes
    check_size(right - left, bottom - top)
    if components > 4:
        raise Refused(f"it has {components} channels, and is neither grey nor RGB")
    parameters, style = get_parameters(content), _CODING_STYLE.search(content, start)
    sampling = content[start + 42 : start + 42 + 3 * components]
    is_subsampled = len(set(zip(sampling[1::3], sampling[2::3], strict=True))) > 1
    return Header(
        (right - left, bottom - top),
        components,
        bits=int(parameters["precision"]),
        is_signed=bool(parameters["is_signed"]),
        is_subsampled=is_subsampled,
        is_cmyk=parameters["colourspace"] in ("CMYK", "CYMK"),  # The library documents one and returns the other.
        decodes_to_rgb=bool(style and style[1] != b"\0") or is_subsampled or parameters["colourspace"] == "YUV",
        tiles=math.ceil((right - tile_left) / tile_width) * math.ceil((bottom - tile_top) / tile_height),
    )


def decode(content: bytes, header: Header) -> np.ndarray:
    """Return the values with the shape (H, W) or (H, W, C)."""
    import openjpeg
    from imagecodecs import jpeg2k_decode

    content = _with_all_tiles(content, header)
    budget.reserve(*header.size)
    try:
        # imagecodecs needs less memory, but does not decode subsampled components.
        return openjpeg.decode(content) if header.is_subsampled else jpeg2k_decode(content, planar=False)
    except NotImplementedError as error:
        raise Unsupported(f"JPEG 2000: {error}") from error


def _codestream_start(content: bytes) -> int:
    """Skip the boxes with which a JP2 file begins. A bare codestream has none."""
    at = 0
    while not content.startswith(_START, at):
        length, kind, long_length = struct.unpack_from(">I4sQ", content, at)
        head, length = (16, long_length) if length == 1 else (8, length)
        at += head if kind == b"jp2c" else max(head, length)
    return at


def _with_all_tiles(content: bytes, header: Header) -> bytes:
    """Refuse a codestream that lacks any part of a tile. If it lacks only its end marker, add the marker."""
    found, announced = Counter[int](), Counter[int]()
    at = content.index(_TILE_PART, _codestream_start(content))
    while content.startswith(_TILE_PART, at):
        tile, length, _, parts = struct.unpack_from(">HIBB", content, at + 4)
        found[tile] += 1
        announced[tile] = max(parts, announced[tile])
        # The last part may state no length, and then runs up to the end marker.
        at = at + length if length else content.index(_END, at)
    has_end = content.startswith(_END, at)
    if not (has_end or 0 <= len(content) - at < len(_END)) or len(found) < header.tiles or announced - found:
        raise Refused("damaged or truncated: its JPEG 2000 data end before the image does")
    return content if has_end else content[:at] + _END
