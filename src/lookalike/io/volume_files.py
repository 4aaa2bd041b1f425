"""Reading files that hold whole volumes: NIfTI through NiBabel, and NRRD and MetaImage through SimpleITK."""

import gzip
import math
import re
import tempfile
import threading
import weakref
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured

from lookalike.io.faults import (
    PastLimit,
    check_slices,
    filling_temporary_file,
    stop_if_passing,
    temporary_copy,
    using_temporary_folder,
    write_at,
)
from lookalike.io.grey_scales import ScanRules, Unit
from lookalike.io.raster import Refused, Unsupported
from lookalike.io.reader import VOLUME_SUFFIXES, AnyImage, Source, reading
from lookalike.io.volumes import LPS_TO_RAS, Volume

SEQUENCE_WORD = r"t1(?:ce?|gd|n|w|pre|post)?|t2(?:w|f|starw?)?|flair|pdw?|dwi|adc|hbv|swi"
"""A pattern for the usual names of MR sequences, in lower case."""
_SEQUENCE_IN_A_NAME = re.compile(rf"(?:(?P<study>.*?)[_\-. ])??(?P<sequence>{SEQUENCE_WORD}|000\d)", re.IGNORECASE)
# These formats have no field for the modality. BIDS states it as the last word of the name, and so does autoPET.
_UNIT_OF_LAST_WORD: dict[str, Unit] = {"pet": "activity", "suv": "SUV"}
_NO_ORIENTATION = "it states no orientation, so left and right may be swapped"
_NIFTI, _NRRD, _METAIMAGE = ".nii", ".nrrd", ".mha"
_FORMAT_OF_SUFFIX = {".gz": _NIFTI, ".nhdr": _NRRD, ".mhd": _METAIMAGE}
_GZIP, _HEADER_BYTES = b"\x1f\x8b", 2**20
_MILLIMETRES = {"meter": 1000, "micron": 0.001}
_DATA_FILE = re.compile(rb"^\s*(?:ElementDataFile\s*[=:]|data ?file\s*:)[ \t]*(.*?)\s*$", re.MULTILINE | re.IGNORECASE)
_STATED_DIRECTIONS = re.compile(rb"^(space directions *:|(TransformMatrix|Orientation|Rotation) *=)", re.MULTILINE)
# SimpleITK decodes a whole file at once, so these formats have a limit that NIfTI does not need.
_MOST_BYTES_AT_ONCE = 10**9


def is_volume_file(image: AnyImage) -> bool:
    """Return whether this is a NIfTI, NRRD or MetaImage file, by a path's suffix or by the first bytes."""
    if isinstance(image, Path):
        return image.name.lower().endswith(VOLUME_SUFFIXES) and not image.is_dir()
    return isinstance(image.content, bytes) and _format_of(image.content) is not None


def study_and_sequence(name: str) -> tuple[str, str] | None:
    """Split a file name such as `case7_flair.nii.gz` into its study and its sequence, if it names a sequence."""
    match = _SEQUENCE_IN_A_NAME.fullmatch(_stem(name))
    return (match["study"] or "", match["sequence"].lower()) if match else None


def _stem(name: str) -> str:
    """Return the name of a volume's file without its suffix, or "" for the name of any other file."""
    return next((name[: -len(suffix)] for suffix in VOLUME_SUFFIXES if name.lower().endswith(suffix)), "")


def _unit_in_name(name: str) -> Unit:
    return _UNIT_OF_LAST_WORD.get(re.split(r"[_\-. ]", _stem(name).lower())[-1], "unknown")


def read_volumes(image: AnyImage, rules: ScanRules = "series") -> tuple[list[Volume], list[str]]:
    """Open a file of volumes. Return a volume for each time point or channel, and any problems with its geometry."""
    path, source = (image, image) if isinstance(image, Path) else (Path(image.name), image.content)
    assert isinstance(source, Source)
    sequence = (study_and_sequence(path.name) or ("", ""))[1]
    unit: Unit = "unknown" if rules == "0.2" else _unit_in_name(path.name)
    with reading(path):
        file = _NiftiFile(path, source) if _format_of(source) == _NIFTI else _ItkFile(path, source)
        places, volumes = list(np.ndindex(file.shape[3:])), []
        # Time points share one grey scale. Channels do not, since each may measure something different.
        are_time_points = file.shape[2] == 1 or file.has_times
        for number, place in enumerate(places):
            volume = Volume(
                (file.shape[0], file.shape[1], file.shape[2]),
                partial(file.frame, place),
                file.affine,
                unit="grey level" if file.is_colour else unit,
                is_colour=file.is_colour,
                sequence=sequence if are_time_points or not places[1:] else f"{sequence} channel {number}".strip(),
                rules=rules,
            )
            volume.header = file.header
            volume.states_spacing = file.is_oriented or set(volume.spacing) != {1}
            volumes.append(volume)
        for volume in volumes if are_time_points and volumes[1:] else ():
            volume.share_range(volumes)
        return volumes, [] if file.is_oriented else [_NO_ORIENTATION]


