"""PNG, whose 16 bits Pillow would cut to 8, and whose large text chunks it refuses."""

import io
import struct
import zlib
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

import numpy as np
from PIL import Image, PngImagePlugin

from lookalike.data.images import raster
from lookalike.data.images.formats.pillow import open_header, orientation_in
from lookalike.data.images.limits import budget
from lookalike.data.images.tones import Refused

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_HEADER = struct.Struct(">IIBBBBB")
_CHANNELS_OF_COLOUR_TYPE = {0: 1, 2: 3, 4: 2, 6: 4}
_NOTES = (b"tEXt", b"zTXt", b"iTXt", b"iCCP")
_NOTES_WITH_ORIENTATION = (b"XML:com.adobe.xmp\0", b"Raw profile type exif\0", b"exif\0")
_PIECE = 2**20


class _Chunk(NamedTuple):
    kind: bytes
    start: int
    """Of its data, which has 8 bytes before it and 4 after it."""
    length: int

    def read(self, stream: BinaryIO) -> bytes:
        stream.seek(self.start - 8)
        return stream.read(self.length + 12)


def read(stream: BinaryIO) -> raster.Raster | Image.Image:
    chunks = list(_chunks(stream))
    kept = [chunk for chunk in chunks if chunk.kind not in _NOTES or _may_orient(chunk, stream)]
    width, height, bits, colour_type, _, _, interlaced = _HEADER.unpack_from(chunks[0].read(stream), 8)
    if bits != 16:
        return open_header(stream if kept == chunks else io.BytesIO(_file_of(kept, stream)), "PNG")
    from imagecodecs import png_decode

    budget.reserve(width, height)
    kinds = {chunk.kind: chunk for chunk in kept}
    if interlaced or 2 * width * height * _CHANNELS_OF_COLOUR_TYPE[colour_type] <= raster.MOST_HELD:
        bands = raster.bands_of(png_decode(_file_of(kept, stream)))
    else:
        bands = lambda: _streamed(stream, kept)  # noqa: E731
    orientation = orientation_in(kinds[b"eXIf"].read(stream)[8:-4]) if b"eXIf" in kinds else 1
    return raster.Raster(
        "PNG, 16 bits", (width, height), bands, orientation=orientation, has_more_pages=b"acTL" in kinds
    )


def _chunks(stream: BinaryIO) -> Iterator[_Chunk]:
    start, kind = len(_SIGNATURE), b"IHDR"
    while kind.isalpha() and kind != b"IEND" and stream.seek(start) and len(head := stream.read(8)) == 8:
        length, kind = struct.unpack(">I4s", head)
        yield _Chunk(kind, start + 8, length)
        start += length + 12


def _may_orient(chunk: _Chunk, stream: BinaryIO) -> bool:
    """Whether it is a note in which Pillow looks for an orientation, and small enough for Pillow."""
    stream.seek(chunk.start)
    if chunk.length > PngImagePlugin.MAX_TEXT_MEMORY // 2 or not stream.read(24).startswith(_NOTES_WITH_ORIENTATION):
        return False
    rest = chunk.read(stream)[8:-4].partition(b"\0")[2]
    if chunk.kind == b"tEXt" or (chunk.kind == b"iTXt" and not rest[0]):
        return True
    packed = rest[1:] if chunk.kind == b"zTXt" else rest[2:].split(b"\0", 2)[-1]
    try:
        return len(zlib.decompressobj().decompress(packed, _PIECE)) < _PIECE
    except zlib.error:
        return False


def _file_of(chunks: list[_Chunk], stream: BinaryIO) -> bytes:
    file = io.BytesIO()
    file.write(_SIGNATURE)
    file.writelines(chunk.read(stream) for chunk in chunks)
    return file.getvalue()


def _streamed(stream: BinaryIO, chunks: list[_Chunk]) -> Iterator[np.ndarray]:
    """libpng decodes each band as a file of its own. That opens with the row above, to which the filters refer."""
    from imagecodecs import png_decode

    width, height, *header = _HEADER.unpack_from(chunks[0].read(stream), 8)
    channels, rows = _CHANNELS_OF_COLOUR_TYPE[header[1]], raster.rows_in_a_band(width)
    transparency = b"".join(chunk.read(stream) for chunk in chunks if chunk.kind == b"tRNS")
    pieces, inflater, above = _image_data(stream, chunks), zlib.decompressobj(), bytes(2 * width * channels)
    for top in range(0, height, rows):
        count, lines = min(rows, height - top), bytearray(b"\0" + above)
        while missing := (count + 1) * (len(above) + 1) - len(lines):
            piece = inflater.unconsumed_tail or next(pieces, b"")
            if not (more := inflater.decompress(piece, missing)) and not piece:
                raise Refused("truncated")
            lines += more
        start = _SIGNATURE + _packed(b"IHDR", _HEADER.pack(width, count + 1, *header)) + transparency
        band = np.atleast_3d(png_decode(start + _packed(b"IDAT", zlib.compress(lines, 0)) + _packed(b"IEND", b"")))
        above = band[-1, :, :channels].astype(">u2").tobytes()
        yield band[1:]


def _image_data(stream: BinaryIO, chunks: list[_Chunk]) -> Iterator[bytes]:
    for chunk in (chunk for chunk in chunks if chunk.kind == b"IDAT"):
        checksum = zlib.crc32(chunk.kind)
        for done in range(0, chunk.length, _PIECE):
            stream.seek(chunk.start + done)
            checksum = zlib.crc32(piece := stream.read(min(_PIECE, chunk.length - done)), checksum)
            if done + _PIECE >= chunk.length and stream.read(4) != checksum.to_bytes(4):
                raise ValueError("the checksum of its pixels is wrong")
            yield piece


def _packed(kind: bytes, data: bytes) -> bytes:
    return len(data).to_bytes(4) + kind + data + zlib.crc32(data, zlib.crc32(kind)).to_bytes(4)
