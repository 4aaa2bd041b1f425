"""Reading TIFF files, and telling whether their pages are frames, channels, thumbnails or parts of a slide.

Pillow decodes ordinary 8-bit files, and tifffile decodes all others.
"""

import copy
import math
import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO
from xml.etree import ElementTree

import numpy as np
from PIL import Image, UnidentifiedImageError

from lookalike.io import raster
from lookalike.io.faults import NOT_AN_IMAGE, budget, check_size, stop_if_passing
from lookalike.io.formats.pillow import open_header
from lookalike.io.raster import Refused, Unsupported, between

if TYPE_CHECKING:
    from tifffile import TiffFile, TiffPage


SIGNATURE = rb"II[*+]\0|MM\0[*+]"
SIDE_PICTURE = f"{NOT_AN_IMAGE}a slide's label or overview"
WHOLE_SLIDE = "it is a whole slide, which is read in tiles. Give the path of its file to a command or a model"
# This matches the descriptions that Aperio, Ventana and Akoya scanners give to a slide's label and overview.
_SIDE_PICTURE = re.compile(
    r"\AAperio .*\n(label|macro) |\ALabel[ _]Image\Z|<ImageType>(Label|Overview|Thumbnail)</ImageType>"
)
_SOURCE_LENS_OF_NDPI = 65421
_PAGES_BEFORE_A_SCAN = 4
_HOW_TO_CONVERT = "Export one plane as RGB or grey with 8 bits"
# The micro sign has two code points, and ImageJ writes it as an escape.
_MICRONS_IN = dict.fromkeys(("\u00b5m", "\u03bcm", r"\u00B5m", "um", "micron", "microns"), 1.0)
_MICRONS_IN |= {"pm": 1e-6, "Å": 1e-4, "nm": 1e-3, "mm": 1e3, "cm": 1e4, "m": 1e6}

_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, _PALETTE, _CMYK, _YCBCR = 0, 1, 2, 3, 5, 6
_PREMULTIPLIED, _OPACITY, _SIGNED, _INTERLEAVED = 1, 2, 2, 1
_JPEGS, _APERIO_YCBCR = (6, 7, 33007, 34892), 33003
# Pillow decodes these: no compression, the fax codes, LZW, JPEG, deflate, PackBits, ThunderScan, LZMA and Zstandard.
_PILLOWS_COMPRESSIONS = (1, 2, 3, 4, 32771, 5, 6, 7, 8, 32946, 32773, 32809, 34925, 50000)
_BIG_ENDIAN_BIGTIFF = b"MM\0+"
_CHANNEL_AXES = "CSE"  # In tifffile's letters: channels, samples and wavelengths.
_FEW_CHANNELS = 16


def open_tiff(stream: BinaryIO) -> "TiffFile":
    """Parse a TIFF stream without opening any other file that its tags name. The caller closes the stream."""
    from tifffile import TiffFile

    stream.seek(0)
    return TiffFile(stream, name="image", _multifile=False)


def _is_side_picture(page: "TiffPage") -> bool:
    """Whether the page is a slide's label or overview, which can show the patient's name."""
    if page.is_ndpi:
        return page.tags.valueof(_SOURCE_LENS_OF_NDPI, 1) < 0
    if page.software.startswith("Philips") and page.description.startswith(("Label", "Macro")):
        return True
    return bool(_SIDE_PICTURE.search(page.description))


def is_from_scanner(file: "TiffFile") -> bool:
    """Return whether the file is in a slide scanner's format. This follows OpenSlide's rules, without needing
    OpenSlide."""
    page = file.pages.first
    if starts_with_side_picture(file):
        return file.pages.is_multipage
    is_tiled_by_vendor = page.is_svs or page.is_philips or page.is_qpi or page.software.startswith("MedScan")
    return bool(page.is_ndpi or (page.is_tiled and (is_tiled_by_vendor or _is_ventana(page))))