def data_file_of(path: Path) -> Path | None:
    """Return the file beside a `.mhd` or `.nhdr` header that holds its voxels. Return None for any other file."""
    if path.suffix.lower() not in (_NRRD, _METAIMAGE, ".nhdr", ".mhd"):
        return None
    try:
        name = _name_of_data_file(_text_header(path))
    except OSError as error:
        stop_if_passing(error, path)
        return None  # The error is reported when the volume is read.
    return path.with_name(name) if name and _is_plain_name(name) else None


def _format_of(source: Source) -> str | None:
    if isinstance(source, Path):
        return _FORMAT_OF_SUFFIX.get(source.suffix.lower(), source.suffix.lower())
    start = source[:4096]
    if start.startswith(_GZIP):
        with suppress(zlib.error):
            start = zlib.decompressobj(16 + zlib.MAX_WBITS).decompress(start, 1024)
    elif start.startswith((b"NRRD000", b"ObjectType", b"NDims")):
        return _NRRD if start.startswith(b"NRRD") else _METAIMAGE
    return _NIFTI if start[344:348] == b"n+1\0" or start[4:8] == b"n+2\0" else None


def _open(source: Source) -> IO[bytes]:
    return source.open("rb") if isinstance(source, Path) else BytesIO(source)


class _NiftiFile:
    """An open NIfTI file, which is read one frame at a time."""

    def __init__(self, path: Path, source: Source) -> None:
        import nibabel

        self._path, self._lock = path, threading.Lock()
        with _open(source) as packed:
            is_compressed = packed.read(2) == _GZIP
            packed.seek(0)
            stream: Any = gzip.open(packed) if is_compressed else packed  # noqa: SIM115 (`packed` holds the file)
            is_nifti2 = nibabel.Nifti2Header.may_contain_header(stream.read(nibabel.Nifti2Header.sizeof_hdr))
            kind = nibabel.Nifti2Image if is_nifti2 else nibabel.Nifti1Image
            stream.seek(0)
            stated = kind.header_class(stream.read(kind.header_class.sizeof_hdr)).get_data_shape()
            self.shape: tuple[int, ...] = (*stated, 1, 1)[: max(3, len(stated))]
            check_slices(path, math.prod(self.shape[2:]), (self.shape[0], self.shape[1]))
            stream.seek(0)
            # A compressed file can be read only from its start, so it is unpacked into a temporary file.
            self._stream = temporary_copy(stream) if is_compressed else _open(source)
        weakref.finalize(self, self._stream.close)
        image: Any = kind.from_file_map(kind.make_file_map({"image": self._stream}), mmap=False)  # type: ignore[dict-item]
        self._values, self.header = image.dataobj, image.header
        if self._stream.seek(0, 2) < self._values.offset + math.prod(self.shape) * self._values.dtype.itemsize:
            raise ValueError("it has fewer voxels than its header says")
        self.is_colour = bool(self._values.dtype.names)
        if not self.is_colour and self._values.dtype.kind not in "uif":
            raise Unsupported("values: NIfTI with complex numbers. Save their magnitude")
        length_unit, time_unit = self.header.get_xyzt_units()
        self.affine = np.diag([*[_MILLIMETRES.get(length_unit, 1)] * 3, 1]) @ image.affine
        self.has_times = time_unit != "unknown"
        self.is_oriented = bool(self.header["qform_code"] or self.header["sform_code"])

    def frame(self, volume_index: tuple[int, ...], index: int) -> np.ndarray:
        """Return frame `index` of the volume that `volume_index` selects along the fourth and further axes."""
        with self._lock, reading(self._path):
            values = np.asarray(self._values[(slice(None), slice(None), index, *volume_index)[: self._values.ndim]])
        return structured_to_unstructured(values)[..., :3] if self.is_colour else values


