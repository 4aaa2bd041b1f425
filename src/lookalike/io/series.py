"""DICOM files sorted into series: frames of one orientation, echo and time, in the order of their positions."""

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

from lookalike.io.dicom import _frame, read_dicom
from lookalike.io.dicom.file import DicomFile, read_tags
from lookalike.io.dicom.frame import read_frame
from lookalike.io.dicom.grey import is_inverted, measured_values, tags_of_frame
from lookalike.io.faults import NOT_AN_IMAGE, check_slices, stop_if_passing
from lookalike.io.raster import Refused, Window, on_white
from lookalike.io.reader import Source, UnreadableImage, opened, reading
from lookalike.io.volumes import Volume

_LOCALISER, _COPY = f"{NOT_AN_IMAGE}a localiser", f"{NOT_AN_IMAGE}a copy of a slice"
# MR scanners seldom mark theirs in the image's type.
_NAME_OF_A_LOCALISER = re.compile(r"locali[sz]er|scout|topogram|^survey", re.IGNORECASE)
# An MR series may hold each slice as magnitude and as phase.
_COMPONENTS = frozenset(["M", "P", "R", "I", "MAGNITUDE", "PHASE", "REAL", "IMAGINARY"])
_LPS_TO_RAS = np.diag([-1.0, -1, 1, 1])
# In millimetres, as a cosine, and as a share of the usual gap.
_SAME_PLACE, _SAME_DIRECTION, _EVEN = 0.01, 0.01, 0.1


@dataclass(frozen=True)
class Slice:
    path: Path
    source: Source
    uid: str
    frame: int | None
    """None if its file has no other."""
    kind: tuple[Any, ...]
    """Equal for slices that may belong together."""
    order: tuple[float, ...]
    """In time, for those that have no place or share one: time point, acquisition, trigger, instance, frame."""
    directions: tuple[float, ...] | None
    """Of a row and of a column."""
    position: tuple[float, ...] | None
    spacing: tuple[float, float]
    """Between rows, and between columns."""
    size: tuple[int, int]
    is_grey: bool
    is_inverted: bool


class Series:
    def __init__(self, slices: list[Slice]) -> None:
        self.slices, first = slices, slices[0]
        self._is_placed = all(one.position and one.directions for one in slices) and len(slices) > 1
        self._is_placed = self._is_placed and bool(np.ptp(_heights(slices)) > _SAME_PLACE)
        self._open: tuple[Path, DicomFile, Any] | None = None
        self._lock = threading.Lock()
        self.volume = None
        """None for colours and for a single view, which are shown as any DICOM file is."""
        if first.is_grey and (len(slices) > 1 or first.position):
            shape, aspect = (*first.size, len(slices)), first.spacing[0] / first.spacing[1]
            self.volume = Volume(shape, self._values, self._affine(), aspect, first.is_inverted)

    @property
    def files(self) -> list[Path]:
        return list(dict.fromkeys(one.path for one in self.slices))

    def picture(self, index: int, window: Window | None) -> Image.Image:
        """One slice by its own tags, in its true shape."""
        one = self.slices[index]
        if one.frame is None:
            with opened(one.source) as stream, reading(one.path):
                image = on_white(read_dicom(stream, window).shown(window))
        else:
            with self._lock, reading(one.path):
                image = on_white(_frame(self._file_of(one), one.frame, window).shown(window))
                if index == len(self.slices) - 1:
                    self.close()
        stretch = float(np.clip(one.spacing[0] / one.spacing[1], 1 / 8, 8))
        return image.resize((round(image.width * max(1, 1 / stretch)), round(image.height * max(1, stretch))))

    def faults(self) -> list[str]:
        if not self._is_placed or len(gaps := np.diff(_heights(self.slices))) < 2:
            return []
        usual = Counter(gaps.round(2).tolist()).most_common(1)[0][0]
        steps = gaps / usual
        is_odd = np.abs(steps - 1) > _EVEN
        is_gap = is_odd & (steps > 1) & (np.abs(steps - steps.round()) <= _EVEN)
        # A stretch of wider gaps is another thickness.
        is_gap &= 4 * is_gap.sum() <= len(gaps) + 2
        found = [f"{int((steps[is_gap].round() - 1).sum())} slices are missing"] if is_gap.any() else []
        uneven = f"the spacing is uneven, from {gaps.min():.3g} to {gaps.max():.3g} mm"
        return found + [uneven] * bool((is_odd & ~is_gap).any())

    def _affine(self) -> np.ndarray | None:
        """With the mean step between slices, which also follows a tilted gantry."""
        first, last = self.slices[0], self.slices[-1]
        if not first.position:
            return None
        directions, start, affine = np.reshape(first.directions or (), (2, 3)), np.array(first.position), np.eye(4)
        if self._is_placed:
            step = (np.array(last.position) - start) / (len(self.slices) - 1)
        elif len(self.slices) == 1:
            step = np.cross(*directions)
        else:
            return None
        affine[:3] = np.column_stack([directions[0] * first.spacing[1], directions[1] * first.spacing[0], step, start])
        return _LPS_TO_RAS @ affine

    def _values(self, index: int) -> np.ndarray:
        one = self.slices[index]
        with self._lock, reading(one.path):
            file = self._file_of(one)
            values = measured_values(read_frame(file, one.frame or 0), file, one.frame or 0).T
            if one.frame is None:
                self.close()
            if values.shape != one.size:
                raise Refused("its size is not that of its tags")
            return values

    def _file_of(self, one: Slice) -> DicomFile:
        """The tags of a file with many frames take long to parse, so the file stays open."""
        if self._open is None or self._open[0] != one.path:
            self.close()
            stream = one.source.open("rb") if isinstance(one.source, Path) else BytesIO(one.source)
            file = read_tags(stream)
            self._open = one.path, file if one.frame is None else file.indexed(), stream
        return self._open[1]

    def close(self) -> None:
        if self._open:
            self._open[2].close()
        self._open = None

    __del__ = close


