"""What a viewer's window controls need to know of a DICOM file."""

from dataclasses import replace
from typing import BinaryIO

from lookalike.data.images.dicom.file import read_tags
from lookalike.data.images.dicom.frame import read_frame
from lookalike.data.images.dicom.grey import measured_values, own_window, tags_of_frame
from lookalike.data.images.dicom.tables import Span
from lookalike.data.images.tones import Window, used_range

_SAMPLES_ALONG_A_SIDE = 512


def range_and_window(stream: BinaryIO) -> tuple[Span, Window | None] | None:
    """Of the middle frame: about the range of its values, and its own window. None for one in colour."""
    file = read_tags(stream)
    if not str(file.tags.get("PhotometricInterpretation")).startswith("MONOCHROME"):
        return None
    frame = read_frame(file, index := file.frames // 2)
    step = max(1, max(frame.stored.shape) // _SAMPLES_ALONG_A_SIDE)
    span = used_range([measured_values(replace(frame, stored=frame.stored[::step, ::step]), file, index)])
    return (span, own_window(tags_of_frame(file.tags, index, "FrameVOILUT"))) if span else None
