"""The tones of a grey DICOM frame: PS3.3 C.11's rescale, window and inversion, in that order."""

from collections.abc import Callable, Iterator

import numpy as np
from pydicom import Dataset, uid
from pydicom.multival import MultiValue

from lookalike.data.images.dicom.file import DicomFile
from lookalike.data.images.dicom.frame import Frame
from lookalike.data.images.dicom.tables import Span, Table, read_table, words_of
from lookalike.data.images.raster import split
from lookalike.data.images.tones import Curve, Window, between, range_curve, top_of, used_range, window_curve

Mapping = Callable[[np.ndarray], np.ndarray]
# Their modality table leads back to the X-ray intensity, for measuring. The stored values are the ones to show.
_SHOWN_AS_STORED = (
    uid.XRayAngiographicImageStorage,
    uid.XRayRadiofluoroscopicImageStorage,
    uid.EnhancedXAImageStorage,
    uid.EnhancedXRFImageStorage,
    "1.2.840.10008.5.1.4.1.1.12.3",  # The retired bi-plane angiogram.
)


def grey_curve(frame: Frame, file: DicomFile, index: int, window: Window | None) -> Curve:
    modality, padding = _modality(frame, file, index), _padding(frame, file)

    def is_padding(stored: np.ndarray) -> np.ndarray:
        return (stored >= padding[0]) & (stored <= padding[1]) if padding else np.zeros(stored.shape, bool)

    def values() -> Iterator[np.ndarray]:
        return map(modality, split(frame.stored))

    def unpadded_range() -> Span | None:
        return used_range(modality(band[~is_padding(band)] if padding else band) for band in split(frame.stored))

    view = tags_of_frame(file.tags, index, "FrameVOILUT")
    if window:
        curve = window_curve(values(), window)
    elif view.get("VOILUTSequence"):
        # Its input is signed if the modality's output could be negative (C.11.2.1.1).
        ends = np.array([0, 2.0**frame.bits - 1]) - frame.is_signed * 2.0 ** (frame.bits - 1)
        table = _table(view.VOILUTSequence[0], file, bool(modality(ends).min() < 0), unpadded_range())
        curve = Table(table.first, between(table.entries, 0, top_of(table.entries)))
    elif own := own_window(view):
        curve = window_curve(values(), own, str(view.get("VOILUTFunction") or "LINEAR").upper())
    elif frame.bits <= 8 and not frame.is_signed and all(map(np.array_equal, values(), split(frame.stored))):
        curve = lambda values: between(values.astype(np.float32), 0, 2**frame.bits - 1)  # noqa: E731
    else:
        curve = range_curve(unpadded_range() or used_range(values()))
    inverted = is_inverted(file)
    # Padding is no part of the image (C.7.5.1.1.2), so it must not come out as the brightest thing in it.
    hidden = padding and (inverted or _lies_above(modality(np.array(padding)), unpadded_range()))

    def tones_of(stored: np.ndarray) -> np.ndarray:
        tones = 255 - curve(modality(stored)) if inverted else curve(modality(stored))
        return tones * ~is_padding(stored) if hidden else tones

    return tones_of


def measured_values(frame: Frame, file: DicomFile, index: int) -> np.ndarray:
    """In the modality's units, such as Hounsfield's."""
    return _modality(frame, file, index)(frame.stored)


def is_inverted(file: DicomFile) -> bool:
    """Either tag asks for it, and both together still mean once."""
    return file.tags.PhotometricInterpretation == "MONOCHROME1" or file.tags.get("PresentationLUTShape") == "INVERSE"


def _lies_above(values: np.ndarray, image: Span | None) -> bool:
    return image is None or bool(values.min() > image[1])


def _modality(frame: Frame, file: DicomFile, index: int) -> Mapping:
    as_stored = file.sop_class in _SHOWN_AS_STORED
    tags = Dataset() if as_stored else tags_of_frame(file.tags, index, "PixelValueTransformation")
    if tags.get("ModalityLUTSequence"):
        return _table(tags.ModalityLUTSequence[0], file, frame.is_signed, used_range(split(frame.stored)))
    slope, intercept = _first(tags, "RescaleSlope") or 1.0, _first(tags, "RescaleIntercept") or 0
    return lambda stored: stored * slope + intercept


def _table(item: Dataset, file: DicomFile, signed: bool, used: Span | None) -> Table:
    words = words_of(item["LUTData"], file.is_little_endian)
    return read_table(item["LUTDescriptor"], words, file.is_little_endian, signed, used or (0, 0))


def own_window(view: Dataset) -> Window | None:
    centre, width = _first(view, "WindowCenter"), _first(view, "WindowWidth")
    return (centre, width) if centre is not None and width is not None and width > 0 else None


def _padding(frame: Frame, file: DicomFile) -> Span | None:
    """The lowest and the highest stored value that is padding."""
    prefix = {"f4": "Float", "f8": "DoubleFloat"}.get(frame.stored.dtype.str[1:], "")
    names = f"{prefix}PixelPaddingValue", f"{prefix}PixelPaddingRangeLimit"
    elements = [file.tags[name] for name in names if file.tags.get(name) is not None]
    if file.tags.get(names[0]) is None:
        return None
    ends = [
        one.value if isinstance(one.value, int | float) else int(words_of(one, file.is_little_endian)[0])
        for one in elements
    ]
    # These are "US or SS": they have the sign of the pixels, whichever of the two they were written as.
    if frame.stored.dtype.kind == "i":
        ends = [_signed(int(end), frame.bits) for end in ends]
    elif frame.stored.dtype.kind == "u" and max(ends) < 0:
        ends = [end + 2**16 for end in ends]
    return min(ends), max(ends)


def _signed(value: int, bits: int) -> int:
    """From its two's complement in the stored bits, or in a word."""
    return next((value - 2**width for width in (bits, 16) if value >> (width - 1) == 1), value)


def tags_of_frame(file: Dataset, frame: int, name: str) -> Dataset:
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
