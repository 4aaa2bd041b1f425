"""A DICOM file as a viewer shows it: PS3.3 C.11's rescale, window and inversion, in that order."""

import io
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from pydicom import Dataset, dcmread, uid
from pydicom.dataelem import RawDataElement
from pydicom.multival import MultiValue
from pydicom.pixels import apply_color_lut, apply_modality_lut, pixel_array

from lookalike.data.dataset import NO_PIXELS
from lookalike.data.images import dicom_jpeg
from lookalike.data.images.tones import Refused, Window, between, check_size, in_used_range, in_window, top_of

_PIXEL_TAGS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")
_SYNTAX_OF_ENCODING: dict[Any, uid.UID] = {
    (True, True): uid.ImplicitVRLittleEndian,
    (False, True): uid.ExplicitVRLittleEndian,
    (False, False): uid.ExplicitVRBigEndian,
}
_UNDEFINED_LENGTH = 0xFFFFFFFF

# Few real files follow the standard to the letter, and these warnings quote their tags.
warnings.filterwarnings("ignore", category=UserWarning, module="pydicom")
dicom_jpeg.register()


def read_dicom(content: bytes, window: Window | None) -> tuple[Image.Image, str]:
    """The image, and a name for its format. Of several frames it is the middle one."""
    file = dcmread(io.BytesIO(content), force=True)
    if not any(tag in file for tag in _PIXEL_TAGS):
        raise Refused("truncated" if _is_cut_short(file, len(content)) else NO_PIXELS)
    check_size(file.Columns, file.Rows)
    if not file.file_meta.get("TransferSyntaxUID"):
        file.file_meta.TransferSyntaxUID = _SYNTAX_OF_ENCODING[file.original_encoding]
    frames, colours = int(file.get("NumberOfFrames") or 1), file.PhotometricInterpretation
    stored = pixel_array(file, index=frames // 2)
    if colours in ("MONOCHROME1", "MONOCHROME2"):
        tones = _grey(stored, file, frames // 2, window)
        # Either tag asks for it, and both together still mean once.
        if colours == "MONOCHROME1" or file.get("PresentationLUTShape") == "INVERSE":
            tones = 255 - tones
    elif colours == "PALETTE COLOR":
        values = apply_color_lut(stored, file)[..., :3]
        # Some writers put 8-bit colours into 16-bit entries.
        tones = between(values, 0, 255 if values.max() < 256 else 2**16 - 1)
    elif colours in ("RGB", "YBR_FULL", "YBR_FULL_422", "YBR_ICT", "YBR_RCT"):
        tones = stored if stored.dtype == np.uint8 else in_used_range(stored)
    else:
        raise Refused(f"its colours are {colours}, which is not supported")
    return Image.fromarray(tones), "DICOM, several frames" if frames > 1 else "DICOM"


def patient_id(path: Path) -> str:
    """Empty if the file has none."""
    try:
        return str(dcmread(path, force=True, stop_before_pixels=True).get("PatientID") or "").strip()
    except Exception:
        return ""  # The damage is reported when its pixels are read.


def _grey(stored: np.ndarray, file: Dataset, frame: int, window: Window | None) -> np.ndarray:
    rescale, view = (_tags_of_frame(file, frame, name) for name in ("PixelValueTransformation", "FrameVOILUT"))
    if rescale.get("ModalityLUTSequence"):
        rescale.file_meta = file.file_meta
        values = apply_modality_lut(stored.astype(np.int64), rescale)
    else:
        values = stored * (_first(rescale, "RescaleSlope") or 1.0) + (_first(rescale, "RescaleIntercept") or 0)
    if window:
        return in_window(values, window)
    if view.get("VOILUTSequence"):
        return _through_table(values, view.VOILUTSequence[0], file.file_meta.TransferSyntaxUID.is_little_endian)
    centre, width = _first(view, "WindowCenter"), _first(view, "WindowWidth")
    if centre is not None and width is not None and width > 0:
        return in_window(values, (centre, width), str(view.get("VOILUTFunction") or "LINEAR").upper())
    if file.get("BitsStored", 32) <= 8 and not file.PixelRepresentation and np.array_equal(values, stored):
        return between(stored, 0, 2**file.BitsStored - 1)
    padding = file.get("PixelPaddingValue")
    if not isinstance(padding, int):
        return in_used_range(values)
    low, high = sorted([padding, limit if isinstance(limit := file.get("PixelPaddingRangeLimit"), int) else padding])
    return in_used_range(values, (stored < low) | (stored > high))


def _tags_of_frame(file: Dataset, frame: int, name: str) -> Dataset:
    """An enhanced file keeps them for each frame, or for all frames, in sequences that pydicom does not look into."""
    own = (file.get("PerFrameFunctionalGroupsSequence") or [])[frame : frame + 1]
    for group in [*own, *(file.get("SharedFunctionalGroupsSequence") or [])]:
        if found := group.get(f"{name}Sequence"):
            return found[0]
    return file


def _first(tags: Dataset, name: str) -> float | None:
    """Read from the raw text, since some devices write a decimal comma."""
    value = tags.get_item(name).value if name in tags else None
    value = value.decode("ascii").split("\\")[0].strip("\0 ").replace(",", ".") if isinstance(value, bytes) else value
    value = value[0] if isinstance(value, MultiValue) else value
    return None if value in (None, "") else float(value)


def _through_table(values: np.ndarray, table: Dataset, little_endian: bool) -> np.ndarray:
    """pydicom's own look-up wraps round where the index is larger than an entry can be."""
    count, first, _ = table.LUTDescriptor
    entries, count = table.LUTData, count or 2**16
    if isinstance(entries, bytes):
        entries = np.frombuffer(entries, f"{'><'[little_endian]}u{2 if len(entries) >= 2 * count else 1}")
    entries = np.array(entries, ndmin=1)[:count]
    tones = between(entries, 0, top_of(entries))
    return tones[(np.rint(values).astype(np.int64) - first).clip(0, len(entries) - 1)]


def _is_cut_short(file: Dataset, size: int) -> bool:
    """pydicom stops without a word where a file ends early."""
    if not len(file):
        return True
    last = file.get_item(max(file.keys()), keep_deferred=True)
    deflated = file.file_meta.get("TransferSyntaxUID") == uid.DeflatedExplicitVRLittleEndian
    if isinstance(last, RawDataElement) and last.length != _UNDEFINED_LENGTH and not deflated:
        return last.value_tell + last.length != size
    return "Rows" in file
