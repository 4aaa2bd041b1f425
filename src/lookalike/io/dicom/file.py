"""The tags of a DICOM file, read without its pixels."""

import io
import struct
import sys
import zlib
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO, cast

from pydicom import Dataset, dcmread, uid
from pydicom.dataelem import RawDataElement
from pydicom.encaps import parse_basic_offsets, parse_fragments
from pydicom.filereader import read_dataset, read_preamble

from lookalike.io.faults import NO_PIXELS, NOT_AN_IMAGE, stop_if_passing
from lookalike.io.formats import DICOM_MARK_ENDS, is_dicom
from lookalike.io.formats.tiff import SIDE_PICTURE
from lookalike.io.raster import Refused

# --- A deflated data set as a file that can be searched, since pydicom would inflate all of its frames in memory.

_PIECE = 2**20


class Inflated(io.RawIOBase):
    """What `packed` holds from where it stands. Only the latest piece is kept, so going back starts anew."""

    def __init__(self, packed: BinaryIO) -> None:
        self._packed, self._origin, self._at = packed, packed.tell(), 0
        self._rewind()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_END:
            self._inflate_to(sys.maxsize)
        self._at = offset + (0, self._at, self._start + len(self._piece))[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        done = 0
        while done < len(buffer):
            self._inflate_to(self._at)
            if not (part := self._piece[self._at - self._start :][: len(buffer) - done]):
                break
            buffer[done : done + len(part)] = part
            done, self._at = done + len(part), self._at + len(part)
        return done

    def _rewind(self) -> None:
        self._packed.seek(self._origin)
        self._inflater, self._start, self._piece = zlib.decompressobj(-zlib.MAX_WBITS), 0, memoryview(b"")

    def _inflate_to(self, at: int) -> None:
        if at < self._start:
            self._rewind()
        while at >= self._start + len(self._piece) and not self._inflater.eof:
            data = self._inflater.unconsumed_tail or self._packed.read(_PIECE)
            self._start += len(self._piece)
            self._piece = memoryview(self._inflater.decompress(data, _PIECE))
            if not data and not self._piece:
                raise Refused("truncated")


# --- The tags of a DICOM file that holds an image, with its pixels left on the disk.

UNDEFINED_LENGTH = 0xFFFFFFFF
_PIXEL_TAGS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")
_SYNTAX_OF_ENCODING: dict[Any, uid.UID] = {
    (True, True): uid.ImplicitVRLittleEndian,
    (False, True): uid.ExplicitVRLittleEndian,
    (False, False): uid.ExplicitVRBigEndian,
}
# Their pixels are results that were worked out for another image. Reformats and secondary captures are images.
_DERIVED_CLASSES = {
    uid.SegmentationStorage: "segmentation",
    "1.2.840.10008.5.1.4.1.1.66.7": "label map segmentation",
    "1.2.840.10008.5.1.4.1.1.66.8": "height map segmentation",
    uid.RTDoseStorage: "radiotherapy dose",
    uid.ParametricMapStorage: "parametric map",
}
_CLASS_OF_MODALITY = {
    "SEG": uid.SegmentationStorage,
    "RTDOSE": uid.RTDoseStorage,
    "XA": uid.XRayAngiographicImageStorage,
    "RF": uid.XRayRadiofluoroscopicImageStorage,
}
_SIDE_PICTURES = frozenset(["LABEL", "OVERVIEW", "THUMBNAIL"])
# In MR, a LABEL image is one of arterial spin labelling.
_MODALITIES_OF_SLIDES = ("SM", "GM", "XC", "OT", "")
_STANDARD_ROOT = "1.2.840.10008."
_READ_WHEN_USED = 2**20


@dataclass(frozen=True)
class DicomFile:
    tags: Dataset
    sop_class: str
    syntax: uid.UID
    stream: BinaryIO
    pixels: RawDataElement
    """Where in `stream` they are."""

    @property
    def derived(self) -> str:
        """Why a data set passes it over, or nothing."""
        return f"{NOT_AN_IMAGE}a DICOM {_DERIVED_CLASSES[self.sop_class]}" if self.sop_class in _DERIVED_CLASSES else ""

    @property
    def is_derived_capture(self) -> bool:
        """As a dose report or a saved screen is, but so is many an exported radiograph."""
        return self.sop_class == uid.SecondaryCaptureImageStorage and "DERIVED" in (self.tags.get("ImageType") or ())

    @property
    def frames(self) -> int:
        return int(self.tags.get("NumberOfFrames") or 1)

    @property
    def is_slide(self) -> bool:
        """Whether it is a level of a whole slide, whose frames are tiles."""
        return self.sop_class == uid.VLWholeSlideMicroscopyImageStorage

    def indexed(self) -> "DicomFile":
        """Adds a table of the frames' offsets if there is none, since pydicom would walk the file for each frame."""
        if self.pixels.length == UNDEFINED_LENGTH and "ExtendedOffsetTable" not in self.tags:
            self.stream.seek(self.pixels.value_tell)
            if not parse_basic_offsets(self.stream) and len(starts := parse_fragments(self.stream)[1]) == self.frames:
                lengths = []
                for start in starts:
                    self.stream.seek(start + 4)
                    lengths.append(int.from_bytes(self.stream.read(4), "little"))
                self.tags.ExtendedOffsetTable = struct.pack(f"<{len(starts)}Q", *(at - starts[0] for at in starts))
                self.tags.ExtendedOffsetTableLengths = struct.pack(f"<{len(starts)}Q", *lengths)
        return self

    @property
    def is_little_endian(self) -> bool:
        return self.pixels.is_little_endian


def read_tags(stream: BinaryIO) -> DicomFile:
    stream.seek(0)
    read_preamble(stream, force=True)
    meta = read_dataset(stream, False, True, stop_when=lambda tag, *_: tag >> 16 != 2)
    if (syntax := meta.get("TransferSyntaxUID")) == uid.DeflatedExplicitVRLittleEndian:
        stream, syntax = cast(BinaryIO, Inflated(stream)), uid.ExplicitVRLittleEndian
    stream.seek(0)
    tags = dcmread(cast(BinaryIO, _Nameless(stream)), force=True, defer_size=_READ_WHEN_USED)
    size, names = stream.seek(0, io.SEEK_END), [name for name in _PIXEL_TAGS if name in tags]
    if not names:
        raise Refused("truncated" if _is_cut_short(tags, size) else NO_PIXELS)
    kind = str(tags.get("SOPClassUID") or meta.get("MediaStorageSOPClassUID") or "")
    # The modality decides where the class is missing or a maker's own. A result may also keep any image's class.
    by_modality = _CLASS_OF_MODALITY.get(str(tags.get("Modality")), kind)
    if not kind.startswith(_STANDARD_ROOT) or (by_modality in _DERIVED_CLASSES and kind not in _DERIVED_CLASSES):
        kind = by_modality
    if _is_side_picture(tags, kind):
        raise Refused(SIDE_PICTURE)
    pixels = tags.get_item(names[0], keep_deferred=True)
    if not isinstance(pixels, RawDataElement) or _end_of(pixels) > size:
        raise Refused("truncated")
    return DicomFile(tags, kind, syntax or _SYNTAX_OF_ENCODING[tags.original_encoding], stream, pixels)


def _is_side_picture(tags: Dataset, sop_class: str) -> bool:
    """A slide's label, overview or thumbnail. It can show the patient's name, so no reader gets its pixels."""
    stated = tags.get("ImageType") or ()
    types = {str(word).strip().upper() for word in ([stated] if isinstance(stated, str) else stated)}
    if sop_class == uid.VLWholeSlideMicroscopyImageStorage:
        shows_label = tags.get("SpecimenLabelInImage") == "YES" and "VOLUME" not in types
        return bool(shows_label or types & {*_SIDE_PICTURES, "LOCALIZER"})
    return bool(types & _SIDE_PICTURES) and (tags.get("Modality") or "") in _MODALITIES_OF_SLIDES


class _Nameless:
    """pydicom fetches a large value when it is used: by the file's name, which may have moved on, if it sees one."""

    def __init__(self, stream: BinaryIO) -> None:
        self.read, self.seek, self.tell = stream.read, stream.seek, stream.tell


def _end_of(element: RawDataElement) -> int:
    return element.value_tell + (0 if element.length == UNDEFINED_LENGTH else element.length)


def _is_cut_short(tags: Dataset, size: int) -> bool:
    """pydicom stops without a word where a file ends early."""
    if not len(tags):
        return True
    last = tags.get_item(max(tags.keys()), keep_deferred=True)
    if isinstance(last, RawDataElement) and last.length != UNDEFINED_LENGTH:
        return _end_of(last) != size
    return "Rows" in tags


# --- A DICOM slide is a set of files: one for each level of the scan, and others for its label and overview.

_REMEMBERED_FILES = 100_000


def one_file_for_each_slide(files: Iterable[Path]) -> list[Path]:
    """The largest level stands for its slide. Files that are no level of a DICOM slide all stay."""
    slides: dict[object, list[tuple[int, Path]]] = defaultdict(list)
    for file in files:
        series, width = _level(file)
        slides[(file.parent, series) if series else file].append((-width, file))
    return [min(levels)[1] for levels in slides.values()]


def levels_of(file: Path) -> list[Path]:
    """The files in its folder that hold the scan of the same slide. Empty if it is no level of a DICOM slide."""
    series = _level(file)[0]
    return [other for other in sorted(file.parent.iterdir()) if _level(other)[0] == series] if series else []


def _level(file: Path) -> tuple[str, int]:
    """The series and the width of a level. Any other file has no series."""
    if not file.is_file():
        return "", 0
    status = file.stat()
    return _read_level(file, (status.st_size, status.st_mtime_ns, status.st_ctime_ns))


@lru_cache(_REMEMBERED_FILES)
def _read_level(file: Path, stamp: tuple[int, ...]) -> tuple[str, int]:
    try:
        with file.open("rb") as stream:
            if is_dicom(stream.read(DICOM_MARK_ENDS)) and (found := read_tags(stream)).is_slide:
                return str(found.tags.SeriesInstanceUID), int(found.tags.TotalPixelMatrixColumns)
    except Exception as error:
        stop_if_passing(error, file)
    return "", 0
