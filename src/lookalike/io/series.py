"""Reading the slices of a DICOM series as a volume, one file at a time."""

import threading
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from io import BytesIO
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from pydicom import dcmread

from lookalike.errors import counted
from lookalike.io.dicom import frame_raster, read_dicom
from lookalike.io.dicom.file import DicomFile, read_tags
from lookalike.io.dicom.frame import Frame, read_frame
from lookalike.io.dicom.grey import grey_curve, measured_values, padding_in
from lookalike.io.dicom.mosaic import read_mosaic
from lookalike.io.dicom.slices import Slice, slices_of
from lookalike.io.dicom.stacks import SAME_PLACE, depths_of, stacks_of
from lookalike.io.faults import NOT_AN_IMAGE, stop_if_passing
from lookalike.io.grey_scales import ScanRules, Unit
from lookalike.io.pictures import stamp
from lookalike.io.raster import Refused, Window, on_white
from lookalike.io.reader import Source, UnreadableImage, opened, reading
from lookalike.io.volumes import LPS_TO_RAS, Volume

_COPY = f"{NOT_AN_IMAGE}a copy of a slice"
# A gap between slices counts as the usual gap if it differs by at most this share.
_SAME_GAP = 0.1
# A folder with more files than this is not searched for the rest of a slice's series.
_MOST_NEIGHBOURS = 3000


class Series:
    """The ordered slices of one DICOM series. For grey slices, `volume` reads them as a 3-D volume."""

    def __init__(self, slices: list[Slice], rules: ScanRules) -> None:
        self.slices, self._rules = slices, rules
        self._has_positions = bool(slices[0].position and np.ptp(depths_of(slices)) > SAME_PLACE)
        self._open: tuple[Path, DicomFile, Any] | None = None
        self._lock = threading.Lock()

    @property
    def files(self) -> list[Path]:
        return list(dict.fromkeys(slice_.path for slice_ in self.slices))

    def volume(self) -> Volume | None:
        """Return the slices as a volume.

        Return None for colour images and for one image without a position, which are displayed like any single file.
        """
        first = self.slices[0]
        if not first.is_grey or not (self.slices[1:] or first.position or first.is_mosaic):
            return None
        with reading(first.path):
            if first.is_mosaic:
                return read_mosaic(first.path, first.source, self._sequence)
            volume = self._volume_of(self._values, self._unit, first.is_inverted)
        if self._rules == "file" or (self._rules == "stated window" and first.states_window):
            volume.as_files = self._volume_of(_grey_levels, "grey level", is_inverted=False)
            volume.as_files.lost_frames = volume.lost_frames
        return volume

    @property
    def needs_other_slices(self) -> bool:
        """Whether this is a single slice whose grey scale depends on the values of its whole series."""
        return not (self.slices[1:] or self.slices[0].is_mosaic or self._unit in ("HU", "SUV"))

    def surrounding_volume(self) -> Volume | None:
        """For a single slice, return the volume of its series if that lies in the slice's folder."""
        first = self.slices[0]
        files = list(islice(first.path.parent.iterdir(), _MOST_NEIGHBOURS + 1))
        if len(files) > _MOST_NEIGHBOURS:
            return None
        stamped = tuple((file, *stamp(file)) for file in sorted(files) if file.is_file())
        return _volumes_by_file(stamped).get(first.path)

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
        """Describe any missing positions, missing slices and uneven spacing, with one phrase for each problem."""
        if self._is_stack_without_positions:
            return ["its slices state no positions in one orientation, so they are ordered by location or by number"]
        if not self._has_positions or len(gaps := np.diff(depths_of(self.slices))) < 2:
            return []
        usual = Counter(gaps.round(2).tolist()).most_common(1)[0][0]
        steps = gaps / usual
        is_odd = np.abs(steps - 1) > _SAME_GAP
        is_gap = is_odd & (steps > 1) & (np.abs(steps - steps.round()) <= _SAME_GAP)
        # If many gaps are wide, the slice thickness has changed, and no slices are missing.
        is_gap &= 4 * is_gap.sum() <= len(gaps) + 2
        missing = f"{counted(int((steps[is_gap].round() - 1).sum()), 'slice is', 'slices are')} missing"
        uneven = f"the spacing is uneven, from {gaps.min():.3g} to {gaps.max():.3g} mm"
        return [missing] * bool(is_gap.any()) + [uneven] * bool((is_odd & ~is_gap).any())

    @property
    def _is_stack_without_positions(self) -> bool:
        return not self.slices[0].position and len(self.files) > 1

    @cached_property
    def _unit(self) -> Unit:
        units = {slice_.unit for slice_ in self.slices}
        return "activity" if units == {"SUV", "activity"} else "unknown" if len(units) > 1 else units.pop()

    @property
    def _sequence(self) -> str:
        first = self.slices[0]
        return " ".join([*first.sequence.split(), *(f"b={value:g}" for value in first.contrast.b_value if value)])

    def _volume_of(self, read: Callable[[Frame, DicomFile, int], np.ndarray], unit: Unit, is_inverted: bool) -> Volume:
        first = self.slices[0]
        volume = Volume(
            (*first.kind.size, len(self.slices)),
            partial(self._frame, read),
            self._affine(),
            aspect=first.spacing[0] / first.spacing[1],
            unit=unit,
            suv_factor=min(slice_.suv_factor for slice_ in self.slices),
            is_inverted=is_inverted,
            is_spatial=self._has_positions or len(self.slices) == 1,
            sequence=self._sequence,
            rules=self._rules,
        )
        volume.dicom_frames = [(slice_.path, slice_.frame) for slice_ in self.slices]
        if self._has_positions:
            volume.origins = np.array([slice_.position for slice_ in self.slices]) @ LPS_TO_RAS[:3, :3]
        return volume

    def _affine(self) -> np.ndarray | None:
        """Return the matrix from voxel indices to RAS millimetres, or None if the slices have no geometry.

        It uses the mean step between slices, which also accounts for a tilted gantry.
        """
        first, last = self.slices[0], self.slices[-1]
        if not first.position or (self._rules == "0.2" and self.slices[1:] and not self._has_positions):
            return None
        directions, start, affine = np.reshape(first.directions or (), (2, 3)), np.array(first.position), np.eye(4)
        step = (
            (np.array(last.position) - start) / (len(self.slices) - 1) if self._has_positions else np.cross(*directions)
        )
        affine[:3] = np.column_stack([directions[0] * first.spacing[1], directions[1] * first.spacing[0], step, start])
        return LPS_TO_RAS @ affine

    def _frame(self, read: Callable[[Frame, DicomFile, int], np.ndarray], index: int) -> np.ndarray:
        """Decode a slice, and return what `read` makes of it, with the shape (columns, rows)."""
        slice_ = self.slices[index]
        with self._lock, reading(slice_.path):
            file = self._file_of(slice_)
            values = read(read_frame(file, slice_.frame or 0), file, slice_.frame or 0).T
            if slice_.frame is None:
                self.close()
            if values.shape != slice_.kind.size:
                raise Refused("its pixel data do not have the size that its tags state")
            return values

    def _values(self, frame: Frame, file: DicomFile, index: int) -> np.ndarray:
        """Return a frame's values in the units of its modality, with NaN for padding."""
        values = measured_values(frame, file, index)
        padding = None if self._rules == "0.2" else padding_in(frame, file)
        return values if padding is None else np.where(padding, np.nan, values)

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