def series_in(files: Iterable[tuple[Path, Source]], skipped: dict[str, str]) -> list[Series]:
    """In an order that does not depend on the files' names. Localisers, copies and damaged files go to `skipped`."""
    kinds, seen = defaultdict(list), set()
    for path, source in files:
        try:
            slices = _slices_of(path, source)
        except UnreadableImage as error:
            skipped[str(path)] = error.reason
            continue
        # Some anonymisers give all files one id.
        if (mark := (slices[0].uid, slices[0].kind, slices[0].order, slices[0].position)) in seen and slices[0].uid:
            skipped[str(path)] = _COPY
            continue
        seen.add(mark)
        for one in slices:
            kinds[one.kind].append(one)
    stacks = [own for kind in sorted(kinds) for facing in _by_direction(kinds[kind]) for own in _by_time(facing)]
    return list(map(Series, stacks))


def series_id(path: Path) -> str:
    """Also of a damaged file, if that much of it is left."""
    try:
        return str(dcmread(path, force=True, stop_before_pixels=True).get("SeriesInstanceUID") or "")
    except Exception as error:
        stop_if_passing(error, path)
        return ""


def _slices_of(path: Path, source: Source) -> list[Slice]:
    with opened(source) as stream, reading(path):
        file = read_tags(stream)
        is_named_so = _NAME_OF_A_LOCALISER.search(str(file.tags.get("SeriesDescription") or ""))
        is_localiser = {"LOCALIZER", "SCOUT"} & set(_listed(file.tags.get("ImageType")))
        if file.derived or is_localiser or (is_named_so and file.tags.get("Modality") in ("MR", "CT")):
            raise Refused(file.derived or _LOCALISER)
        if file.frames > 1:
            check_slices(path, file.frames, (file.tags.Columns, file.tags.Rows))
        return [_slice(path, source, file, index) for index in range(file.frames)]


def _slice(path: Path, source: Source, file: DicomFile, index: int) -> Slice:
    tags = file.tags

    def numbers(group: str, name: str, count: int) -> tuple[float, ...] | None:
        values = [float(str(one).replace(",", ".")) for one in _listed(tags_of_frame(tags, index, group).get(name))]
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
    size, colours, is_placed = (
        (tags.Columns, tags.Rows),
        str(tags.PhotometricInterpretation),
        bool(position and directions),
    )
    # Views and loops of one series are separate pictures.
    uid = str(tags.get("SOPInstanceUID") or "")
    alone = () if is_placed else (uid, str(path))
    series = numbers("", "SeriesNumber", 1) or (), str(tags.get("SeriesInstanceUID") or path.parent)
    moment = time, numbers("", "AcquisitionNumber", 1), numbers("", "TriggerTime", 1), numbers("", "InstanceNumber", 1)
    return Slice(
        path,
        source,
        uid,
        index if file.frames > 1 else None,
        (
            *series,
            alone,
            echo,
            size,
            colours,
            tuple(sorted(_COMPONENTS.intersection(_listed(tags.get("ImageType"))))),
        ),
        (*((one or (0,))[0] for one in moment), index),
        directions if is_placed else None,
        position if is_placed else None,
        (spacing[0], spacing[1]) if min(spacing) > 0 else (1, 1),
        size,
        colours.startswith("MONOCHROME"),
        is_inverted(file),
    )


def _listed(value: Any) -> list[Any]:
    return [] if value in (None, "") else [value] if isinstance(value, str | float | int) else list(value)


def _by_direction(slices: list[Slice]) -> list[list[Slice]]:
    groups: list[list[Slice]] = []
    for one in sorted(slices, key=lambda one: (one.directions or (), one.order)):
        alike = (
            own for own in groups if np.allclose(own[0].directions or 0, one.directions or 0, atol=_SAME_DIRECTION)
        )
        if (own := next(alike, None)) is None:
            groups.append([one])
        else:
            own.append(one)
    return groups


def _by_time(slices: list[Slice]) -> Iterator[list[Slice]]:
    """Where places repeat, the first at each makes one volume, the second the next. One place alone is a loop."""
    slices = sorted(slices, key=lambda one: one.order)
    if not slices[0].position or np.ptp(heights := _heights(slices)) <= _SAME_PLACE:
        yield slices
        return
    order = np.argsort(heights, kind="stable")
    places = [
        sorted(own.tolist()) for own in np.split(order, np.flatnonzero(np.diff(heights[order]) > _SAME_PLACE) + 1)
    ]
    turns = max(map(len, places))
    # A tag that tells them apart also knows which of them lacks a slice.
    for tag in range(3):
        marks = [[slices[index].order[tag] for index in own] for own in places]
        if len(known := sorted(set().union(*marks))) == turns and all(len(set(own)) == len(own) for own in marks):
            yield from ([slices[index] for index in order if slices[index].order[tag] == mark] for mark in known)
            return
    for turn in range(turns):
        yield [slices[own[turn]] for own in places if turn < len(own)]


def _heights(slices: list[Slice]) -> np.ndarray:
    """Along the normal of their plane."""
    return np.array([one.position for one in slices]) @ np.cross(*np.reshape(slices[0].directions or (), (2, 3)))
