"""A DICOM slide is a set of files: one for each level of the scan, and others for its label and overview."""

from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path

from lookalike.data.images.dicom.file import read_tags
from lookalike.data.images.faults import stop_if_passing
from lookalike.data.images.formats import DICOM_MARK_ENDS, is_dicom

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
