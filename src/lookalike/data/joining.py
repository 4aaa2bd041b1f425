"""Joining a data set's images into cases, and cutting its unlabelled slides into tiles."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from lookalike.console import muted, note, progress_bar, warn
from lookalike.data.cases import CaseFiles, CaseInput, CaseKind, as_dicom, is_dicom_file, no_resolution
from lookalike.data.dataset import Case, Dataset
from lookalike.errors import LookalikeError, Message, some_of
from lookalike.io.archives import file_of, is_member, member_pixels
from lookalike.io.faults import is_no_fault
from lookalike.io.files import absolute, search
from lookalike.io.formats.tiff import SIDE_PICTURE, WHOLE_SLIDE
from lookalike.io.frames import FRAMES, HUGE_TIFF, ONE_IMAGE, SLIDE, layout_of
from lookalike.io.reader import PICTURE_SUFFIXES, AnyImage, UnreadableImage, opened, reading
from lookalike.io.slides import SLIDE_SUFFIXES, Slide
from lookalike.io.volumes import is_nifti
from lookalike.settings import updated

FOLDER, SERIES = "folder", "series"
ROW = "row of the table"
"""For a table that lacks the column by which a model's cases were joined."""


def join_cases(
    dataset: Dataset, kind: CaseKind, keeps_slides_whole: bool, of_cases: bool | None = None, reads_frames: bool = True
) -> None:
    """Afterwards either every sample is a case, or the only ones with many images are multi-frame files.

    `of_cases` says whether a model has learned cases. Without a model it is None, and multi-frame files make cases of
    all cases if they are the majority.
    """
    layouts = _layouts(dataset, kind)
    slides = _keep_slides(dataset, layouts, kind)
    clips = {path for path, layout in layouts.items() if layout == FRAMES}
    if kind.asks_for_tiles and not slides and dataset.cases:
        dataset.warn("These data hold no slide, so the size and the resolution of tiles change nothing.")
    if clips and not reads_frames:
        dataset.warn(_one_frame_only(len(clips)), sorted(path.name for path in clips))
        clips = set()
    if slides and not (kind.by or keeps_slides_whole):
        _cut_into_tiles(dataset, slides, kind)
    are_clips_cases = bool(clips) and (2 * len(clips) > len(dataset) if of_cases is None else of_cases)
    if not (
        kind.by
        or are_clips_cases
        or (slides and keeps_slides_whole)
        or any(one.images or is_nifti(one.path) for one in dataset.cases)
    ):
        if clips:
            _keep_clips_among_images(dataset, clips, has_model=of_cases is not None)
        return
    if are_clips_cases and of_cases is None and not kind.by:
        note(f"{len(clips):,} of {len(dataset):,} files have several frames, so each file is a case. See --case none.")
    sets, by = _sets(dataset, kind, slides), (kind.by or "").casefold()
    in_folder = Counter(home for own in sets for home in {one.path.parent for one in own})
    cases, kept = [], dict[Path, dict[str, str]]()
    for own in sets:
        members = tuple(one.path for one in own)
        fills_folder = (
            by in (FOLDER, SERIES) and len({one.parent for one in members}) == in_folder[members[0].parent] == 1
        )
        first = next((member for member in members if file_of(member).exists()), members[0])
        path = first.parent if fills_folder and (by == FOLDER or members[1:]) else first
        every_frame = not all(map(is_dicom_file, clips.intersection(members)))
        stack = CaseFiles(path, members, kind.tiling if slides.intersection(members) else None, every_frame)
        cases.append(
            Case(path, **{name: _shared(own, name) for name in ("label", "group", "split")}, images=stack.text)
        )
        kept |= {path: dataset.kept[members[0]]} if members[0] in dataset.kept else {}
    dataset.case_names = {
        case.path: dataset.case_names[own[0].path]
        for case, own in zip(cases, sets, strict=True)
        if own[0].path in dataset.case_names
    }
    if len(cases) < len(dataset):
        note(f"Joining {len(dataset):,} files into {len(cases):,} cases.")
    dataset.cases, dataset.kept = cases, kept
    dataset.count_passed_over()


def _layouts(dataset: Dataset, kind: CaseKind) -> dict[Path, str]:
    """Of the files that hold more than one image."""
    layouts = {}
    with progress_bar("Reading headers", len(dataset)) as advance:
        for case in dataset.cases:
            if (layout := layout_of(case.path, kind.asks_for_tiles)) != ONE_IMAGE:
                layouts[case.path] = layout
            advance(1)
    return layouts


