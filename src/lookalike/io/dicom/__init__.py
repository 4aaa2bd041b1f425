"""Reading a DICOM file as a viewer would display it."""

import warnings
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from pydicom import dcmread

from lookalike.io.dicom.file import DicomFile, read_tags
from lookalike.io.dicom.frame import read_frame
from lookalike.io.dicom.grey import grey_curve, palette_curve
from lookalike.io.faults import stop_if_passing
from lookalike.io.raster import DERIVED_CAPTURE, Raster, Refused, Window, bands_of, size_of, ycbcr_to_rgb

# Few real files follow the standard exactly, and pydicom's warnings about that quote tags, which may identify a
# patient.
warnings.filterwarnings("ignore", category=UserWarning, module="pydicom")


def read_dicom(stream: BinaryIO, window: Window | None) -> Raster:
    """Read the middle frame of a DICOM file for display. No other frame is decoded."""
    file = read_tags(stream)
    try:
        return replace(frame_raster(file, file.frames // 2, window), derived=file.derived)
    except Exception as error:
        stop_if_passing(error, Path())
        if file.derived:
            raise Refused(file.derived) from error
        raise


def frame_raster(file: DicomFile, index: int, window: Window | None) -> Raster:
    """Decode one frame, and prepare it for display by its colour space, its palette or its grey window."""
    frame = read_frame(file, index)
    stored, format_name = frame.stored, "DICOM, several frames" if file.frames > 1 else "DICOM"
    format_name = DERIVED_CAPTURE if file.is_derived_capture else format_name
    if stored.ndim == 3:
        if frame.is_ycbcr:
            ycbcr_to_rgb(stored, frame.bits)
        white = 2**frame.bits - 1 if frame.bits <= 8 and not frame.is_signed else None
        return Raster(format_name, size_of(stored), bands_of(stored), white)
    is_palette = file.tags.PhotometricInterpretation == "PALETTE COLOR"
    curve = palette_curve(frame, file) if is_palette else grey_curve(frame, file, index, window)
    return Raster(format_name, size_of(stored), lambda: map(curve, bands_of(stored)()), white=255)


def read_ids(path: Path, keywords: list[str]) -> dict[str, str]:
    """Return the text of each of these tags, which is empty if the file lacks the tag. A damaged file gives `{}`."""
    try:
        tags = dcmread(path, force=True, stop_before_pixels=True, specific_tags=list(keywords))
        return {keyword: str(tags.get(keyword) or "").strip() for keyword in keywords}
    except Exception as error:
        stop_if_passing(error, path)
        return {}  # The damage is reported when its pixels are read.
