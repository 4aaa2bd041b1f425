"""The tags of each frame of a DICOM file that decide its series and its place in that series."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydicom import Dataset

from lookalike.io.dicom.file import DicomFile, read_tags
from lookalike.io.dicom.grey import is_inverted, states_window, tags_of_frame
from lookalike.io.dicom.units import unit_of, uptake_factor
from lookalike.io.faults import NOT_AN_IMAGE, check_slices
from lookalike.io.grey_scales import ScanRules, Unit
from lookalike.io.raster import Refused
from lookalike.io.reader import Source, opened, reading
from lookalike.io.volume_files import SEQUENCE_WORD

TOMOGRAPHIC = ("CT", "MR", "PT")
"""The modalities whose files are usually the slices of a volume."""
_LOCALISER = f"{NOT_AN_IMAGE}a localiser"
# MR scanners seldom mark a localiser in the ImageType tag, so the series description is checked too.
_NAME_OF_A_LOCALISER = re.compile(r"locali[sz]er|scout|topogram|^survey", re.IGNORECASE)
_SEQUENCE_WORD = re.compile(rf"(?<![a-z0-9])(?:{SEQUENCE_WORD})(?![a-z0-9])")
# An MR series may hold each slice as magnitude and as phase.
_COMPONENTS = frozenset(["M", "P", "R", "I", "MAGNITUDE", "PHASE", "REAL", "IMAGINARY"])
# Where scanners that predate the standard's tags keep the b-value and the gradient's direction or number.
_PRIVATE_DIFFUSION_TAGS = {
    "SIEMENS": ((0x0019100C,), (0x0019100E,)),
    "GE": ((0x00431039,), (0x001910BB, 0x001910BC, 0x001910BD)),
    "PHILIPS": ((0x20011003,), (0x20051412, 0x20051413)),
}

Numbers = tuple[float, ...]


class Kind(NamedTuple):
    """Only slices of one kind can form a volume. Series are sorted by their kind."""

    series_number: Numbers
    series: str
    """The series' id, or else the file's folder."""
    file: tuple[str, ...]
    """Identifies a file without a position, such as a radiograph or a loop, which stays separate within its series."""
    echo: Numbers
    size: tuple[int, int]
    """The numbers of columns and rows."""
    colours: str
    components: tuple[str, ...]
    patient: str
    """The patient's id. Some anonymisers give the same series id to every patient."""


class Contrast(NamedTuple):
    """What tells apart the volumes of a series that has several slices at each position, other than their time."""

    b_value: Numbers = ()
    gradient: Numbers = ()
    inversion_time: Numbers = ()
    flip_angle: Numbers = ()
    image_type: tuple[str, ...] = ()


@dataclass(frozen=True)
class Slice:
    """One frame of a DICOM file."""

    path: Path
    source: Source
    uid: str
    frame: int | None
    """The index of the frame in its file, or None if the file has only one frame."""
    kind: Kind
    contrast: Contrast
    order: Numbers
    """The sort key for slices that share a position or have none.

    It holds the time point, acquisition number, trigger time, instance number and frame index.
    """
    directions: Numbers | None
    """The six direction cosines of the slice's rows and columns, or None if the file gives no geometry."""
    position: Numbers | None
    location: Numbers
    """The tag SliceLocation, which can order slices that have no position. It is empty if the file lacks it."""
    spacing: tuple[float, float]
    """The distance between rows and the distance between columns, in millimetres or as a ratio."""
    unit: Unit
    suv_factor: float
    """The factor from the values to SUV, or 1 if there is none."""
    sequence: str
    """The usual name of the MR sequence, such as `flair`, if the series' description has one."""
    study: str
    """The study's id, or an empty string."""
    is_inverted: bool
    is_mosaic: bool
    is_tomographic: bool
    """Whether the file is a grey CT, MR or PET image with a series id."""
    states_window: bool

    @property
    def is_grey(self) -> bool:
        return self.kind.colours.startswith("MONOCHROME")


def slices_of(path: Path, source: Source, rules: ScanRules) -> list[Slice]:
    """Read each frame's tags. Raise `UnreadableImage` for a damaged file, a localiser or a derived object."""
    with opened(source) as stream, reading(path):
        file = read_tags(stream)
        has_localiser_name = _NAME_OF_A_LOCALISER.search(str(file.tags.get("SeriesDescription") or ""))
        is_localiser = {"LOCALIZER", "SCOUT"} & set(_listed(file.tags.get("ImageType")))
        if file.derived or is_localiser or (has_localiser_name and file.tags.get("Modality") in ("MR", "CT")):
            raise Refused(file.derived or _LOCALISER)
        if file.frames > 1:
            check_slices(path, file.frames, (file.tags.Columns, file.tags.Rows))
        return [_slice(path, source, file, index, rules == "0.2") for index in range(file.frames)]


