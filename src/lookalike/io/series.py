"""Sorting DICOM slices into series. A series has one orientation, echo and time point, and is ordered by position."""

import re
import threading
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from pydicom import dcmread

from lookalike.errors import counted
from lookalike.io.dicom import frame_raster, read_dicom
from lookalike.io.dicom.file import DicomFile, read_tags
from lookalike.io.dicom.frame import read_frame
from lookalike.io.dicom.grey import is_inverted, measured_values, tags_of_frame
from lookalike.io.faults import NOT_AN_IMAGE, check_slices, stop_if_passing
from lookalike.io.raster import Refused, Window, on_white
from lookalike.io.reader import Source, UnreadableImage, opened, reading
from lookalike.io.volumes import Volume

_LOCALISER, _COPY = f"{NOT_AN_IMAGE}a localiser", f"{NOT_AN_IMAGE}a copy of a slice"
# MR scanners seldom mark a localiser in the ImageType tag, so the series description is checked too.
_NAME_OF_A_LOCALISER = re.compile(r"locali[sz]er|scout|topogram|^survey", re.IGNORECASE)
# An MR series may hold each slice as magnitude and as phase.
_COMPONENTS = frozenset(["M", "P", "R", "I", "MAGNITUDE", "PHASE", "REAL", "IMAGINARY"])
_LPS_TO_RAS = np.diag([-1.0, -1, 1, 1])
# Tolerances: for positions in millimetres, for direction cosines, and for gaps as a share of the usual gap.
_SAME_PLACE, _SAME_DIRECTION, _SAME_GAP = 0.01, 0.01, 0.1


@dataclass(frozen=True)
class Slice:
    """One frame of a DICOM file, with the tags that decide its series and its place in that series."""

    path: Path
    source: Source
    uid: str
    frame: int | None
    """The index of the frame in its file, or None if the file has only one frame."""
    kind: tuple[Any, ...]
    """A key made of the series id, echo, size and pixel type. Only slices with equal keys can form a volume."""
    order: tuple[float, ...]
    """The sort key for slices that share a position or have none.

    It holds the time point, acquisition number, trigger time, instance number and frame index.
    """
    directions: tuple[float, ...] | None
    """The six direction cosines of the slice's rows and columns, or None if the file gives no geometry."""
    position: tuple[float, ...] | None
    spacing: tuple[float, float]
    """The distance between rows and the distance between columns, in millimetres or as a ratio."""
    size: tuple[int, int]
    is_grey: bool
    is_inverted: bool