def _keep_slides(dataset: Dataset, layouts: dict[Path, str], kind: CaseKind) -> set[Path]:
    """Leaves one sample for each slide, and returns their paths."""
    if not (files := [path for path, layout in layouts.items() if layout in (SLIDE, HUGE_TIFF)]):
        return set()
    from lookalike.io.dicom.file import one_file_for_each_slide

    slides, folders = set(one_file_for_each_slide(files)), {path.parent for path in files}
    dropped = {path: "lower level of a slide" for path in files if path not in slides}
    neighbours = (one.path for one in dataset.cases if one.path.parent in folders and one.path not in layouts)
    dropped |= dict.fromkeys(filter(_is_side_picture, neighbours), "slide's label or overview")
    dataset.pass_over({str(path): what for path, what in dropped.items()})
    if not kind.asks_for_tiles and 2 * len(slides) < len(dataset) - len(dropped):
        # Among plain images, a slide is a stray unless its suffix announces it. A huge TIFF is refused when it is read.
        strays = {path for path in slides if path.suffix.lower() not in SLIDE_SUFFIXES}
        if left_out := sorted(path for path in strays if layouts[path] == SLIDE):
            dataset.warn(
                f"{len(left_out):,} slides lie among plain images, and are left out. Give them a folder of their own.",
                (path.name for path in left_out),
            )
        slides, dropped = slides - strays, dropped | dict.fromkeys(left_out, "")
    dataset.cases = [one for one in dataset.cases if one.path not in dropped]
    return slides


def _is_side_picture(path: Path) -> bool:
    from lookalike.io.dicom.file import read_tags

    try:
        if is_dicom_file(path):
            with opened(path) as stream, reading(path):
                read_tags(stream)
    except UnreadableImage as error:
        return error.reason == SIDE_PICTURE
    return False


def _keep_clips_among_images(dataset: Dataset, clips: set[Path], has_model: bool) -> None:
    dataset.cases = [
        replace(one, images=CaseFiles(one.path, (one.path,), every_frame=True).text) if one.path in clips else one
        for one in dataset.cases
    ]
    if not has_model:
        dataset.warn(
            f"{len(clips):,} files have several frames, and the others are single images. Scores, searches and "
            "predictions use every frame, but a training step sees only one frame of each.",
            sorted(path.name for path in clips),
        )


def _one_frame_only(count: int) -> str:
    return f"With --case none, only one frame is read of {count:,} files with several. A finding in another is missed."


def cases_in(folder: Path, kind: CaseKind) -> list[CaseInput]:
    """For a model of cases: the folder's series, volumes or slides, or else each folder of images."""
    if not (files := search(folder := absolute(folder)).images):
        raise LookalikeError(Message("A case needs at least one image.", [folder]))
    by: str | None = FOLDER
    if (kind.by or SERIES).casefold() == SERIES:
        are_whole = all(is_nifti(file) or layout_of(file, kind.asks_for_tiles) != ONE_IMAGE for file in files)
        are_whole = are_whole and not (kind.by and any(map(is_dicom_file, files)))
        by = None if are_whole else SERIES if any(map(is_dicom_file, files)) else FOLDER
    dataset = Dataset(list(map(Case, files)))
    with muted():
        join_cases(dataset, updated(kind, by=by), keeps_slides_whole=True, of_cases=True)
    dataset.check_skipped()
    return list(dataset.inputs())


def as_case_input(given: AnyImage | list[AnyImage], kind: CaseKind, reads_frames: bool = True) -> CaseInput:
    """For a model of cases, a folder or a list is one. For any model, so is a volume, a slide or a multi-frame file."""
    if isinstance(given, Path) and given.is_dir() and kind.whole:
        if len(found := cases_in(given, kind)) > 1:
            fix = "Give each by its own folder or files, or use a command that takes DATA."
            raise LookalikeError(Message(f"This folder holds {len(found):,} cases, not one. {fix}", [given]))
        return found[0]
    members = [
        absolute(one) if isinstance(one, Path) else one for one in (given if isinstance(given, list) else [given])
    ]
    path = members[0] if members and isinstance(members[0], Path) else Path(members[0].name if members else "list")
    if not members:
        raise LookalikeError(Message("A case needs at least one image.", [path]))
    layouts = [layout_of(one, kind.asks_for_tiles and isinstance(one, Path)) for one in members]
    if slides := [one for one, layout in zip(members, layouts, strict=True) if layout in (SLIDE, HUGE_TIFF)]:
        lower_levels = _lower_levels(slides)
        members = [one for one in members if not (isinstance(one, Path) and one in lower_levels)]
    if (clips := layouts.count(FRAMES)) and not reads_frames:
        warn(Message(_one_frame_only(clips), [path.name]))
        return CaseFiles(path, tuple(members)) if isinstance(given, list) else given
    has_volumes = any(isinstance(one, Path) and _is_volume(one) for one in members)
    if not isinstance(given, list) and not (kind.whole or slides or clips or has_volumes):
        return given
    # A model of cases has learned DICOM frames in the grey levels of their series.
    is_series = kind.whole and len(members) == 1 and as_dicom(members[0]) is not None
    return CaseFiles(path, tuple(members), kind.tiling if slides else None, bool(clips) and not is_series)


