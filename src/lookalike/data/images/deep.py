"""JPEG, PNG and TIFF files of more than 8 bits, which Pillow would cut to 8, clip or fail to open."""

import io
import struct
from dataclasses import dataclass

import numpy as np
from PIL import ExifTags, Image

from lookalike.data.images.tones import Refused, Window, between, check_size, in_used_range, in_window, top_of

_PNG, _PNG_DEPTH_AT = b"\x89PNG", 24
_JPEG, _JPEG_FRAMES = b"\xff\xd8", (0xC0, 0xC1, 0xC2, 0xC3, 0xC9, 0xCA)
_TIFFS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


@dataclass(frozen=True)
class DeepImage:
    format: str
    values: np.ndarray
    """Upright: (H, W, 1) or (H, W, 3), with the opacity as one more channel if there is any."""
    white_is_zero: bool = False

    def shown(self, window: Window | None) -> Image.Image:
        count = 1 if self.values.shape[2] < 3 else 3
        colours, opacity = self.values[..., :count], self.values[..., count:]
        if window and count == 1:
            tones = in_window(colours, window)
        else:
            tones = in_used_range(colours, opacity > 0 if opacity.size else None)
        tones = 255 - tones if self.white_is_zero else tones
        if opacity.size:
            tones = np.dstack([tones, between(opacity, 0, 1 if opacity.dtype.kind == "f" else top_of(opacity))])
        return Image.fromarray(tones[..., 0] if tones.shape[2] == 1 else tones)


def read_deep(content: bytes) -> DeepImage | None:
    """None for any other image."""
    if content.startswith(_PNG) and content[_PNG_DEPTH_AT : _PNG_DEPTH_AT + 1] == b"\x10":
        return _read_png(content)
    if content.startswith(_JPEG):
        return _read_jpeg(content)
    return _read_tiff(content) if content.startswith(_TIFFS) else None


def _read_png(content: bytes) -> DeepImage:
    from imagecodecs import png_decode

    header, exif = Image.open(io.BytesIO(content), formats=["PNG"]), Image.Exif()
    check_size(*header.size)
    exif.load(header.info.get("exif", b""))
    return DeepImage("PNG, 16 bits", upright(png_decode(content), exif.get(ExifTags.Base.Orientation, 1)))


def _read_jpeg(content: bytes) -> DeepImage | None:
    at = 2
    while content[at : at + 1] == b"\xff" and len(content) > at + 9 and content[at + 1] not in _JPEG_FRAMES:
        at += 2 + int.from_bytes(content[at + 2 : at + 4])
    if len(content) <= at + 9 or content[at] != 0xFF or content[at + 4] <= 8:
        return None
    from imagecodecs import jpeg8_decode

    bits, height, width = struct.unpack_from(">BHH", content, at + 4)
    check_size(width, height)
    if b"\xff\xd9" not in content[at:]:
        raise Refused("truncated")
    return DeepImage(f"JPEG, {bits} bits", np.atleast_3d(jpeg8_decode(content)))


def _read_tiff(content: bytes) -> DeepImage | None:
    from tifffile import EXTRASAMPLE, PHOTOMETRIC, SAMPLEFORMAT, TiffFile

    with TiffFile(io.BytesIO(content)) as file:
        page = file.pages.first
        if page.is_reduced and (page.subifds or len(file.pages) > 1):
            raise Refused("its first page is only a thumbnail")
        if (channels := (file.imagej_metadata or {}).get("channels", 1)) > 1 and page.samplesperpixel == 1:
            raise Refused(f"its {channels} channels lie on separate pages")
        is_deep = np.max(page.bitspersample) > 8 or page.sampleformat == SAMPLEFORMAT.INT
        count = 3 if page.photometric == PHOTOMETRIC.RGB else 1
        if page.photometric not in (PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB) or not is_deep:
            return None
        check_size(page.imagewidth, page.imagelength * page.imagedepth)
        has_opacity = page.extrasamples[:1] in ((EXTRASAMPLE.ASSOCALPHA,), (EXTRASAMPLE.UNASSALPHA,))
        if page.samplesperpixel > (4 if count == 3 else 1 + has_opacity):
            raise Refused(f"it has {page.samplesperpixel} channels, and is neither grey nor RGB")
        if any(start + size > len(content) for start, size in zip(page.dataoffsets, page.databytecounts, strict=True)):
            raise Refused("truncated")
        planes = page.asarray(squeeze=False)[:, 0]
        values = np.moveaxis(planes, 0, -1).reshape(page.imagelength, page.imagewidth, -1)[..., : count + has_opacity]
        depth = "float" if values.dtype.kind == "f" else f"{page.bitspersample} bits"
        values = upright(values, page.tags.valueof("Orientation", 1))
        return DeepImage(f"TIFF, {depth}", values, page.photometric == PHOTOMETRIC.MINISWHITE)


def upright(values: np.ndarray, orientation: int) -> np.ndarray:
    values = np.atleast_3d(values.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else values)
    return np.flip(values, {2: (1,), 3: (0, 1), 4: (0,), 6: (1,), 7: (0, 1), 8: (0,)}.get(orientation, ()))
