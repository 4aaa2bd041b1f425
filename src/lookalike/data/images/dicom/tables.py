"""DICOM's look-up tables: for the modality and the view (PS3.3 C.11.1, C.11.2), and palettes (C.7.6.3.1.5, C.7.9.2)."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np
from pydicom import DataElement

from lookalike.data.images.dicom.file import DicomFile
from lookalike.data.images.dicom.frame import Frame
from lookalike.data.images.tones import Curve, between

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