class _ItkFile:
    """A NRRD or MetaImage file. It is decoded once into a temporary file, and read from there one frame at a time."""

    header = None

    def __init__(self, path: Path, source: Source) -> None:
        import SimpleITK

        self._lock, text = threading.Lock(), _text_header(source)
        _check_data_file(_name_of_data_file(text), source)
        reader = SimpleITK.ImageFileReader()
        reader.SetImageIO("NrrdImageIO" if _format_of(source) == _NRRD else "MetaImageIO")
        with _as_file(source) as file, _itk_errors():
            reader.SetFileName(str(file))
            reader.ReadImageInformation()
            size, channels = reader.GetSize(), reader.GetNumberOfComponents()
            self.shape: tuple[int, ...] = (*size, 1)[: max(3, len(size))]
            check_slices(path, math.prod(self.shape[2:]) * channels, (size[0], size[1]))
            voxel = SimpleITK.GetArrayFromImage(SimpleITK.Image([1, 1], reader.GetPixelID(), channels))
            if voxel.dtype.kind == "c":
                raise Unsupported("values: complex numbers. Save their magnitude")
            if math.prod(size) * voxel.nbytes > _MOST_BYTES_AT_ONCE:
                excess = (
                    f"holds more than {_MOST_BYTES_AT_ONCE // 10**9} GB of voxels, the limit for NRRD and MetaImage"
                )
                raise PastLimit(path, excess, "Convert it to NIfTI, which is read slice by slice.")
            image = reader.Execute()
        self.is_colour = channels in (3, 4) and voxel.dtype == np.uint8
        self.has_times, self.is_oriented = len(size) > 3, bool(_STATED_DIRECTIONS.search(text))
        self._dtype, self._channels = voxel.dtype, channels
        # The stored axes are (T, K, J, I, channel). Each channel becomes a volume, unless the channels are colours.
        frames = SimpleITK.GetArrayViewFromImage(image).reshape(-1, size[1], size[0], channels)
        self.shape = (*self.shape[:3], len(frames) // self.shape[2], 1 if self.is_colour else channels)
        with filling_temporary_file() as self._file:
            for frame in frames:
                write_at(self._file, self._file.tell(), frame.tobytes())
        weakref.finalize(self, self._file.close)
        axes, affine = min(3, len(size)), np.eye(4)
        directions = np.reshape(image.GetDirection(), (len(size), -1)) * image.GetSpacing()
        affine[:axes, :axes], affine[:axes, 3] = directions[:axes, :axes], image.GetOrigin()[:axes]
        self.affine = LPS_TO_RAS @ affine

    def frame(self, volume_index: tuple[int, ...], index: int) -> np.ndarray:
        """Return frame `index` of the time point and the channel that `volume_index` holds."""
        time_point, channel = volume_index
        values = np.empty((self.shape[1], self.shape[0], self._channels), self._dtype)
        with self._lock:
            self._file.seek((time_point * self.shape[2] + index) * values.nbytes)
            self._file.readinto(values)  # type: ignore[attr-defined]
        return values.swapaxes(0, 1)[..., slice(3) if self.is_colour else channel]


def _text_header(source: Source) -> bytes:
    with _open(source) as stream:
        start = stream.read(_HEADER_BYTES)
    return re.split(rb"\n\r?\n", start, maxsplit=1)[0] if start.startswith(b"NRRD") else start


def _name_of_data_file(header: bytes) -> str:
    """Return the name of the separate file of voxels that a header states, or "" if the voxels follow the header."""
    name = match[1].decode(errors="replace") if (match := _DATA_FILE.search(header)) else ""
    return "" if name.upper() == "LOCAL" else name.removeprefix("./")


def _is_plain_name(name: str) -> bool:
    return not re.search(r"[/\\%:\0]|^LIST|^\.*$", name)


def _check_data_file(name: str, source: Source) -> None:
    """Refuse a header whose voxels are not in one file beside it, so that a header cannot lead to any other file."""
    if name and not (isinstance(source, Path) and _is_plain_name(name)):
        raise Unsupported("layout: its voxels are not in one file beside its header. Save it as one .nrrd or .mha file")
    if name and isinstance(source, Path) and not source.with_name(name).is_file():
        raise Refused("the file of voxels that its header names is missing")


@contextmanager
def _as_file(source: Source) -> Iterator[Path]:
    if isinstance(source, Path):
        if re.search("[\ud800-\udfff]", str(source)):
            raise Unsupported("path: SimpleITK needs a path that is valid Unicode. Rename the file or its folder")
        yield source
        return
    with tempfile.TemporaryDirectory() as folder:
        with using_temporary_folder():
            (file := Path(folder, f"volume{_format_of(source)}")).write_bytes(source)
        yield file


@contextmanager
def _itk_errors() -> Iterator[None]:
    """Replace the text of SimpleITK's errors, which quotes paths and the library's source files."""
    try:
        yield
    except RuntimeError as error:
        raise Refused("damaged or truncated: SimpleITK cannot read it") from error