def _grey_levels(frame: Frame, file: DicomFile, index: int) -> np.ndarray:
    return grey_curve(frame, file, index, None)(frame.stored)


@lru_cache(1)
def _volumes_by_file(stamped: tuple[tuple[Any, ...], ...]) -> dict[Path, Volume | None]:
    """Return the volume that each of these files is a slice of. Each path comes with its file's `stamp`.

    The latest result is remembered, since users often pass many slices of one folder.
    """
    found = series_in(((file, file) for file, *_ in stamped), {}, "series")
    volumes: dict[Path, Volume | None] = {}
    for series in (series for series in found if series.files[1:]):
        with suppress(UnreadableImage):
            volumes |= dict.fromkeys(series.files, series.volume())
    return volumes


def series_in(files: Iterable[tuple[Path, Source]], skipped: dict[str, str], rules: ScanRules) -> list[Series]:
    """Sort DICOM files into series, in an order that does not depend on the file names.

    Localisers, duplicate slices and damaged files are left out, and are added to `skipped` with the reason.
    """
    all_slices, seen = [], set()
    for path, source in files:
        try:
            slices = slices_of(path, source, rules)
        except UnreadableImage as error:
            skipped[str(path)] = error.reason
            continue
        # Some anonymisers give all files the same UID, so a duplicate must also match in its other tags.
        first = slices[0]
        if (identity := (first.uid, first.kind, first.contrast, first.order, first.position)) in seen and first.uid:
            skipped[str(path)] = _COPY
            continue
        seen.add(identity)
        all_slices += slices
    return [Series(stack, rules) for stack in stacks_of(all_slices, skipped, rules)]


def series_id(path: Path) -> str:
    """Return a file's SeriesInstanceUID, or an empty string. This works for a damaged file if that tag is intact."""
    try:
        return str(dcmread(path, force=True, stop_before_pixels=True).get("SeriesInstanceUID") or "")
    except Exception as error:
        stop_if_passing(error, path)
        return ""