class Series:
    """The ordered slices of one DICOM series. For grey slices, `volume` reads them as a 3-D volume."""

    def __init__(self, slices: list[Slice]) -> None:
        self.slices, first = slices, slices[0]
        self._has_positions = all(slice_.position and slice_.directions for slice_ in slices) and len(slices) > 1
        self._has_positions = self._has_positions and bool(np.ptp(_depths(slices)) > _SAME_PLACE)
        self._open: tuple[Path, DicomFile, Any] | None = None
        self._lock = threading.Lock()
        self.volume = None
        """The slices as a volume. It is None for colour images and for one image without a position, which are
        displayed like any single DICOM file."""
        if first.is_grey and (len(slices) > 1 or first.position):
            shape, aspect = (*first.size, len(slices)), first.spacing[0] / first.spacing[1]
            self.volume = Volume(shape, self._values, self._affine(), aspect=aspect, is_inverted=first.is_inverted)

    @property
    def files(self) -> list[Path]:
        return list(dict.fromkeys(slice_.path for slice_ in self.slices))

    def picture(self, index: int, window: Window | None) -> Image.Image:
        """Render one slice by the display tags of its file, and stretch it if its pixels are not square."""
        slice_ = self.slices[index]
        if slice_.frame is None:
            with opened(slice_.source) as stream, reading(slice_.path):
                image = on_white(read_dicom(stream, window).shown(window))
        else:
            with self._lock, reading(slice_.path):
                image = on_white(frame_raster(self._file_of(slice_), slice_.frame, window).shown(window))
                if index == len(self.slices) - 1:
                    self.close()
        stretch = float(np.clip(slice_.spacing[0] / slice_.spacing[1], 1 / 8, 8))
        return image.resize((round(image.width * max(1, 1 / stretch)), round(image.height * max(1, stretch))))

    def faults(self) -> list[str]:
        """Describe any missing slices and uneven spacing in the series, with one phrase for each problem."""
        if not self._has_positions or len(gaps := np.diff(_depths(self.slices))) < 2:
            return []
        usual = Counter(gaps.round(2).tolist()).most_common(1)[0][0]
        steps = gaps / usual
        is_odd = np.abs(steps - 1) > _SAME_GAP
        is_gap = is_odd & (steps > 1) & (np.abs(steps - steps.round()) <= _SAME_GAP)
        # If many gaps are wide, the slice thickness has changed, and no slices are missing.
        is_gap &= 4 * is_gap.sum() <= len(gaps) + 2
        missing = (
            [f"{counted(int((steps[is_gap].round() - 1).sum()), 'slice is', 'slices are')} missing"]
            if is_gap.any()
            else []
        )
        uneven = f"the spacing is uneven, from {gaps.min():.3g} to {gaps.max():.3g} mm"
        return missing + [uneven] * bool((is_odd & ~is_gap).any())

    def _affine(self) -> np.ndarray | None:
        """Return the matrix from voxel indices to RAS millimetres, or None if the slices have no geometry.

        It uses the mean step between slices, which also accounts for a tilted gantry.
        """
        first, last = self.slices[0], self.slices[-1]
        if not first.position:
            return None
        directions, start, affine = np.reshape(first.directions or (), (2, 3)), np.array(first.position), np.eye(4)
        if self._has_positions:
            step = (np.array(last.position) - start) / (len(self.slices) - 1)
        elif len(self.slices) == 1:
            step = np.cross(*directions)
        else:
            return None
        affine[:3] = np.column_stack([directions[0] * first.spacing[1], directions[1] * first.spacing[0], step, start])
        return _LPS_TO_RAS @ affine

    def _values(self, index: int) -> np.ndarray:
        """Return a slice's values in the modality's units, with the shape (columns, rows)."""
        slice_ = self.slices[index]
        with self._lock, reading(slice_.path):
            file = self._file_of(slice_)
            values = measured_values(read_frame(file, slice_.frame or 0), file, slice_.frame or 0).T
            if slice_.frame is None:
                self.close()
            if values.shape != slice_.size:
                raise Refused("its pixel data do not have the size that its tags state")
            return values

    def _file_of(self, slice_: Slice) -> DicomFile:
        """Return the slice's parsed file, and keep that file open, since the tags of a multi-frame file are slow to
        parse."""
        if self._open is None or self._open[0] != slice_.path:
            self.close()
            stream = slice_.source.open("rb") if isinstance(slice_.source, Path) else BytesIO(slice_.source)
            file = read_tags(stream)
            self._open = slice_.path, file if slice_.frame is None else file.indexed(), stream
        return self._open[1]

    def close(self) -> None:
        if self._open:
            self._open[2].close()
        self._open = None

    __del__ = close


def series_in(files: Iterable[tuple[Path, Source]], skipped: dict[str, str]) -> list[Series]:
    """Sort DICOM files into series, in an order that does not depend on the file names.

    Localisers, duplicate slices and damaged files are left out, and are added to `skipped` with the reason.
    """
    slices_by_kind, seen = defaultdict(list), set()
    for path, source in files:
        try:
            slices = _slices_of(path, source)
        except UnreadableImage as error:
            skipped[str(path)] = error.reason
            continue
        # Some anonymisers give all files the same UID, so a duplicate must also match in its other tags.
        if (identity := (slices[0].uid, slices[0].kind, slices[0].order, slices[0].position)) in seen and slices[0].uid:
            skipped[str(path)] = _COPY
            continue
        seen.add(identity)
        for slice_ in slices:
            slices_by_kind[slice_.kind].append(slice_)
    stacks = [
        stack
        for kind in sorted(slices_by_kind)
        for parallel_slices in _by_direction(slices_by_kind[kind])
        for stack in _by_time(parallel_slices)
    ]
    return list(map(Series, stacks))


def series_id(path: Path) -> str:
    """Return a file's SeriesInstanceUID, or an empty string. This works for a damaged file if that tag is intact."""
    try:
        return str(dcmread(path, force=True, stop_before_pixels=True).get("SeriesInstanceUID") or "")
    except Exception as error:
        stop_if_passing(error, path)
        return ""


def _slices_of(path: Path, source: Source) -> list[Slice]:
    with opened(source) as stream, reading(path):
        file = read_tags(stream)
        has_localiser_name = _NAME_OF_A_LOCALISER.search(str(file.tags.get("SeriesDescription") or ""))
        is_localiser = {"LOCALIZER", "SCOUT"} & set(_listed(file.tags.get("ImageType")))
        if file.derived or is_localiser or (has_localiser_name and file.tags.get("Modality") in ("MR", "CT")):
            raise Refused(file.derived or _LOCALISER)
        if file.frames > 1:
            check_slices(path, file.frames, (file.tags.Columns, file.tags.Rows))
        return [_slice(path, source, file, index) for index in range(file.frames)]


