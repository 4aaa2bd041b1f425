"""Turning a DICOM frame's stored values into grey levels or palette colours.

A grey frame is rescaled, windowed and inverted, in that order (PS3.3 C.11). Look-up tables can replace the rescale
(C.11.1) and the window (C.11.2). Palettes are look-up tables too (C.7.6.3.1.5, C.7.9.2).
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import BinaryIO

import numpy as np
from pydicom import DataElement, Dataset, uid
from pydicom.multival import MultiValue

from lookalike.io.dicom.file import DicomFile, read_tags
from lookalike.io.dicom.frame import Frame, read_frame
from lookalike.io.raster import Curve, Window, between, range_curve, split, top_of, used_range, window_curve

Span = tuple[float, float]
"""The lowest and the highest value of a range."""
_WORD = 2**16
_DISCRETE, _LINEAR, _INDIRECT = range(3)

_Transform = Callable[[np.ndarray], np.ndarray]
# In these SOP classes, the modality table converts back to X-ray intensity, for measurements. The stored values are the
# right values to display.
_SHOWN_AS_STORED = (
    uid.XRayAngiographicImageStorage,
    uid.XRayRadiofluoroscopicImageStorage,
    uid.EnhancedXAImageStorage,
    uid.EnhancedXRFImageStorage,
    "1.2.840.10008.5.1.4.1.1.12.3",  # The retired bi-plane angiogram.
)

_SAMPLES_ALONG_A_SIDE = 512


@dataclass(frozen=True)
class _LookUpTable:
    first: int
    """The input value that maps to the first entry. Inputs outside the table map to its first or last entry."""
    entries: np.ndarray

    def __call__(self, values: np.ndarray) -> np.ndarray:
        whole = np.rint(values) if values.dtype.kind == "f" else values
        return self.entries[(whole.astype(np.int64) - self.first).clip(0, len(self.entries) - 1)]


def _words_of(element: DataElement, little_endian: bool) -> np.ndarray:
    """Return an element's values as uint16, whether they were written as US, SS or bytes.

    The value representation (VR) cannot be trusted, because it is often a guess by the writer or by pydicom.
    """
    if not isinstance(element.value, bytes):
        return np.array([] if element.is_empty else element.value, np.int64, ndmin=1).astype(np.uint16)
    content = element.value + bytes(len(element.value) % 2)
    return np.frombuffer(content, "<u2" if little_endian or element.VR in ("OB", "UN") else ">u2").astype(np.uint16)


def _read_table(
    descriptor: DataElement, words: np.ndarray, little_endian: bool, signed: bool, used: Span
) -> _LookUpTable:
    """Build a look-up table from its DICOM descriptor and its data, `words`.

    `signed` says whether the table's input can be negative, and `used` is the range of the image's values.
    """
    count, first, bits = map(int, _words_of(descriptor, little_endian))
    count = count or _WORD
    # The standard packs two 8-bit entries into each word, but some files have one entry in each word.
    is_packed = len(words) < count and (bits <= 8 or len(words) == (count + 1) // 2)
    entries = (_bytes_of(words) if is_packed else words)[:count]
    if first >= _WORD // 2:
        # The first mapped value is signed if the input is (C.11.2.1.1). The opposite reading is used only if it alone
        # makes the table overlap the image's values.
        readings = (first - _WORD, first) if signed else (first, first - _WORD)
        first = max(readings, key=lambda start: start <= used[1] and start + count > used[0])
    return _LookUpTable(first, entries)


def palette_curve(frame: Frame, file: DicomFile) -> Curve:
    """Return the function that maps a frame's palette indices, (H, W, 1), to uint8 RGB colours, (H, W, 3)."""
    tags, tables, used = file.tags, [], (frame.stored.min().item(), frame.stored.max().item())
    for colour in ("Red", "Green", "Blue"):
        descriptor, name = tags[f"{colour}PaletteColorLookupTableDescriptor"], f"{colour}PaletteColorLookupTableData"
        words = _words_of(tags[name if name in tags else f"Segmented{name}"], file.is_little_endian)
        entries = words if name in tags else _expand_segments(words)
        tables.append(_read_table(descriptor, entries, file.is_little_endian, frame.is_signed, used))
        count, _, bits = map(int, _words_of(descriptor, file.is_little_endian))
        if len(tables[-1].entries) < min(count or _WORD, used[1] - tables[-1].first + 1):
            raise ValueError("its palette is shorter than its tags say")
    # Some writers put 8-bit colours into 16-bit entries, and some do the reverse.
    brightest = max(int(table.entries.max()) for table in tables)
    white = next(top for top in (255, 2**bits - 1, _WORD - 1) if brightest <= top)
    levels = [_LookUpTable(table.first, between(table.entries, 0, white)) for table in tables]
    return lambda stored: np.dstack([table(stored) for table in levels])


