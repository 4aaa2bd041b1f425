"""From a DICOM frame's stored values to grey levels: rescaling, look-up tables, windows and inversion."""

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

# --- DICOM's look-up tables: for the modality and the view (PS3.3 C.11.1, C.11.2), and palettes (C.7.6.3.1.5, C.7.9.2).

Span = tuple[float, float]
_WORD = 2**16
_DISCRETE, _LINEAR, _INDIRECT = range(3)


@dataclass(frozen=True)
class Table:
    first: int
    """The value that its first entry is for. Those outside the table take its first or last entry."""
    entries: np.ndarray

    def __call__(self, values: np.ndarray) -> np.ndarray:
        whole = np.rint(values) if values.dtype.kind == "f" else values
        return self.entries[(whole.astype(np.int64) - self.first).clip(0, len(self.entries) - 1)]


def words_of(element: DataElement, little_endian: bool) -> np.ndarray:
    """uint16, whether it was written as US, SS or bytes. The VR is often a guess, of the writer or of pydicom."""
    if not isinstance(element.value, bytes):
        return np.array([] if element.is_empty else element.value, np.int64, ndmin=1).astype(np.uint16)
    content = element.value + bytes(len(element.value) % 2)
    return np.frombuffer(content, "<u2" if little_endian or element.VR in ("OB", "UN") else ">u2").astype(np.uint16)


def read_table(descriptor: DataElement, words: np.ndarray, little_endian: bool, signed: bool, used: Span) -> Table:
    """`signed` says whether its input can be negative, and `used` is the range that the image's values have."""
    count, first, bits = map(int, words_of(descriptor, little_endian))
    count = count or _WORD
    # Entries of 8 bits belong in pairs in a word, but are also found one in each.
    is_packed = len(words) < count and (bits <= 8 or len(words) == (count + 1) // 2)
    entries = (_bytes_of(words) if is_packed else words)[:count]
    if first >= _WORD // 2:
        # The input's sign decides (C.11.2.1.1), unless the table then misses the image and the other reading does not.
        readings = (first - _WORD, first) if signed else (first, first - _WORD)
        first = max(readings, key=lambda start: start <= used[1] and start + count > used[0])
    return Table(first, entries)


def palette_curve(frame: Frame, file: DicomFile) -> Curve:
    """From indices (H, W, 1) to tones (H, W, 3)."""
    tags, tables, used = file.tags, [], (frame.stored.min().item(), frame.stored.max().item())
    for colour in ("Red", "Green", "Blue"):
        descriptor, name = tags[f"{colour}PaletteColorLookupTableDescriptor"], f"{colour}PaletteColorLookupTableData"
        words = words_of(tags[name if name in tags else f"Segmented{name}"], file.is_little_endian)
        entries = words if name in tags else _expanded(words)
        tables.append(read_table(descriptor, entries, file.is_little_endian, frame.is_signed, used))
        count, _, bits = map(int, words_of(descriptor, file.is_little_endian))
        if len(tables[-1].entries) < min(count or _WORD, used[1] - tables[-1].first + 1):
            raise ValueError("its palette is shorter than its tags say")
    # Some writers put 8-bit colours into 16-bit entries, and some do the reverse.
    brightest = max(int(table.entries.max()) for table in tables)
    white = next(top for top in (255, 2**bits - 1, _WORD - 1) if brightest <= top)
    tones = [Table(table.first, between(table.entries, 0, white)) for table in tables]
    return lambda stored: np.dstack([table(stored) for table in tones])


def _bytes_of(words: np.ndarray) -> np.ndarray:
    return words.astype("<u2").view(np.uint8)


def _expanded(words: np.ndarray) -> np.ndarray:
    """The entries of a segmented table."""
    # It opens with the opcode 0 and a length, so the first word is 0 unless they are bytes.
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
    """The opcode and length of each, and where its values start."""
    while at + 2 < len(data):
        opcode, length = data[at : at + 2]
        yield opcode, length, at + 2
        at += 2 + {_DISCRETE: length, _LINEAR: 1}.get(opcode, 4 // unit)


# --- The tones of a grey DICOM frame: PS3.3 C.11's rescale, window and inversion, in that order.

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


# --- What a viewer's window controls need to know of a DICOM file.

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