def starts_with_side_picture(file: "TiffFile") -> bool:
    """Return whether the first page is a slide's label or overview, which an ordinary image reader would display."""
    first = file.pages.first
    if _is_side_picture(first) or first.is_scn:
        return True
    later = (page.aspage() for page in islice(file.pages, 1, _PAGES_BEFORE_A_SCAN))
    try:
        return any(page.is_tiled and page.imagewidth > first.imagewidth for page in later)
    except Exception as error:
        stop_if_passing(error, Path())
        return False  # The first page is still usable if a later page is damaged.


def _is_ventana(page: "TiffPage") -> bool:
    return "<iScan" in str(page.tags.valueof("XMP", ""))


def check_is_plain_slide(file: "TiffFile") -> None:
    """Refuse a tiled TIFF of which OpenSlide would show only a part, or only the highest bits of its values."""
    page = file.pages.first
    if starts_with_side_picture(file):
        raise Refused("its first page is not the scan, and OpenSlide does not know its format")
    try:
        _check_channels(file, page)
    except Refused as error:
        raise Unsupported(f"slide: {error}. {_HOW_TO_CONVERT}") from error
    # Only OME and ImageJ name their axes. Other writers' further pages are pyramid levels.
    if (planes := math.prod(size for axis, size in _axes(file) if axis in "ZT")) > 1:
        raise Unsupported(f"slide: it has {planes} focal planes or time points. {_HOW_TO_CONVERT}")
    if _is_deep(page) and not (page.photometric == _RGB and page.dtype == np.uint16):
        raise Unsupported(f"slide: its values are {page.dtype}. {_HOW_TO_CONVERT}")


def stated_microns(file: "TiffFile") -> float | None:
    """Return the micrometres per pixel that an OME or ImageJ header states, which OpenSlide does not read."""
    page = file.pages.first
    with suppress(ValueError, KeyError, TypeError, ZeroDivisionError, ElementTree.ParseError):
        if page.is_ome and (pixels := ElementTree.fromstring(page.description).find(".//{*}Pixels")) is not None:
            return float(pixels.attrib["PhysicalSizeX"]) * _MICRONS_IN[pixels.get("PhysicalSizeXUnit", "µm")]
        if page.is_imagej:
            count, length = page.tags.valueof("XResolution")
            return length / count * _MICRONS_IN[(file.imagej_metadata or {})["unit"]]
    return None