def _lower_levels(slides: list[AnyImage]) -> set[Path]:
    """The files of DICOM slides that would give the same tiles again. OpenSlide cannot read a slide from memory."""
    from lookalike.io.dicom.file import one_file_for_each_slide

    if held := [one for one in slides if not isinstance(one, Path)]:
        raise UnreadableImage(Path(held[0].name), WHOLE_SLIDE)
    files = [one for one in slides if isinstance(one, Path)]
    return set(files) - set(one_file_for_each_slide(files))


def _is_volume(path: Path) -> bool:
    return is_nifti(path) or (is_member(path) and np.ndim(member_pixels(path)) == 4)  # type: ignore[arg-type]


def _sets(dataset: Dataset, kind: CaseKind, slides: set[Path]) -> list[list[Case]]:
    by, sets = (kind.by or "").casefold(), defaultdict(list)
    if by == SERIES and not dataset.case_names:
        return _series(dataset, slides)
    for one in dataset.cases:
        sets[
            dataset.case_names.get(one.path)
            or (one.path.parent if by == FOLDER and not dataset.case_names else one.path)
        ].append(one)
    if dataset.case_names:
        return list(sets.values())
    return [sorted(own, key=lambda one: naturally(one.path)) for own in sets.values()]


def _series(dataset: Dataset, slides: set[Path]) -> list[list[Case]]:
    """A file is never parted, and so joins all series that have frames in it. A damaged one stays with its series."""
    from lookalike.io.series import series_id, series_in

    by_path = {one.path: one for one in dataset.cases}
    if not (dicom := dict.fromkeys(filter(is_dicom_file, by_path))):
        raise LookalikeError("--case series is for DICOM files, and there are none. Give a column, or `folder`.")
    dicom = {path: None for path in dicom if path not in slides}
    with progress_bar("Sorting series", len(dicom)) as advance:

        def files() -> Iterable[tuple[Path, Path]]:
            for file in dicom:
                yield file, file
                advance(1)

        found = [series.files for series in series_in(files(), dataset.skipped)]
    others = [path for path in by_path if path not in dicom]
    damaged = [path for path in dicom if (why := dataset.skipped.get(str(path))) and not is_no_fault(why)]
    damaged += [
        path
        for path in others
        if path.suffix.lower() not in PICTURE_SUFFIXES and not is_nifti(path) and path not in slides
    ]
    homes, joined = defaultdict(list), set()
    for own in found if damaged else ():
        homes[own[0].parent, ""].append(own)
        if uid := series_id(own[0]):
            homes[own[0].parent, uid].append(own)
    for path in damaged:
        if len(candidates := homes[path.parent, series_id(path)]) == 1:
            candidates[0].append(path)
            joined.add(path)
            dataset.skipped.pop(str(path), None)
    taken, sets = set[Path](), []
    for own in [*found, *([path] for path in others if path not in joined)]:
        sets += [[by_path[path] for path in new]] if (new := [path for path in own if path not in taken]) else []
        taken.update(own)
    return sets


def _shared(cases: list[Case], name: str) -> str:
    if len(values := sorted({getattr(one, name) for one in cases} - {""})) > 1:
        fix = "The label belongs to the case" if name == "label" else f"A case lies in one {name}"
        raise LookalikeError(
            f"The images of the case with {cases[0].path} have more than one {name}: {some_of(values)}. "
            f"{fix}. Check --case and --{name}."
        )
    return values[0] if values else ""


def _cut_into_tiles(dataset: Dataset, slides: set[Path], kind: CaseKind) -> None:
    """A slide's tiles are one group, so that a search can leave them out."""
    cases, unscaled, root = [], [], os.path.commonpath([path.parent for path in slides])
    with progress_bar("Finding tissue", len(slides)) as advance:
        for case in dataset.cases:
            if case.path not in slides:
                cases.append(case)
                continue
            try:
                with reading(case.path):
                    tiles = (slide := Slide(case.path)).tiles(kind.tiling)
                    unscaled += [case.path.name] * (slide.microns is None)
            except UnreadableImage as error:
                tiles, dataset.skipped[str(case.path)] = [], error.reason
            if not tiles:
                dataset.skipped.setdefault(str(case.path), "it shows only glass")
            name = case.path.relative_to(root).as_posix()
            cases += [replace(case, path=tile, group=case.group or name) for tile in tiles]
            dataset.kept |= dict.fromkeys(tiles, dataset.kept[case.path]) if case.path in dataset.kept else {}
            advance(1)
    if unscaled:
        dataset.warn(f"For each of {len(unscaled):,} slides, {no_resolution(kind.tiling.microns)}.", unscaled)
    note(f"Cutting {len(slides):,} slides into tiles of {kind.tiling.size} pixels of {kind.tiling.microns:g} µm.")
    dataset.cases = cases


def naturally(path: Path) -> list[tuple[int, str]]:
    """Slice 2 comes before slice 10."""
    return [(int(part), "") if part.isdecimal() else (-1, part) for part in re.split(r"(\d+)", str(path))]
