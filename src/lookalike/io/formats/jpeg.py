"""JPEG (ITU-T T.81) and JPEG-LS (T.87), as files and as the frames of DICOM files.

Pillow decodes ordinary files, and imagecodecs decodes the rest. The header is read here because Pillow opens neither
JPEG-LS nor JPEG of more than 8 bits, and imagecodecs reports no size, depth or colour space before it decodes.
"""

import re
import struct
from dataclasses import dataclass
from functools import partial
from typing import BinaryIO

import numpy as np
from PIL import Image

from lookalike.io.faults import budget, check_size
from lookalike.io.formats.pillow import open_header, orientation_in
from lookalike.io.raster import Raster, Refused, Unsupported, bands_of, size_of, split, ycbcr_to_rgb

_APP0, _APP1, _APP14, _SCAN = 0xE0, 0xE1, 0xEE, 0xDA
_LOSSY, _LOSSLESS, _LS = (0xC0, 0xC1, 0xC2, 0xC9, 0xCA), 0xC3, 0xF7
_ARITHMETIC = (0xC9, 0xCA)
_UNREAD_PROCESSES = (0xC5, 0xC6, 0xC7, 0xCB, 0xCD, 0xCE, 0xCF, 0xDE)
_MARKER, _END = re.compile(rb"\xff([\xc0-\xcf\xda-\xfe])"), b"\xff\xd9"
_SCAN_START = re.compile(rb"\xff\xda\0.[\x01-\x04]", re.DOTALL)
# Arbitrary data with every restart marker. Appended to a complete image, they do not change its pixels.
_FILLER = b"".join(bytes([*range(254, 0, -5), 0xFF, 0xD0 + number]) for number in range(8)) + bytes(range(1, 255, 7))


@dataclass(frozen=True)
class Header:
    process: int
    """The start-of-frame marker, which names the kind of coding."""
    bits: int
    size: tuple[int, int]
    components: bytes
    """The id of each colour component, one byte for each."""
    is_subsampled: bool
    has_jfif: bool
    adobe_transform: int | None
    exif: bytes
    scan_at: int
    """The offset of the first scan, where the compressed pixels begin."""

    @property
    def is_lossy(self) -> bool:
        return self.process in _LOSSY

    @property
    def is_ls(self) -> bool:
        return self.process == _LS

    def is_ycbcr(self, tagged: bool | None = None) -> bool:
        """Whether the stored components are YCbCr.

        `tagged` is what the tags of a DICOM file say. Evidence in the JPEG data overrules the tags (PS3.5 §8.2.1).
        """
        if len(self.components) != 3:
            return False
        if self.adobe_transform == 1:
            return True
        if self.components.upper() == b"RGB":
            return False
        if self.is_subsampled and self.adobe_transform != 0:
            return True
        # Lossless encoders do not convert colours, and some of them write a JFIF marker even for RGB.
        if not self.is_lossy:
            return self.has_jfif if tagged is None else tagged
        return self.has_jfif or (self.adobe_transform != 0 and tagged is not False)


def read(stream: BinaryIO) -> Raster | Image.Image:
    header = read_header(content := stream.read())
    if header.bits == 8 and (header.is_lossy or len(header.components) == 4):
        image = open_header(stream, "JPEG")
        if not header.is_lossy:
            # Decode now, because Pillow fails if a lossless JPEG is later requested at a reduced size.
            budget.reserve(*image.size)
            image.load()
        return image
    values = decode(content, header, to_rgb=header.is_lossy and header.is_ycbcr())
    if not header.is_lossy and header.is_ycbcr():
        ycbcr_to_rgb(values, header.bits)
    return Raster(
        f"JPEG, {header.bits} bits" if header.bits > 8 else "JPEG",
        size_of(values),
        bands_of(values),
        white=None if header.bits > 8 else 2**header.bits - 1,
        orientation=orientation_in(header.exif),
    )


def read_header(content: bytes) -> Header:
    """Describe the image without decoding it, and refuse it if it is too large."""
    at, frame, segments = 2, None, dict[tuple[int, bytes], bytes]()
    while (found := _MARKER.search(content, at)) and (marker := found[1][0]) != _SCAN:
        at = found.end() + int.from_bytes(content[found.end() : found.end() + 2])
        data = content[found.end() + 2 : at]
        if marker in _UNREAD_PROCESSES:
            raise Unsupported("compression: hierarchical JPEG, or lossless JPEG with arithmetic coding")
        if marker in (*_LOSSY, _LOSSLESS, _LS):
            frame = marker, data
        segments.setdefault((marker, data[:4]), data)
    if not found or not frame:
        raise ValueError("its JPEG header is incomplete")
    process, data = frame
    bits, height, width, count = struct.unpack_from(">BHHB", data)
    check_size(width, height)
    components, adobe = data[6 : 6 + 3 * count], segments.get((_APP14, b"Adob"), b"")
    return Header(
        process,
        bits,
        (width, height),
        components[::3],
        is_subsampled=len(set(components[1::3])) > 1,
        has_jfif=(_APP0, b"JFIF") in segments,
        adobe_transform=adobe[11] if len(adobe) > 11 else None,
        exif=segments.get((_APP1, b"Exif"), b""),
        scan_at=found.start(),
    )


def decode(content: bytes, header: Header, to_rgb: bool = False) -> np.ndarray:
    """Return the values with the shape (H, W) or (H, W, 3). Only with `to_rgb` is YCbCr converted to RGB."""
    from imagecodecs import jpeg8_decode, jpegls_decode

    if len(header.components) not in (1, 3):
        raise Unsupported(f"colours: a JPEG of {len(header.components)} components")
    if header.is_lossy and header.bits not in (8, 12):
        raise Unsupported(f"compression: lossy JPEG of {header.bits} bits")
    budget.reserve(*header.size)
    end = content.find(_END, header.scan_at)
    if header.is_ls:
        return jpegls_decode((content[:end] if end > 0 else content.rstrip(b"\0")) + _END)
    # If the end marker is missing, trailing zeros count as padding. The first is kept, as the last code may need it.
    data = content[: end if end > 0 else len(content.rstrip(b"\0")) + 1].removesuffix(b"\xff")
    space = "RGB" if len(header.components) == 3 else None
    decode_jpeg = partial(jpeg8_decode, colorspace="YCbCr" if to_rgb else space, outcolorspace=space)
    values = decode_jpeg(data + _END)
    # libjpeg silently fills a truncated image with grey. To detect that, decode again with other data appended, which
    # changes only a truncated image. An arithmetic decoder always reads ahead, so there the end marker must suffice.
    if header.process in _ARITHMETIC:
        is_whole = end > 0
    else:
        is_whole = all(map(np.array_equal, split(values), split(decode_jpeg(data + _FILLER + _END))))
    if not is_whole or len(_scanned_components(data, header)) < len(set(header.components)):
        raise Refused("damaged or truncated: its JPEG data end before the image does")
    return values


def _scanned_components(data: bytes, header: Header) -> set[int]:
    """Return the ids of the components that have a scan. A file that was cut between two scans lacks some ids."""
    scans = (found.end() for found in _SCAN_START.finditer(data, header.scan_at))
    return {component for at in scans for component in data[at : at + 2 * data[at - 1] : 2]}


def check_not_filled(image: Image.Image, stream: BinaryIO) -> None:
    """Refuse a truncated file that still has an end marker. Pillow has then filled the end of `image` with grey."""
    if image.getpixel((-1, -1)) in (128, (128, 128, 128)):
        stream.seek(0)
        decode(content := stream.read(), read_header(content))