def frame_pages(file: "TiffFile") -> Iterator["TiffPage"]:
    """Yield the pages that are frames, in order. Thumbnails, pyramid levels, masks and slide labels are left out."""
    first = file.pages.first
    if not file.pages.is_multipage and (first.is_imagej or first.is_shaped) and file.series[0].is_truncated:
        # ImageJ describes only the first frame of a large stack. The others follow it in the file.
        for index in range(file.series[0].size // first.size):
            page = copy.copy(first)
            page.dataoffsets = tuple(offset + index * first.nbytes for offset in first.dataoffsets)
            yield page
    else:
        yield from (page for stored in file.pages if _is_frame(page := stored.aspage(), first))


def has_lost_pages(file: "TiffFile") -> bool:
    """Return whether the file is truncated so that its last page points past its end. tifffile only logs that."""
    if (position := file.pages.next_page_offset) is None:
        return False
    file.filehandle.seek(position)
    (offset,) = struct.unpack(file.tiff.offsetformat, file.filehandle.read(file.tiff.offsetsize))
    return offset >= file.filehandle.size


def _is_frame(page: "TiffPage", first: "TiffPage") -> bool:
    if page.is_reduced or page.is_mask or _is_side_picture(page):
        return False
    width, height = page.imagewidth, page.imagelength
    if (width, height) == (first.imagewidth, first.imagelength):
        return True
    # Many writers do not flag pyramid levels and thumbnails. After a tiled page, any other size may be a label.
    scale = width / first.imagewidth
    is_scaled_down = scale < 1 and abs(height - scale * first.imagelength) <= 2
    is_small = 2 * width <= first.imagewidth and 2 * height <= first.imagelength
    return not (first.is_tiled or is_scaled_down or is_small)


def read(stream: BinaryIO) -> raster.Raster | Image.Image:
    suits_pillow = stream.read(4) != _BIG_ENDIAN_BIGTIFF
    file = open_tiff(stream)
    page = file.pages.first
    if starts_with_side_picture(file):
        raise Refused(WHOLE_SLIDE if file.pages.is_multipage else SIDE_PICTURE)
    check_size(page.imagewidth, page.imagelength * page.imagedepth)
    check_is_one_image(file, page)
    if suits_pillow and not _is_deep(page) and page.compression in _PILLOWS_COMPRESSIONS:
        with suppress(UnidentifiedImageError):
            return open_header(stream, "TIFF")
    return read_page(file, page, stream)


def read_page(file: "TiffFile", page: "TiffPage", stream: BinaryIO) -> raster.Raster:
    _check_can_decode(file, page)
    is_deep = _is_deep(page)
    budget.reserve(page.imagewidth, page.imagelength * page.imagedepth)
    bands, count = _bands(page, stream), _colour_count(page) + _has_opacity(page)
    depth = "float" if page.sampleformat == 3 else f"{page.bitspersample} bits"
    return raster.Raster(
        f"TIFF, {depth}" if is_deep else "TIFF",
        (page.imagewidth, page.imagelength),
        lambda: (band[..., :count] if is_deep else _as_8_bits(band[..., :count], page) for band in bands()),
        white=None if is_deep else 255,
        white_is_zero=page.photometric == _WHITE_IS_ZERO,
        orientation=page.tags.valueof("Orientation", 1),
        has_more_pages=file.pages.is_multipage,
    )


def _is_deep(page: "TiffPage") -> bool:
    """Return whether a grey or RGB page has signed values or more than 8 bits, and so needs scaling for display."""
    has_deep_values = np.max(page.bitspersample) > 8 or page.sampleformat == _SIGNED
    return bool(has_deep_values and page.photometric in (_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB))


def check_is_one_image(file: "TiffFile", page: "TiffPage") -> None:
    """Refuse a file whose first page is only a thumbnail, or whose channels are neither grey nor RGB."""
    if page.is_reduced and (page.subifds or file.pages.is_multipage):
        raise Refused("its first page is only a thumbnail")
    _check_channels(file, page)


def _check_channels(file: "TiffFile", page: "TiffPage") -> None:
    if (channels := _channels_on_pages(file, page)) > 1:
        raise Refused(f"its {channels} channels lie on separate pages")
    if (channels := _channels_as_columns(file, page)) > 1:
        raise Refused(f"its {channels} channels are stored as columns, with a page for each row")
    most = {_WHITE_IS_ZERO: 1 + _has_opacity(page), _BLACK_IS_ZERO: 1 + _has_opacity(page), _RGB: 4}
    if page.samplesperpixel > most.get(page.photometric, page.samplesperpixel):
        raise Refused(f"it has {page.samplesperpixel} channels, and is neither grey nor RGB")


def _channels_on_pages(file: "TiffFile", page: "TiffPage") -> int:
    """Return the number of channels that the metadata say are stored on separate pages, or 1 if there are none."""
    if page.is_imagej and page.samplesperpixel == 1:
        return (file.imagej_metadata or {}).get("channels", 1)
    axes = _axes(file) if file.pages.is_multipage or page.is_shaped else []
    channels = int(np.prod([size for axis, size in axes if axis in _CHANNEL_AXES]))
    return channels if channels > page.samplesperpixel else 1


def _channels_as_columns(file: "TiffFile", page: "TiffPage") -> int:
    """Return the number of channels if the file is one image whose channels are stored as columns, and otherwise 1.

    Given an array (H, W, C) without axis names, tifffile writes H pages of W × C pixels. No real stack of images is so
    narrow.
    """
    axes = _axes(file) if page.is_shaped else []
    if [axis for axis, _ in axes[-3:]] != ["Q", "Y", "X"]:
        return 1
    side, channels = min(axes[-3][1], axes[-2][1]), axes[-1][1]
    return channels if (channels < side and channels <= _FEW_CHANNELS) or 4 * channels <= side else 1


def _axes(file: "TiffFile") -> list[tuple[str, int]]:
    """Return the letter and size of each axis, from the metadata of OME, ImageJ, tifffile or a microscope."""
    try:
        return list(zip(file.series[0].axes, file.series[0].shape, strict=True))
    except (OSError, MemoryError):
        raise
    except Exception:
        return []  # The first page is still usable if the metadata or later pages are damaged.


def _check_can_decode(file: "TiffFile", page: "TiffPage") -> None:
    from tifffile import TIFF

    if page.compression not in TIFF.DECOMPRESSORS or page.compression == _APERIO_YCBCR:
        raise Unsupported(f"TIFF compression: {getattr(page.compression, 'name', page.compression)}")
    known = (_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, _PALETTE, _CMYK, *[_YCBCR] * (page.compression in _JPEGS))
    if page.photometric not in known:
        raise Unsupported(f"TIFF colours: {getattr(page.photometric, 'name', page.photometric)}")
    if page.dtype is None or page.dtype.kind == "c":
        raise Unsupported(f"TIFF samples: {page.bitspersample} bits of format {int(page.sampleformat)}")
    ends = (start + size for start, size in zip(page.dataoffsets, page.databytecounts, strict=True))
    if max(ends) > file.filehandle.size:
        raise Refused("truncated")


def _colour_count(page: "TiffPage") -> int:
    return {_RGB: 3, _YCBCR: 3, _CMYK: 4}.get(page.photometric, 1)


def _has_opacity(page: "TiffPage") -> bool:
    return page.extrasamples[:1] in ((_PREMULTIPLIED,), (_OPACITY,))


def _bands(page: "TiffPage", stream: BinaryIO) -> raster.Bands:
    """Return a page's values as bands of rows, with all channels. A very large page is read in parts if possible."""
    shape = page.imagelength, page.imagewidth, page.samplesperpixel
    if page.nbytes > raster.MOST_HELD and page.imagedepth == 1 and (shape[2] == 1 or page.planarconfig == _INTERLEAVED):
        if page.is_contiguous and page.predictor == 1 and page.fillorder == 1:
            dtype = np.dtype(page.parent.byteorder + np.dtype(page.dtype).char)
            return lambda: raster.raw_bands(stream, page.dataoffsets[0], shape, dtype)
        if page.chunks[0] < page.imagelength and all(page.databytecounts):
            return lambda: _rows_of_segments(page)
    return raster.bands_of(np.moveaxis(page.asarray(squeeze=False)[:, 0], 0, -1).reshape(shape))


def _rows_of_segments(page: "TiffPage") -> Iterator[np.ndarray]:
    segments: Iterator[Any] = page.segments(maxworkers=1, buffersize=2**22)
    for top, row in groupby(segments, lambda segment: segment[1][2]):
        values = np.hstack([segment[0][0] for segment in row])
        yield from raster.split(values[: page.imagelength - top, : page.imagewidth])


def _as_8_bits(band: np.ndarray, page: "TiffPage") -> np.ndarray:
    """Convert a band of a page to uint8 grey or RGB values, followed by the opacity channel if the page has one."""
    count, white = _colour_count(page), 2 ** np.array(page.bitspersample) - 1
    levels = between(band / white if band.dtype.kind != "f" else band, 0, 1)
    colours, opacity = levels[..., :count], levels[..., count:]
    if page.photometric == _PALETTE:
        entries = np.asarray(page.colormap).T
        colours = (entries >> 8 if entries.max() > 255 else entries).astype(np.uint8)[band[..., 0].astype(np.intp)]
    elif page.photometric == _CMYK:
        colours = np.asarray(Image.frombytes("CMYK", raster.size_of(band), colours.tobytes()).convert("RGB"))
    elif page.extrasamples[:1] == (_PREMULTIPLIED,):
        colours = between(colours / np.maximum(opacity, 1), 0, 1)
    return np.dstack([colours, opacity])