def _bytes_of(words: np.ndarray) -> np.ndarray:
    return words.astype("<u2").view(np.uint8)


def _expand_segments(words: np.ndarray) -> np.ndarray:
    """Expand the segments of a segmented palette into its full list of entries."""
    # The data begin with the opcode 0 and a length. So the first word is 0, unless the data are bytes and not words.
    units = _bytes_of(words) if words[0] else words
    data, entries = units.tolist(), list[int]()
    for opcode, length, at in _segments(data, 0, units.itemsize):
        segments = [(opcode, length, at)]
        if opcode == _INDIRECT:
            offset = int.from_bytes(
                units[at : at + 4 // units.itemsize].astype(f"<u{units.itemsize}").tobytes(), "little"
            )
            segments = list(islice(_segments(data, offset // units.itemsize, units.itemsize), length))
        for kind, count, start in segments:
            if kind == _DISCRETE:
                entries += data[start : start + count]
            elif kind == _LINEAR and entries:
                entries += np.rint(np.linspace(entries[-1], data[start], count + 1)[1:]).astype(int).tolist()
            else:
                raise ValueError("its segmented palette is invalid")
            if len(entries) >= _WORD:
                return np.array(entries, np.uint16)
    return np.array(entries, np.uint16)


def _segments(data: list[int], at: int, unit: int) -> Iterator[tuple[int, int, int]]:
    """Yield the opcode and length of each palette segment from index `at` on, and the index where its values start."""
    while at + 2 < len(data):
        opcode, length = data[at : at + 2]
        yield opcode, length, at + 2
        at += 2 + {_DISCRETE: length, _LINEAR: 1}.get(opcode, 4 // unit)


def grey_curve(frame: Frame, file: DicomFile, index: int, window: Window | None) -> Curve:
    """Return the function that maps a grey frame's stored values to uint8 grey levels.

    It uses the first of these that exists: the user's `window`, the file's VOI look-up table, the file's window, the
    full scale of an 8-bit file without a rescale, or the range of the frame's values.
    """
    modality, padding = _modality_transform(frame, file, index), _padding_range(frame, file)

    def is_padding(stored: np.ndarray) -> np.ndarray:
        return _within(stored, padding) if padding else np.zeros(stored.shape, bool)

    def values() -> Iterator[np.ndarray]:
        return map(modality, split(frame.stored))

    def unpadded_range() -> Span | None:
        return used_range(modality(band[~is_padding(band)] if padding else band) for band in split(frame.stored))

    voi_tags = tags_of_frame(file.tags, index, "FrameVOILUT")
    if window:
        curve = window_curve(values(), window)
    elif voi_tags.get("VOILUTSequence"):
        # The table's input is signed if the modality transform could give negative values (C.11.2.1.1).
        ends = np.array([0, 2.0**frame.bits - 1]) - frame.is_signed * 2.0 ** (frame.bits - 1)
        table = _table_in(voi_tags.VOILUTSequence[0], file, bool(modality(ends).min() < 0), unpadded_range())
        curve = _LookUpTable(table.first, between(table.entries, 0, top_of(table.entries)))
    elif file_window := _stated_window(voi_tags):
        curve = window_curve(values(), file_window, str(voi_tags.get("VOILUTFunction") or "LINEAR").upper())
    elif frame.bits <= 8 and not frame.is_signed and all(map(np.array_equal, values(), split(frame.stored))):
        curve = lambda values: between(values.astype(np.float32), 0, 2**frame.bits - 1)  # noqa: E731
    else:
        curve = range_curve(unpadded_range() or used_range(values()))
    inverted = is_inverted(file)
    # Padding is not part of the image (C.7.5.1.1.2), so it is made black if it would be the brightest area.
    hides_padding = padding and (inverted or _lies_above(modality(np.array(padding)), unpadded_range()))

    def grey_levels_of(stored: np.ndarray) -> np.ndarray:
        levels = 255 - curve(modality(stored)) if inverted else curve(modality(stored))
        return levels * ~is_padding(stored) if hides_padding else levels

    return grey_levels_of


def measured_values(frame: Frame, file: DicomFile, index: int) -> np.ndarray:
    """Return a frame's values in the units of its modality, such as Hounsfield units for CT."""
    return _modality_transform(frame, file, index)(frame.stored)


def padding_in(frame: Frame, file: DicomFile) -> np.ndarray | None:
    """Return which pixels of a frame are padding, or None if the file declares no padding."""
    padding = _padding_range(frame, file)
    return _within(frame.stored, padding) if padding else None


def states_window(tags: Dataset, index: int) -> bool:
    """Return whether a file says how to display this frame, by a window or a look-up table."""
    voi_tags = tags_of_frame(tags, index, "FrameVOILUT")
    return "VOILUTSequence" in voi_tags or bool("WindowWidth" in voi_tags and voi_tags.get_item("WindowWidth").value)


def is_inverted(file: DicomFile) -> bool:
    """Return whether low values are displayed as white. Either of two tags can say so, and both do not cancel out."""
    return file.tags.PhotometricInterpretation == "MONOCHROME1" or file.tags.get("PresentationLUTShape") == "INVERSE"


def _within(values: np.ndarray, span: Span) -> np.ndarray:
    return (values >= span[0]) & (values <= span[1])


def _lies_above(values: np.ndarray, image: Span | None) -> bool:
    return image is None or bool(values.min() > image[1])


def _modality_transform(frame: Frame, file: DicomFile, index: int) -> _Transform:
    """Return the function from a frame's stored values to its modality's units, by look-up table or by rescaling."""
    as_stored = file.sop_class in _SHOWN_AS_STORED
    tags = Dataset() if as_stored else tags_of_frame(file.tags, index, "PixelValueTransformation")
    if tags.get("ModalityLUTSequence"):
        return _table_in(tags.ModalityLUTSequence[0], file, frame.is_signed, used_range(split(frame.stored)))
    slope, intercept = first_number(tags, "RescaleSlope") or 1.0, first_number(tags, "RescaleIntercept") or 0
    return lambda stored: stored * slope + intercept


def _table_in(item: Dataset, file: DicomFile, signed: bool, used: Span | None) -> _LookUpTable:
    words = _words_of(item["LUTData"], file.is_little_endian)
    return _read_table(item["LUTDescriptor"], words, file.is_little_endian, signed, used or (0, 0))


def _stated_window(tags: Dataset) -> Window | None:
    """Return the first window that the tags state, as (centre, width), or None if they state no valid window."""
    centre, width = first_number(tags, "WindowCenter"), first_number(tags, "WindowWidth")
    return (centre, width) if centre is not None and width is not None and width > 0 else None


def _padding_range(frame: Frame, file: DicomFile) -> Span | None:
    """Return the lowest and the highest stored value that mean padding, or None if the file declares no padding."""
    prefix = {"f4": "Float", "f8": "DoubleFloat"}.get(frame.stored.dtype.str[1:], "")
    names = f"{prefix}PixelPaddingValue", f"{prefix}PixelPaddingRangeLimit"
    elements = [file.tags[name] for name in names if file.tags.get(name) is not None]
    if file.tags.get(names[0]) is None:
        return None
    ends = [
        element.value if isinstance(element.value, int | float) else int(_words_of(element, file.is_little_endian)[0])
        for element in elements
    ]
    # Padding values have the sign of the pixels, whether they were written as unsigned (US) or as signed (SS).
    if frame.stored.dtype.kind == "i":
        ends = [_signed(int(end), frame.bits) for end in ends]
    elif frame.stored.dtype.kind == "u" and max(ends) < 0:
        ends = [end + 2**16 for end in ends]
    return min(ends), max(ends)


def _signed(value: int, bits: int) -> int:
    """Read a value as a two's complement number of `bits` bits, or else of 16 bits."""
    return next((value - 2**width for width in (bits, 16) if value >> (width - 1) == 1), value)


def tags_of_frame(file: Dataset, frame: int, name: str) -> Dataset:
    """Return the data set that holds one frame's tags of the functional group `name`, such as `PlanePosition`.

    An enhanced DICOM file keeps these tags in a per-frame or a shared sequence. For any other file, the result is the
    file's top-level data set.
    """
    per_frame = (file.get("PerFrameFunctionalGroupsSequence") or [])[frame : frame + 1]
    for group in [*per_frame, *(file.get("SharedFunctionalGroupsSequence") or [])]:
        if sequence := group.get(f"{name}Sequence"):
            return sequence[0]
    return file


def first_number(tags: Dataset, name: str) -> float | None:
    """Return a tag's first number, or None. The raw text is parsed, since some devices write a decimal comma."""
    value = tags.get_item(name).value if name in tags else None
    value = value.decode("ascii").split("\\")[0].strip("\0 ").replace(",", ".") if isinstance(value, bytes) else value
    value = value[0] if isinstance(value, MultiValue) else value
    return None if value in (None, "") else float(value)


def range_and_window(stream: BinaryIO) -> tuple[Span, Window | None] | None:
    """Return the approximate range of values and the stated window of the middle frame, for a viewer's controls.

    The window is None if the file states none. The whole result is None for a colour image.
    """
    file = read_tags(stream)
    if not str(file.tags.get("PhotometricInterpretation")).startswith("MONOCHROME"):
        return None
    frame = read_frame(file, index := file.frames // 2)
    step = max(1, max(frame.stored.shape) // _SAMPLES_ALONG_A_SIDE)
    span = used_range([measured_values(replace(frame, stored=frame.stored[::step, ::step]), file, index)])
    return (span, _stated_window(tags_of_frame(file.tags, index, "FrameVOILUT"))) if span else None
