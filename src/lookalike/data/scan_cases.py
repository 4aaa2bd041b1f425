"""Finding the files that form one scan: the slices of a DICOM series, or the sequences of an MR study."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from lookalike.console import note, progress_bar
from lookalike.data.cases import as_dicom, is_dicom_file
from lookalike.data.dataset import Case, Dataset
from lookalike.errors import LookalikeError
from lookalike.io.faults import is_intact_non_image
from lookalike.io.files import is_video
from lookalike.io.grey_scales import ScanRules
from lookalike.io.reader import PICTURE_SUFFIXES, AnyImage, UnreadableImage
from lookalike.io.volume_files import is_volume_file, study_and_sequence

if TYPE_CHECKING:
    from lookalike.io.dicom.slices import Slice

_FILES_TO_SAMPLE = 15
# nnU-Net numbers the sequences of a study in these folders. Anywhere else, such a number counts the studies.
_FOLDERS_OF_NUMBERED_SEQUENCES = ("imagesTr", "imagesTs")


class _Series(NamedTuple):
    """The entries of a DICOM series, with the tags that tell it from the other series of its study."""

    entries: list[Case]
    sequence: str = ""
    number: tuple[float, ...] = ()
    uid: str = ""


def find_series(dataset: Dataset, slides: set[Path], rules: ScanRules) -> list[list[Case]] | None:
    """Return what `split_into_series` does if most files are slices of CT, MR or PET series, and otherwise None.

    Slices stay separate if those of one series have different labels or splits, since each was then judged alone.
    """
    firsts = [
        _tomographic_slice(case.path, rules) for case in dataset.cases[:: max(1, len(dataset) // _FILES_TO_SAMPLE)]
    ]
    if 2 * sum(first is not None for first in firsts) <= len(firsts):
        return None
    from lookalike.io.dicom.stacks import FEWEST_SLICES

    sets = split_into_series(trial := replace(dataset, skipped=dict(dataset.skipped)), slides, rules)
    in_volumes = sum(len(entries) for entries in sets if len(entries) >= FEWEST_SLICES)
    if 2 * in_volumes <= sum(map(len, sets)) and not any(first and first.is_mosaic for first in firsts):
        return None
    if any(len({(entry.label, entry.split) for entry in entries}) > 1 for entries in sets):
        note("The slices of a series have different labels or splits, so each slice is a separate image.")
        return None
    note("These files are the slices of scans, so each series is a case. For single slices, pass --case none.")
    dataset.skipped = trial.skipped
    return sets


def has_grey_scale_of_series(image: AnyImage, rules: ScanRules) -> bool:
    """Return whether this is a slice that a model with these rules must not read as it reads other single files."""
    if rules not in ("series", "stated window") or not (first := _tomographic_slice(image, rules)):
        return False
    return rules == "series" or not first.states_window


def _tomographic_slice(image: AnyImage, rules: ScanRules) -> "Slice | None":
    """Return the tags of a CT, MR or PET file of one frame, or None for any other file."""
    if not (dicom := as_dicom(image)):
        return None
    from lookalike.io.dicom.slices import slices_of

    try:
        first = slices_of(*dicom, rules)[0]
    except UnreadableImage:
        return None
    return first if first.is_tomographic and first.frame is None else None


def find_studies(dataset: Dataset) -> list[list[Case]] | None:
    """Join volumes whose names differ only in an MR sequence, such as `a_t1.nii` and `a_flair.nii`, into studies.

    Return a list of entries for each study, or None if no study has several files.
    """
    names = {case.path: study_and_sequence(case.path.name) for case in dataset.cases}
    # Beside a file called t3, the names t1 and t2 are no sequences.
    irregular = {path.parent for path, name in names.items() if name is None and is_volume_file(path)}
    numbered = _folders_of_numbered_sequences(names) - irregular
    studies: dict[object, list[Case]] = defaultdict(list)
    for case in dataset.cases:
        name, folder = names[case.path], case.path.parent
        if name and name[1].isdecimal() and folder not in numbered:
            name = None
        is_sequence = name and (name[0] or folder not in irregular)
        studies[(folder, name[0]) if name and is_sequence else case.path].append(case)
    if len(studies) == len(dataset):
        return None
    note("These files are sequences of studies, so each study is a case. For single files, pass --case none.")
    return list(studies.values())


def _folders_of_numbered_sequences(names: dict[Path, tuple[str, str] | None]) -> set[Path]:
    """Return the folders whose files are named as nnU-Net asks: by a study's own id, and a number from 0000."""
    numbers: dict[Path, dict[str, set[int]]] = defaultdict(lambda: defaultdict(set))
    for path, name in names.items():
        if name and name[1].isdecimal() and path.parent.name in _FOLDERS_OF_NUMBERED_SEQUENCES:
            numbers[path.parent][name[0]].add(int(name[1]))
    return {
        folder
        for folder, studies in numbers.items()
        if all(0 in of_study for of_study in studies.values())
        and (len(studies) > 1 or any(map(str.isdecimal, next(iter(studies)))))
    }


