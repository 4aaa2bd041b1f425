"""JPEG (ITU-T T.81) and JPEG-LS (T.87), as files and as the frames of DICOM files."""

import re
import struct
from dataclasses import dataclass
from functools import partial
from typing import BinaryIO

import numpy as np
from PIL import Image

from lookalike.data.images.formats.pillow import open_header, orientation_in
from lookalike.data.images.limits import budget, check_size
from lookalike.data.images.raster import Raster, bands_of, size_of, split, ycbcr_to_rgb
from lookalike.data.images.tones import Refused, Unsupported

_APP0, _APP1, _APP14, _SCAN = 0xE0, 0xE1, 0xEE, 0xDA
_LOSSY, _LOSSLESS, _LS = (0xC0, 0xC1, 0xC2, 0xC9, 0xCA), 0xC3, 0xF7
_ARITHMETIC = (0xC9, 0xCA)
_UNREAD_PROCESSES = (0xC5, 0xC6, 0xC7, 0xCB, 0xCD, 0xCE, 0xCF, 0xDE)
_MARKER, _END = re.compile(rb"\xff([\xc0-\xcf\xda-\xfe])"), b"\xff\xd9"
_SCAN_START = re.compile(rb"\xff\xda\0.[\x01-\x04]", re.DOTALL)
# Arbitrary data, for whichever restart interval comes next. A decoder that already has all it needs ignores them.
_FILLER = b"".join(bytes([*range(254, 0, -5), 0xFF, 0xD0 + number]) for number in range(8)) + bytes(range(1, 255, 7))


@dataclass(frozen=True)
class Header:
    process: int
    """The marker of its frame."""
    bits: int
    size: tuple[int, int]
    components: bytes
    """Their ids."""
    is_subsampled: bool
    has_jfif: bool
    adobe_transform: int | None
    exif: bytes
    scan_at: int

    @property
    def is_lossy(self) -> bool:
        return self.process in _LOSSY

    @property
    def is_ls(self) -> bool:
        return self.process == _LS

    def is_ycbcr(self, tagged: bool | None = None) -> bool:
        """`tagged` is what a container says. The codestream overrules it, where it says anything (PS3.5 §8.2.1)."""
        if len(self.components) != 3:
            return False
        if self.adobe_transform == 1:
            return True
        if self.components.upper() == b"RGB":
            return False
        if self.is_subsampled and self.adobe_transform != 0:
            return True
        # Lossless coders convert nothing, and some of them write a JFIF marker whatever they are given.
        if not self.is_lossy:
            return self.has_jfif if tagged is None else tagged
        return self.has_jfif or (self.adobe_transform != 0 and tagged is not False)


def read(stream: BinaryIO) -> Raster | Image.Image:
    header = read_header(content := stream.read())
    if header.bits == 8 and (header.is_lossy or len(header.components) == 4):
        image = open_header(stream, "JPEG")
        if not header.is_lossy:
            budget.reserve(*image.size)
            image.load()  # Before anyone asks for a smaller size, on which Pillow fails without a cosine transform.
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
    at, frame, notes = 2, None, dict[tuple[int, bytes], bytes]()
    while (found := _MARKER.search(content, at)) and (marker := found[1][0]) != _SCAN:
        at = found.end() + int.from_bytes(content[found.end() : found.end() + 2])
        data = content[found.end() + 2 : at]
        if marker in _UNREAD_PROCESSES:
            raise Unsupported("compression: hierarchical JPEG, or lossless JPEG with arithmetic coding")
        if marker in (*_LOSSY, _LOSSLESS, _LS):
            frame = marker, data
        notes.setdefault((marker, data[:4]), data)
    if not found or not frame:
        raise ValueError("its JPEG header is incomplete")
    process, data = frame
    bits, height, width, count = struct.unpack_from(">BHHB", data)
    check_size(width, height)
    components, adobe = data[6 : 6 + 3 * count], notes.get((_APP14, b"Adob"), b"")
    return Header(
        process,
        bits,
        (width, height),
        components[::3],
        is_subsampled=len(set(components[1::3])) > 1,
        has_jfif=(_APP0, b"JFIF") in notes,
        adobe_transform=adobe[11] if len(adobe) > 11 else None,
        exif=notes.get((_APP1, b"Exif"), b""),
        scan_at=found.start(),
    )


def decode(content: bytes, header: Header, to_rgb: bool = False) -> np.ndarray:
    """(H, W) or (H, W, 3). The components stay as they are, unless libjpeg is to turn them from YCbCr `to_rgb`."""
    from imagecodecs import jpeg8_decode, jpegls_decode

    if len(header.components) not in (1, 3):
        raise Unsupported(f"colours: a JPEG of {len(header.components)} components")
    if header.is_lossy and header.bits not in (8, 12):
        raise Unsupported(f"compression: lossy JPEG of {header.bits} bits")
    budget.reserve(*header.size)
    end = content.find(_END, header.scan_at)
    if header.is_ls:
        return jpegls_decode((content[:end] if end > 0 else content.rstrip(b"\0")) + _END)
    # Without an end marker, zeros are taken for padding, but for one that may belong to the last code.
    data = content[: end if end > 0 else len(content.rstrip(b"\0")) + 1].removesuffix(b"\xff")
    space = "RGB" if len(header.components) == 3 else None
    decode_jpeg = partial(jpeg8_decode, colorspace="YCbCr" if to_rgb else space, outcolorspace=space)
    values = decode_jpeg(data + _END)
    # libjpeg fills what is missing with grey, and does not tell. But only a cut image depends on what follows it.
    # An arithmetic decoder reads on by design, so there the end marker must do.
    if header.process in _ARITHMETIC:
        is_whole = end > 0
    else:
        is_whole = all(map(np.array_equal, split(values), split(decode_jpeg(data + _FILLER + _END))))
    if not is_whole or len(_scanned_components(data, header)) < len(set(header.components)):
        raise Refused("damaged or truncated: its JPEG data end before the image does")
    return values


def _scanned_components(data: bytes, header: Header) -> set[int]:
    """Each may have a scan of its own, and a cut between two scans leaves no other trace."""
    scans = (found.end() for found in _SCAN_START.finditer(data, header.scan_at))
    return {component for at in scans for component in data[at : at + 2 * data[at - 1] : 2]}


def check_not_filled(image: Image.Image, stream: BinaryIO) -> None:
    """Refuse the file that Pillow has decoded as `image`, if it was cut short and then given an end marker."""
    if image.getpixel((-1, -1)) in (128, (128, 128, 128)):
        stream.seek(0)
        decode(content := stream.read(), read_header(content))
