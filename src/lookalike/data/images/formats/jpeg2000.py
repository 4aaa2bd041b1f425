"""JPEG 2000 (ITU-T T.800) and its high-throughput form, as files and as the frames of DICOM files."""

import math
import struct
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np
from PIL import Image

from lookalike.data.images.formats.pillow import open_header
from lookalike.data.images.limits import budget, check_size
from lookalike.data.images.raster import Raster, bands_of, size_of
from lookalike.data.images.tones import Refused, Unsupported

SIGNATURE = rb"\xff\x4f\xff\x51|\0\0\0\x0cjP  "
_START, _CODING_STYLE, _TILE_PART, _END = b"\xff\x4f", b"\xff\x52", b"\xff\x90", b"\xff\xd9"
_SYCC, _CMYK = 18, 12


@dataclass(frozen=True)
class Header:
    size: tuple[int, int]
    components: int
    bits: int
    is_signed: bool
    is_subsampled: bool
    has_transform: bool
    """Whether the coder turned RGB into YCbCr, which the decoder undoes."""
    colour_space: int | None
    """By its number in the JP2 boxes."""
    end: int
    """Where its end marker is, or belongs."""

    @property
    def decodes_to_rgb(self) -> bool:
        return self.has_transform or self.is_subsampled or self.colour_space == _SYCC


def read(stream: BinaryIO) -> Raster | Image.Image:
    header = read_header(content := stream.read())
    if header.components > 4:
        raise Refused(f"it has {header.components} channels, and is neither grey nor RGB")
    if header.colour_space == _CMYK:
        return open_header(stream, "JPEG2000")
    values, is_deep = decode(content, header), header.bits > 8 or header.is_signed
    # A palette's indices have a depth of their own.
    white = 2**header.bits - 1 if np.atleast_3d(values).shape[2] == header.components else np.iinfo(values.dtype).max
    kind = f"JPEG2000, {header.bits} bits" if is_deep else "JPEG2000"
    return Raster(kind, size_of(values), bands_of(values), white=None if is_deep else white)


def read_header(content: bytes) -> Header:
    """A codestream that lacks any part of a tile is refused, since OpenJPEG would leave a missing tile blank."""
    boxes = {b"jp2c": 0} if content.startswith(_START) else dict(_boxes(content))
    if b"jp2c" not in boxes:
        raise Refused("truncated")
    at, colr = boxes[b"jp2c"] + 2, boxes.get(b"colr")
    right, bottom, left, top, tile_width, tile_height, tile_left, tile_top, count = struct.unpack_from(
        ">8IH", content, at + 6
    )
    check_size(right - left, bottom - top)
    components, has_transform = content[at + 40 : at + 40 + 3 * count], False
    while (marker := content[at : at + 2]) != _TILE_PART:
        if not marker.startswith(b"\xff"):
            raise ValueError("its JPEG 2000 header is incomplete")
        has_transform |= marker == _CODING_STYLE and content[at + 8] > 0
        at += 2 + int.from_bytes(content[at + 2 : at + 4])
    tiles = math.ceil((right - tile_left) / tile_width) * math.ceil((bottom - tile_top) / tile_height)
    return Header(
        (right - left, bottom - top),
        count,
        bits=max(depth & 0x7F for depth in components[::3]) + 1,
        is_signed=components[0] > 0x7F,
        is_subsampled=len(set(components[1::3])) > 1 or len(set(components[2::3])) > 1,
        has_transform=has_transform,
        colour_space=int.from_bytes(content[colr + 3 : colr + 7]) if colr and content[colr] == 1 else None,
        end=_end_of_tiles(content, at, tiles),
    )


def decode(content: bytes, header: Header) -> np.ndarray:
    """(H, W) or (H, W, C)."""
    budget.reserve(*header.size)
    content = content if content.startswith(_END, header.end) else content[: header.end] + _END
    if header.is_subsampled:
        import openjpeg

        return openjpeg.decode(content)  # imagecodecs does not take these.
    from imagecodecs import jpeg2k_decode

    try:
        return jpeg2k_decode(content, planar=False)
    except NotImplementedError as error:
        raise Unsupported(f"JPEG 2000: {error}") from error


def _boxes(content: bytes) -> Iterator[tuple[bytes, int]]:
    """Their kinds and where their data start, up to the codestream and with those inside the header box."""
    at, kind = 0, b""
    while kind != b"jp2c" and at + 8 <= len(content):
        length, kind = struct.unpack_from(">I4s", content, at)
        start, length = (at + 16, int.from_bytes(content[at + 8 : at + 16])) if length == 1 else (at + 8, length)
        yield kind, start
        at = start if kind == b"jp2h" else max(start, at + length)


def _end_of_tiles(content: bytes, at: int, tiles: int) -> int:
    found, announced = Counter[int](), Counter[int]()
    while content.startswith(_TILE_PART, at):
        tile, length, _, parts = struct.unpack_from(">HIBB", content, at + 4)
        found[tile] += 1
        announced[tile] = max(parts, announced[tile])
        # A last part may leave its length open, and then runs up to the end marker.
        at = at + length if length else content.index(_END, at)
    ends = content.startswith(_END, at) or 0 <= len(content) - at < len(_END)
    if not ends or len(found) < tiles or announced - found:
        raise Refused("damaged or truncated: its JPEG 2000 data end before the image does")
    return at