def join_registered_series(series: list[list[Case]], rules: ScanRules) -> list[list[Case]]:
    """Join the DICOM series that are different MR sequences of one study on one grid, such as T1, T2 and FLAIR."""
    on_one_grid: dict[object, list[_Series]] = defaultdict(list)
    for place, entries in enumerate(series):
        first = _tomographic_slice(entries[0].path, rules) if entries[1:] else None
        if not (first and first.sequence and first.study and first.position and first.directions):
            on_one_grid[place].append(_Series(entries))
            continue
        geometry = np.round([*first.position, *(10 * np.array([*first.directions, *first.spacing]))], 1)
        grid = first.kind.size, len(entries), *geometry.tolist()
        # Some anonymisers give all patients the same ids, so the series must also lie in one folder or in siblings.
        owner = first.kind.patient, first.study, entries[0].path.parent.parent, entries[0].label, entries[0].split
        on_one_grid[owner, grid].append(_Series(entries, first.sequence, first.kind.series_number, first.kind.series))
    cases = [
        [entry for one in study for entry in one.entries]
        for alike in on_one_grid.values()
        for study in _studies_among(alike)
    ]
    if len(cases) < len(series):
        note("Sequences of one study that lie on the same grid form one case. To keep them apart, pass --case series.")
    return cases


def _studies_among(series: list[_Series]) -> list[list[_Series]]:
    """Divide series that have the same ids and the same grid into studies.

    A sequence's name repeats if it was taken twice, or if an anonymiser gave several patients the same ids. Those
    patients have folders of their own, or series that share their numbers.
    """
    names = {one.sequence for one in series}
    if len(names) == len(series):
        return [series]
    by_folder = defaultdict(list)
    for one in series:
        by_folder[one.entries[0].path.parent].append(one)
    if len(by_folder) > 1 and any(len({one.sequence for one in own}) > 1 for own in by_folder.values()):
        return [study for own in by_folder.values() for study in _studies_among(own)]
    numbered = {(one.sequence, one.number) for one in series}
    distinct = {(one.sequence, one.number, one.uid, one.entries[0].path.parent) for one in series}
    return [series] if len(names) > 1 and len(numbered) == len(distinct) else [[one] for one in series]


def split_into_series(dataset: Dataset, slides: set[Path], rules: ScanRules) -> list[list[Case]]:
    """Return the data set's entries in lists, with one list for each DICOM series and one for each other file.

    A file that has frames of several series is never divided, and goes with the first of them. A damaged file stays
    with its series.
    """
    from lookalike.io.series import series_id, series_in

    by_path = {case.path: case for case in dataset.cases}
    if not (dicom := dict.fromkeys(filter(is_dicom_file, by_path))):
        raise LookalikeError(
            "--case series is for DICOM files, and there are none. Pass --case COLUMN or --case folder."
        )
    dicom = {path: None for path in dicom if path not in slides}
    with progress_bar("Sorting series", len(dicom)) as advance:

        def files() -> Iterable[tuple[Path, Path]]:
            for file in dicom:
                yield file, file
                advance(1)

        series_files = [series.files for series in series_in(files(), dataset.skipped, rules)]
    others = [path for path in by_path if path not in dicom]
    damaged = [path for path in dicom if (why := dataset.skipped.get(str(path))) and not is_intact_non_image(why)]
    damaged += [
        path
        for path in others
        if path.suffix.lower() not in PICTURE_SUFFIXES
        and not (is_volume_file(path) or is_video(path) or path in slides)
    ]
    series_by_place, joined = defaultdict(list), set()
    for paths in series_files if damaged else ():
        series_by_place[paths[0].parent, ""].append(paths)
        if uid := series_id(paths[0]):
            series_by_place[paths[0].parent, uid].append(paths)
    for path in damaged:
        if len(candidates := series_by_place[path.parent, series_id(path)]) == 1:
            candidates[0].append(path)
            joined.add(path)
            dataset.skipped.pop(str(path), None)
    taken, sets = set[Path](), []
    for paths in [*series_files, *([path] for path in others if path not in joined)]:
        sets += [[by_path[path] for path in new]] if (new := [path for path in paths if path not in taken]) else []
        taken.update(paths)
    return sets