def _slice(path: Path, source: Source, file: DicomFile, index: int) -> Slice:
    tags = file.tags

    def numbers(group: str, name: str, count: int) -> tuple[float, ...] | None:
        values = [float(str(value).replace(",", ".")) for value in _listed(tags_of_frame(tags, index, group).get(name))]
        return tuple(values) if len(values) == count and np.isfinite(values).all() else None

    position, directions = (
        numbers("PlanePosition", "ImagePositionPatient", 3),
        numbers("PlaneOrientation", "ImageOrientationPatient", 6),
    )
    spacing = numbers("PixelMeasures", "PixelSpacing", 2) or numbers("", "PixelAspectRatio", 2) or (1, 1)
    echo = (
        numbers("MREcho", "EffectiveEchoTime", 1) or numbers("", "EchoNumbers", 1) or numbers("", "EchoTime", 1) or ()
    )
    time = numbers("FrameContent", "TemporalPositionIndex", 1) or numbers("", "TemporalPositionIdentifier", 1) or ()
    size, colours, has_position = (
        (tags.Columns, tags.Rows),
        str(tags.PhotometricInterpretation),
        bool(position and directions),
    )
    # Files without a position, such as radiographs and loops, stay separate even within one series.
    uid = str(tags.get("SOPInstanceUID") or "")
    file_key = () if has_position else (uid, str(path))
    series = numbers("", "SeriesNumber", 1) or (), str(tags.get("SeriesInstanceUID") or path.parent)
    timing = time, numbers("", "AcquisitionNumber", 1), numbers("", "TriggerTime", 1), numbers("", "InstanceNumber", 1)
    return Slice(
        path,
        source,
        uid,
        index if file.frames > 1 else None,
        (
            *series,
            file_key,
            echo,
            size,
            colours,
            tuple(sorted(_COMPONENTS.intersection(_listed(tags.get("ImageType"))))),
        ),
        (*((value or (0,))[0] for value in timing), index),
        directions if has_position else None,
        position if has_position else None,
        (spacing[0], spacing[1]) if min(spacing) > 0 else (1, 1),
        size,
        colours.startswith("MONOCHROME"),
        is_inverted(file),
    )


def _listed(value: Any) -> list[Any]:
    """Return a DICOM tag's value as a list, whether it has no value, one value or several."""
    return [] if value in (None, "") else [value] if isinstance(value, str | float | int) else list(value)


def _by_direction(slices: list[Slice]) -> list[list[Slice]]:
    """Split slices into groups whose planes have the same orientation."""
    groups: list[list[Slice]] = []
    for slice_ in sorted(slices, key=lambda slice_: (slice_.directions or (), slice_.order)):
        alike = (
            group
            for group in groups
            if np.allclose(group[0].directions or 0, slice_.directions or 0, atol=_SAME_DIRECTION)
        )
        if (group := next(alike, None)) is None:
            groups.append([slice_])
        else:
            group.append(slice_)
    return groups


def _by_time(slices: list[Slice]) -> Iterator[list[Slice]]:
    """Split parallel slices into one volume for each time point, each ordered by position.

    If positions repeat, the earliest slice at each position goes into the first volume, the next into the second, and
    so on. If all slices have the same position, they are one loop, ordered by time.
    """
    slices = sorted(slices, key=lambda slice_: slice_.order)
    if not slices[0].position or np.ptp(depths := _depths(slices)) <= _SAME_PLACE:
        yield slices
        return
    order = np.argsort(depths, kind="stable")
    places = [
        sorted(at_place.tolist())
        for at_place in np.split(order, np.flatnonzero(np.diff(depths[order]) > _SAME_PLACE) + 1)
    ]
    volume_count = max(map(len, places))
    # Prefer a tag that identifies the time points, since it also shows which time point lacks a slice.
    for tag in range(3):
        times_by_place = [[slices[index].order[tag] for index in at_place] for at_place in places]
        if len(times := sorted(set().union(*times_by_place))) == volume_count and all(
            len(set(at_place)) == len(at_place) for at_place in times_by_place
        ):
            yield from ([slices[index] for index in order if slices[index].order[tag] == time] for time in times)
            return
    for volume in range(volume_count):
        yield [slices[at_place[volume]] for at_place in places if volume < len(at_place)]


def _depths(slices: list[Slice]) -> np.ndarray:
    """Return the position of each slice along the normal of the slices' plane, in millimetres."""
    return np.array([slice_.position for slice_ in slices]) @ np.cross(*np.reshape(slices[0].directions or (), (2, 3)))
