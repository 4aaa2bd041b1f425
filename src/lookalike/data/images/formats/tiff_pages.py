"""What the pages of a TIFF file are: frames, smaller copies of the first page, or the pictures of a slide."""

import copy
import re
import struct
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from lookalike.data.images.faults import NOT_AN_IMAGE, stop_if_passing

if TYPE_CHECKING:
    from tifffile import TiffFile, TiffPage

SIGNATURE = rb"II[*+]\0|MM\0[*+]"
SIDE_PICTURE = f"{NOT_AN_IMAGE}a slide's label or overview"
WHOLE_SLIDE = "it is a whole slide, which is read in tiles. Give the path of its file to a command or a model"
# How Aperio, Ventana and Akoya describe a slide's label and overview.
_SIDE_PICTURE = re.compile(
    r"\AAperio .*\n(label|macro) |\ALabel[ _]Image\Z|<ImageType>(Label|Overview|Thumbnail)</ImageType>"
)
_SOURCE_LENS_OF_NDPI = 65421
_PAGES_BEFORE_A_SCAN = 4


def open_tiff(stream: BinaryIO) -> "TiffFile":
    """The stream stays its owner's to close, and no other file that the tags name is opened."""
    from tifffile import TiffFile

    stream.seek(0)
    return TiffFile(stream, name="image", _multifile=False)


def is_side_picture(page: "TiffPage") -> bool:
    """Whether the page is a slide's label or overview, which can show the patient's name."""
    if page.is_ndpi:
        return page.tags.valueof(_SOURCE_LENS_OF_NDPI, 1) < 0
    if page.software.startswith("Philips") and page.description.startswith(("Label", "Macro")):
        return True
    return bool(_SIDE_PICTURE.search(page.description))


def is_from_scanner(file: "TiffFile") -> bool:
    """Whether the file is in the format of a slide scanner. This needs no OpenSlide, and follows its detection."""
    page = file.pages.first
    if starts_with_side_picture(file):
        return file.pages.is_multipage
    is_tiled_by_vendor = page.is_svs or page.is_philips or page.is_qpi or page.software.startswith("MedScan")
    return bool(page.is_ndpi or (page.is_tiled and (is_tiled_by_vendor or _is_ventana(page))))


def starts_with_side_picture(file: "TiffFile") -> bool:
    """Whether the first page, which a reader of plain images would take, is a label or an overview."""
    first = file.pages.first
    if is_side_picture(first) or first.is_scn:
        return True
    later = (page.aspage() for page in islice(file.pages, 1, _PAGES_BEFORE_A_SCAN))
    try:
        return any(page.is_tiled and page.imagewidth > first.imagewidth for page in later)
    except Exception as error:
        stop_if_passing(error, Path())
        return False  # Damage to a later page leaves the first page good.


def _is_ventana(page: "TiffPage") -> bool:
    return "<iScan" in str(page.tags.valueof("XMP", ""))


def frame_pages(file: "TiffFile") -> Iterator["TiffPage"]:
    """The pages that are frames, in their order."""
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
    """Whether the last page points past the end of the file. tifffile only logs that."""
    if (position := file.pages.next_page_offset) is None:
        return False
    file.filehandle.seek(position)
    (offset,) = struct.unpack(file.tiff.offsetformat, file.filehandle.read(file.tiff.offsetsize))
    return offset >= file.filehandle.size


def _is_frame(page: "TiffPage", first: "TiffPage") -> bool:
    if page.is_reduced or page.is_mask or is_side_picture(page):
        return False
    width, height = page.imagewidth, page.imagelength
    if (width, height) == (first.imagewidth, first.imagelength):
        return True
    # Many writers do not flag pyramid levels and thumbnails. After a tiled page, any other size may be a label.
    scale = width / first.imagewidth
    is_scaled_down = scale < 1 and abs(height - scale * first.imagelength) <= 2
    is_small = 2 * width <= first.imagewidth and 2 * height <= first.imagelength
    return not (first.is_tiled or is_scaled_down or is_small)
