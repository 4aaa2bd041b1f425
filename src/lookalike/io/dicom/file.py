"""Reading the tags of a DICOM file without its pixels, and finding the files that make up a DICOM slide.

A DICOM slide has one file for each pyramid level of the scan, and other files for its label and overview.
"""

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
from lookalike.io.stamps import file_stamp

_BYTES_IN_A_PIECE = 2**20

UNDEFINED_LENGTH = 0xFFFFFFFF
_PIXEL_TAGS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")
_SYNTAX_OF_ENCODING: dict[Any, uid.UID] = {
    (True, True): uid.ImplicitVRLittleEndian,
    (False, True): uid.ExplicitVRLittleEndian,
    (False, False): uid.ExplicitVRBigEndian,
}
# The pixels of these SOP classes are results that were computed from another image. Reformats and secondary captures
# count as images, and are not listed.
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
# The image type LABEL means a slide's label only in these modalities. In MR, it means arterial spin labelling.
_MODALITIES_OF_SLIDES = ("SM", "GM", "XC", "OT", "")
_STANDARD_ROOT = "1.2.840.10008."
_DEFERRED_FROM_BYTES = 2**20

_REMEMBERED_FILES = 100_000


class _InflatingStream(io.RawIOBase):
    """A seekable stream that decompresses a deflated DICOM data set, starting at the current position of `packed`.

    pydicom would decompress all frames into memory. This stream keeps only the latest piece, so seeking backwards
    decompresses from the start again.
    """

    def __init__(self, packed: BinaryIO) -> None:
        self._packed, self._origin, self._position = packed, packed.tell(), 0
        self._rewind()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_END:
            self._inflate_to(sys.maxsize)
        self._position = offset + (0, self._position, self._start + len(self._piece))[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        done = 0
        while done < len(buffer):
            self._inflate_to(self._position)
            if not (part := self._piece[self._position - self._start :][: len(buffer) - done]):
                break
            buffer[done : done + len(part)] = part
            done, self._position = done + len(part), self._position + len(part)
        return done

    def _rewind(self) -> None:
        self._packed.seek(self._origin)
        self._inflater, self._start, self._piece = zlib.decompressobj(-zlib.MAX_WBITS), 0, memoryview(b"")

    def _inflate_to(self, position: int) -> None:
        if position < self._start:
            self._rewind()
        while position >= self._start + len(self._piece) and not self._inflater.eof:
            data = self._inflater.unconsumed_tail or self._packed.read(_BYTES_IN_A_PIECE)
            self._start += len(self._piece)
            self._piece = memoryview(self._inflater.decompress(data, _BYTES_IN_A_PIECE))
            if not data and not self._piece:
                raise Refused("truncated")


@dataclass(frozen=True)
class DicomFile:
    """The tags of an open DICOM file that holds an image. Its pixels stay on disk until a frame is read."""

    tags: Dataset
    sop_class: str
    syntax: uid.UID
    stream: BinaryIO
    pixels: RawDataElement
    """The unread pixel data element, which gives the offset and the length of the pixels in `stream`."""

    @property
    def derived(self) -> str:
        """The reason why data sets skip this file, if it is a derived object such as a segmentation, or else ""."""
        return f"{NOT_AN_IMAGE}a DICOM {_DERIVED_CLASSES[self.sop_class]}" if self.sop_class in _DERIVED_CLASSES else ""

    @property
    def is_derived_capture(self) -> bool:
        """Whether the file is a secondary capture that is marked DERIVED.

        Dose reports and screenshots are such captures, but so are many exported radiographs.
        """
        return self.sop_class == uid.SecondaryCaptureImageStorage and "DERIVED" in (self.tags.get("ImageType") or ())

    @property
    def frames(self) -> int:
        return int(self.tags.get("NumberOfFrames") or 1)

    @property
    def is_slide(self) -> bool:
        """Whether the file is a pyramid level of a whole slide. The frames of such a file are tiles."""
        return self.sop_class == uid.VLWholeSlideMicroscopyImageStorage

    def indexed(self) -> "DicomFile":
        """Add a table of the compressed frames' offsets to the tags if the file has none, and return this object.

        Without that table, pydicom would scan the file again for each frame.
        """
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
    """Parse a DICOM file's tags. Refuse a file that is truncated, has no pixels, or is a slide's label or overview."""
    stream.seek(0)
    read_preamble(stream, force=True)
    meta = read_dataset(stream, False, True, stop_when=lambda tag, *_: tag >> 16 != 2)
    if (syntax := meta.get("TransferSyntaxUID")) == uid.DeflatedExplicitVRLittleEndian:
        stream, syntax = cast(BinaryIO, _InflatingStream(stream)), uid.ExplicitVRLittleEndian
    stream.seek(0)
    tags = dcmread(cast(BinaryIO, _NamelessStream(stream)), force=True, defer_size=_DEFERRED_FROM_BYTES)
    size, names = stream.seek(0, io.SEEK_END), [name for name in _PIXEL_TAGS if name in tags]
    if not names:
        raise Refused("truncated" if _is_cut_short(tags, size) else NO_PIXELS)
    sop_class = str(tags.get("SOPClassUID") or meta.get("MediaStorageSOPClassUID") or "")
    # The modality decides if the SOP class is missing or private. It also decides for a derived object, which may have
    # kept the SOP class of its source image.
    by_modality = _CLASS_OF_MODALITY.get(str(tags.get("Modality")), sop_class)
    if not sop_class.startswith(_STANDARD_ROOT) or (
        by_modality in _DERIVED_CLASSES and sop_class not in _DERIVED_CLASSES
    ):
        sop_class = by_modality
    if _is_side_picture(tags, sop_class):
        raise Refused(SIDE_PICTURE)
    pixels = tags.get_item(names[0], keep_deferred=True)
    if not isinstance(pixels, RawDataElement) or _end_of(pixels) > size:
        raise Refused("truncated")
    return DicomFile(tags, sop_class, syntax or _SYNTAX_OF_ENCODING[tags.original_encoding], stream, pixels)


def _is_side_picture(tags: Dataset, sop_class: str) -> bool:
    """Return whether the file is a slide's label, overview or thumbnail. Those can show the patient's name."""
    stated = tags.get("ImageType") or ()
    types = {str(word).strip().upper() for word in ([stated] if isinstance(stated, str) else stated)}
    if sop_class == uid.VLWholeSlideMicroscopyImageStorage:
        shows_label = tags.get("SpecimenLabelInImage") == "YES" and "VOLUME" not in types
        return bool(shows_label or types & {*_SIDE_PICTURES, "LOCALIZER"})
    return bool(types & _SIDE_PICTURES) and (tags.get("Modality") or "") in _MODALITIES_OF_SLIDES


class _NamelessStream:
    """A stream that hides its file name from pydicom.

    pydicom reads a large value only when it is used. If it sees a name, it opens that path again, although the file
    there may have changed.
    """

    def __init__(self, stream: BinaryIO) -> None:
        self.read, self.seek, self.tell = stream.read, stream.seek, stream.tell


def _end_of(element: RawDataElement) -> int:
    return element.value_tell + (0 if element.length == UNDEFINED_LENGTH else element.length)


def _is_cut_short(tags: Dataset, size: int) -> bool:
    """Return whether a file without pixel data is truncated. pydicom reports no error if a file ends early."""
    if not len(tags):
        return True
    last = tags.get_item(max(tags.keys()), keep_deferred=True)
    if isinstance(last, RawDataElement) and last.length != UNDEFINED_LENGTH:
        return _end_of(last) != size
    return "Rows" in tags


def one_file_for_each_slide(files: Iterable[Path]) -> list[Path]:
    """Keep only the file of the largest level of each DICOM slide. Files that are not such levels are all kept."""
    slides: dict[object, list[tuple[int, Path]]] = defaultdict(list)
    for file in files:
        series, width = _slide_level(file)
        slides[(file.parent, series) if series else file].append((-width, file))
    return [min(levels)[1] for levels in slides.values()]


def levels_of(file: Path) -> list[Path]:
    """Return the files in the same folder that hold levels of the same DICOM slide, or `[]` for any other file."""
    series = _slide_level(file)[0]
    return [other for other in sorted(file.parent.iterdir()) if _slide_level(other)[0] == series] if series else []


def _slide_level(file: Path) -> tuple[str, int]:
    """Return the series UID and the width of a DICOM slide's level, or `("", 0)` for any other file."""
    return _read_slide_level(file, file_stamp(file)) if file.is_file() else ("", 0)


@lru_cache(_REMEMBERED_FILES)
def _read_slide_level(file: Path, stamp: tuple[int, ...]) -> tuple[str, int]:
    try:
        with file.open("rb") as stream:
            if is_dicom(stream.read(DICOM_MARK_ENDS)) and (dicom := read_tags(stream)).is_slide:
                return str(dicom.tags.SeriesInstanceUID), int(dicom.tags.TotalPixelMatrixColumns)
    except Exception as error:
        stop_if_passing(error, file)
    return "", 0
