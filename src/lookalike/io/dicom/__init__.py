"""A DICOM file as a viewer shows it."""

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

# Few real files follow the standard to the letter, and these warnings quote their tags.
warnings.filterwarnings("ignore", category=UserWarning, module="pydicom")


def read_dicom(stream: BinaryIO, window: Window | None, index: int | None = None) -> Raster:
    """Of several frames it is by default the middle one, and only that is read."""
    file = read_tags(stream)
    try:
        return replace(_frame(file, file.frames // 2 if index is None else index, window), derived=file.derived)
    except Exception as error:
        stop_if_passing(error, Path())
        if file.derived:
            raise Refused(file.derived) from error
        raise


def _frame(file: DicomFile, index: int, window: Window | None) -> Raster:
    frame = read_frame(file, index)
    stored, kind = frame.stored, "DICOM, several frames" if file.frames > 1 else "DICOM"
    kind = DERIVED_CAPTURE if file.is_derived_capture else kind
    if stored.ndim == 3:
        if frame.is_ycbcr:
            ycbcr_to_rgb(stored, frame.bits)
        white = 2**frame.bits - 1 if frame.bits <= 8 and not frame.is_signed else None
        return Raster(kind, size_of(stored), bands_of(stored), white)
    is_palette = file.tags.PhotometricInterpretation == "PALETTE COLOR"
    curve = palette_curve(frame, file) if is_palette else grey_curve(frame, file, index, window)
    return Raster(kind, size_of(stored), lambda: map(curve, bands_of(stored)()), white=255)


def read_ids(path: Path, keywords: list[str]) -> dict[str, str]:
    """The text of these tags. It is empty for a tag that the file lacks."""
    try:
        tags = dcmread(path, force=True, stop_before_pixels=True, specific_tags=list(keywords))
        return {keyword: str(tags.get(keyword) or "").strip() for keyword in keywords}
    except Exception as error:
        stop_if_passing(error, path)
        return {}  # The damage is reported when its pixels are read.