def _slice(path: Path, source: Source, file: DicomFile, index: int, as_in_0_2: bool) -> Slice:
    tags = file.tags

    def numbers(group: str, name: str, count: int = 1) -> Numbers:
        return _numbers((tags_of_frame(tags, index, group) if group else tags).get(name), count)

    position = numbers("PlanePosition", "ImagePositionPatient", 3)
    directions = numbers("PlaneOrientation", "ImageOrientationPatient", 6)
    time = numbers("FrameContent", "TemporalPositionIndex") or numbers("", "TemporalPositionIdentifier")
    if not as_in_0_2 and "SliceVector" in tags:
        position, directions = _place_in_spect(tags, index) or (position, directions)
        time = _numbers(_listed(tags.get("TimeSlotVector"))[index : index + 1], 1)
    spacing = numbers("PixelMeasures", "PixelSpacing", 2) or numbers("", "PixelAspectRatio", 2) or (1, 1)
    uid, image_type = str(tags.get("SOPInstanceUID") or ""), _listed(tags.get("ImageType"))
    has_position, is_mosaic = bool(position and directions), "MOSAIC" in image_type and not as_in_0_2
    kind = Kind(
        numbers("", "SeriesNumber"),
        str(tags.get("SeriesInstanceUID") or path.parent),
        () if has_position else (uid, str(path)),
        numbers("MREcho", "EffectiveEchoTime") or numbers("", "EchoNumbers") or numbers("", "EchoTime"),
        (tags.Columns, tags.Rows),
        str(tags.PhotometricInterpretation),
        tuple(sorted(_COMPONENTS.intersection(image_type))),
        "" if as_in_0_2 else str(tags.get("PatientID") or ""),
    )
    timing = time, numbers("", "AcquisitionNumber"), numbers("", "TriggerTime"), numbers("", "InstanceNumber")
    is_mr, is_grey = tags.get("Modality") == "MR", kind.colours.startswith("MONOCHROME")
    return Slice(
        path,
        source,
        uid,
        index if file.frames > 1 else None,
        kind,
        _contrast(tags, index) if is_mr and not as_in_0_2 else Contrast(),
        (*((value or (0,))[0] for value in timing), index),
        directions if has_position else None,
        position if has_position else None,
        _readable_numbers(tags, "SliceLocation"),
        (spacing[0], spacing[1]) if min(spacing) > 0 else (1, 1),
        "unknown" if as_in_0_2 else unit_of(tags, index),
        uptake_factor(tags) or 1,
        " ".join(_SEQUENCE_WORD.findall(str(tags.get("SeriesDescription") or "").lower())) if is_mr else "",
        str(tags.get("StudyInstanceUID") or ""),
        is_inverted(file),
        is_mosaic,
        is_grey and tags.get("Modality") in TOMOGRAPHIC and bool(tags.get("SeriesInstanceUID")),
        states_window(tags, index),
    )


def _place_in_spect(tags: Dataset, index: int) -> tuple[Numbers, Numbers] | None:
    """Return the position and directions of a frame of a reconstructed SPECT volume (PS3.3 C.8.4.11 and C.8.4.15).

    The file gives the position of its first slice, and a step along the normal, which is negative for a stack that runs
    backwards.
    """
    detector = (tags.get("DetectorInformationSequence") or [tags])[0]
    first, directions = _numbers(detector.get("ImagePositionPatient"), 3), detector.get("ImageOrientationPatient")
    step = _numbers(tags.get("SpacingBetweenSlices"), 1) or _numbers(tags.get("SliceThickness"), 1)
    number = _listed(tags.SliceVector)[index : index + 1]
    if not ((directions := _numbers(directions, 6)) and step and number):
        return None
    offset = (number[0] - 1) * step[0] * np.cross(directions[:3], directions[3:])
    return tuple(np.add(first or 0, offset).tolist()), directions


def _contrast(tags: Dataset, index: int) -> Contrast:
    diffusion = tags_of_frame(tags, index, "MRDiffusion")
    gradient = (diffusion.get("DiffusionGradientDirectionSequence") or [diffusion])[0]
    maker = re.split(r"\W", str(tags.get("Manufacturer") or "").upper())[0]
    b_value_tags, gradient_tags = _PRIVATE_DIFFUSION_TAGS.get(maker, ((), ()))
    b_value = _readable_numbers(diffusion, "DiffusionBValue") or _readable_numbers(tags, *b_value_tags)[:1]
    direction = _readable_numbers(gradient, "DiffusionGradientOrientation") + _readable_numbers(tags, *gradient_tags)
    frame_type = tags_of_frame(tags, index, "MRImageFrameType").get("FrameType") or tags.get("ImageType")
    return Contrast(
        tuple(value % 10**9 for value in b_value),  # Some GE scanners add 10⁹.
        tuple(round(value, 3) for value in direction) if b_value else (),
        _readable_numbers(tags, "InversionTime"),
        _readable_numbers(tags, "FlipAngle"),
        tuple(map(str, _listed(frame_type))),
    )


def _readable_numbers(tags: Dataset, *names: str | int) -> Numbers:
    """Return the numbers in these tags. The slice is usable without them, so a malformed tag counts as missing."""
    with suppress(ValueError, TypeError):
        return _numbers([value for name in names if name in tags for value in _listed(tags[name].value)])
    return ()


def _numbers(value: Any, count: int | None = None) -> Numbers:
    """Return a tag's numbers, or none unless they are all finite and there are `count` of them."""
    values = tuple(float(str(number).replace(",", ".")) for number in _listed(value))
    return values if values and count in (None, len(values)) and np.isfinite(values).all() else ()


def _listed(value: Any) -> list[Any]:
    """Return a DICOM tag's value as a list, whether it has no value, one value or several."""
    return [] if value in (None, "") else [value] if isinstance(value, str | bytes | float | int) else list(value)
