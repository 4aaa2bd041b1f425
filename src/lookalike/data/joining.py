"""Joining a data set's images into cases, and cutting its unlabelled slides into tiles and videos into frames."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from lookalike.console import muted, note, progress_bar, warn
from lookalike.data.cases import CaseFiles, CaseInput, CaseKind, as_dicom, is_dicom_file, no_resolution
from lookalike.data.dataset import Case, Dataset
from lookalike.data.scan_cases import (
    find_series,
    find_studies,
    has_grey_scale_of_series,
    join_registered_series,
    split_into_series,
)
from lookalike.errors import LookalikeError, Message, counted, some_of
from lookalike.io.archives import file_of, is_member, member_pixels
from lookalike.io.files import absolute, search
from lookalike.io.formats.tiff import SIDE_PICTURE, WHOLE_SLIDE
from lookalike.io.frames import FRAMES, HUGE_TIFF, ONE_IMAGE, SLIDE, VIDEO, layout_of, open_video
from lookalike.io.grey_scales import ScanRules
from lookalike.io.raster import Refused
from lookalike.io.reader import AnyImage, UnreadableImage, opened, reading
from lookalike.io.slides import SLIDE_SUFFIXES, Slide
from lookalike.io.video import frame_path
from lookalike.io.volume_files import is_volume_file
from lookalike.settings import updated

FOLDER, SERIES = "folder", "series"
"""The values of --case that make one case of each folder, and of each DICOM series."""
ROW = "row of the table"
"""Stands in for --case when a table lacks the column that joined a model's cases. Each row is then a case."""


def join_cases(
    dataset: Dataset,
    kind: CaseKind,
    keeps_slides_whole: bool,
    of_cases: bool | None = None,
    reads_frames: bool = True,
    cuts_videos: bool = True,
    finds_scans: bool = False,
    joins_sequences: bool = False,
) -> None:
    """Join the data set's files into cases as `kind` says, and cut slides into tiles unless they are kept whole.

    Afterwards either all entries are cases of many images, or the only such entries are multi-frame files among single
    images. `of_cases` says whether the model was trained on cases. Without a model it is None, and every file becomes a
    case if most files have several frames.

    With `cuts_videos`, an unlabelled video is cut into frames whenever a slide would be cut into tiles. Without
    `reads_frames`, which is what --case none means, every video is cut. With `finds_scans`, the slices of a series and
    the sequences of a study are joined even if `kind` names nothing that joins cases. With `joins_sequences`, DICOM
    series are joined into studies too, which is right unless the user or the model asks for --case series.
    """
    rules = kind.scan_rules or ("file" if of_cases is False else "series")
    layouts = _multi_image_layouts(dataset, kind)
    slides = _keep_slides(dataset, layouts, kind)
    if videos := {path for path, layout in layouts.items() if layout == VIDEO}:
        note(f"Reading {counted(len(videos), 'video')} with --frames-per-second {kind.frame_rate:g}.")
        may_cut = cuts_videos and not (kind.by or keeps_slides_whole)
        whole = {case.path for case in dataset.cases if reads_frames and (case.label or not may_cut)}
        _cut_into_frames(dataset, videos - whole, kind)
        videos &= whole
    clips = {path for path, layout in layouts.items() if layout == FRAMES} | videos
    if kind.asks_for_tiles and not slides and dataset.cases:
        dataset.warn("These data hold no slide, so --tile-size and --microns-per-pixel have no effect.")
    if clips and not reads_frames:
        dataset.warn(_one_frame_warning(len(clips)), sorted(path.name for path in clips))
        clips = set()
    if slides and not (kind.by or keeps_slides_whole):
        _cut_into_tiles(dataset, slides, kind)
    scans = None
    # A model of single images goes on getting single slices, and an older model what it always got.
    if finds_scans and reads_frames and not (kind.by or dataset.case_names) and rules in ("series", "stated window"):
        scans = find_series(dataset, slides, rules) or find_studies(dataset)
    are_clips_cases = bool(clips) and (2 * len(clips) > len(dataset) if of_cases is None else of_cases)
    if not (
        kind.by
        or scans
        or are_clips_cases
        or (slides and keeps_slides_whole)
        or any(entry.images or is_volume_file(entry.path) for entry in dataset.cases)
    ):
        if clips:
            rates = {path: kind.frame_rate if path in videos else None for path in clips}
            _keep_clips_among_images(dataset, rates, rules, has_model=of_cases is not None)
        if of_cases is not None:
            dataset.cases = [_in_grey_scale_of_series(case, rules) for case in dataset.cases]
        return
    if are_clips_cases and of_cases is None and not kind.by and clips != videos:
        note(
            f"{len(clips):,} of {len(dataset):,} files have several frames, so each file is a case. "
            "To read only one frame of each file, pass --case none."
        )
    to_join = scans or _cases_to_join(dataset, kind, slides, rules)
    by = SERIES if scans else (kind.by or "").casefold()
    if by == SERIES and joins_sequences and rules in ("series", "stated window"):
        to_join = join_registered_series(to_join, rules)
    in_folder = Counter(folder for entries in to_join for folder in {entry.path.parent for entry in entries})
    cases, kept = [], dict[Path, dict[str, str]]()
    for entries in to_join:
        members = tuple(entry.path for entry in entries)
        fills_folder = (
            by in (FOLDER, SERIES) and len({member.parent for member in members}) == in_folder[members[0].parent] == 1
        )
        first = next((member for member in members if file_of(member).exists()), members[0])
        path = first.parent if fills_folder and (by == FOLDER or members[1:]) else first
        every_frame = not all(map(is_dicom_file, clips.intersection(members)))
        files = CaseFiles(
            path, members, kind.tiling if slides.intersection(members) else None, every_frame, rules=rules
        )
        files = replace(files, frame_rate=kind.frame_rate) if videos.intersection(members) else files
        files = replace(files, is_from_series=not members[1:] and has_grey_scale_of_series(first, rules))
        cases.append(
            Case(
                path, **{name: _shared_value(entries, name) for name in ("label", "group", "split")}, images=files.text
            )
        )
        kept |= {path: dataset.kept[members[0]]} if members[0] in dataset.kept else {}
    dataset.case_names = {
        case.path: dataset.case_names[entries[0].path]
        for case, entries in zip(cases, to_join, strict=True)
        if entries[0].path in dataset.case_names
    }
    if len(cases) < len(dataset):
        note(f"Joining {counted(len(dataset), 'file')} into {counted(len(cases), 'case')}.")
    dataset.cases, dataset.kept = cases, kept
    dataset.count_passed_over()


def _in_grey_scale_of_series(case: Case, rules: ScanRules) -> Case:
    """Make a single slice a case of one image, if the model has to see it in the grey levels of its series."""
    if case.images or not has_grey_scale_of_series(case.path, rules):
        return case
    return replace(case, images=CaseFiles(case.path, (case.path,), rules=rules, is_from_series=True).text)


def _multi_image_layouts(dataset: Dataset, kind: CaseKind) -> dict[Path, str]:
    """Return the layout, such as frames or slide, of each file that holds more than one image."""
    layouts = {}
    with progress_bar("Reading headers", len(dataset)) as advance:
        for case in dataset.cases:
            if (layout := layout_of(case.path, kind.asks_for_tiles)) != ONE_IMAGE:
                layouts[case.path] = layout
            advance(1)
    return layouts


def _keep_slides(dataset: Dataset, layouts: dict[Path, str], kind: CaseKind) -> set[Path]:
    """Leave one entry for each slide in the data set, and return the paths of the slides.

    The other pyramid levels of a DICOM slide, and its label and overview pictures, are dropped.
    """
    if not (files := [path for path, layout in layouts.items() if layout in (SLIDE, HUGE_TIFF)]):
        return set()
    from lookalike.io.dicom.file import one_file_for_each_slide

    slides, folders = set(one_file_for_each_slide(files)), {path.parent for path in files}
    dropped = {path: "lower level of a slide" for path in files if path not in slides}
    neighbours = (case.path for case in dataset.cases if case.path.parent in folders and case.path not in layouts)
    dropped |= dict.fromkeys(filter(_is_side_picture, neighbours), "slide's label or overview")
    dataset.pass_over({str(path): what for path, what in dropped.items()})
    if not kind.asks_for_tiles and 2 * len(slides) < len(dataset) - len(dropped):
        # Among mostly plain images, a slide is kept only if it has a slide's suffix. A huge TIFF is refused later.
        strays = {path for path in slides if path.suffix.lower() not in SLIDE_SUFFIXES}
        if left_out := sorted(path for path in strays if layouts[path] == SLIDE):
            dataset.warn(
                f"Skipping {counted(len(left_out), 'slide')} among plain images. Give slides a folder of their own.",
                (path.name for path in left_out),
            )
        slides, dropped = slides - strays, dropped | dict.fromkeys(left_out, "")
    dataset.cases = [case for case in dataset.cases if case.path not in dropped]
    return slides


def _is_side_picture(path: Path) -> bool:
    """Return whether this is the DICOM file of a slide's label or overview, which may show the patient's name."""
    from lookalike.io.dicom.file import read_tags

    try:
        if is_dicom_file(path):
            with opened(path) as stream, reading(path):
                read_tags(stream)
    except UnreadableImage as error:
        return error.reason == SIDE_PICTURE
    return False


def _keep_clips_among_images(
    dataset: Dataset, clips: dict[Path, float | None], rules: ScanRules, has_model: bool
) -> None:
    """Make each multi-frame file a case of all its frames, in a data set that otherwise has single images.

    `clips` gives the frame rate for each video, and None for each other multi-frame file.
    """
    dataset.cases = [
        replace(
            case,
            images=CaseFiles(case.path, (case.path,), every_frame=True, frame_rate=clips[case.path], rules=rules).text,
        )
        if case.path in clips
        else case
        for case in dataset.cases
    ]
    if not has_model:
        dataset.warn(
            f"{counted(len(clips), 'file has', 'files have')} several frames, and the others are single images. "
            "Scores, searches and predictions use every frame, but a training step sees only one frame of each file.",
            sorted(path.name for path in clips),
        )


def _one_frame_warning(count: int) -> str:
    return (
        f"{counted(count, 'file has', 'files have')} several frames, but with --case none only one frame of a file is "
        "read. A finding in any other frame is missed."
    )


def cases_in(folder: Path, kind: CaseKind) -> list[CaseInput]:
    """Return the cases in a folder, for a model that was trained on cases of many images.

    Each DICOM series, volume or slide is a case. If the folder has none of those, each folder of images is a case.
    """
    if not (files := search(folder := absolute(folder)).images):
        raise LookalikeError(Message("A case needs at least one image.", [folder]))
    by: str | None = FOLDER
    if (kind.by or SERIES).casefold() == SERIES:
        are_whole = all(is_volume_file(file) or layout_of(file, kind.asks_for_tiles) != ONE_IMAGE for file in files)
        are_whole = are_whole and not (kind.by and any(map(is_dicom_file, files)))
        by = None if are_whole else SERIES if any(map(is_dicom_file, files)) else FOLDER
    dataset = Dataset(list(map(Case, files)))
    with muted():
        join_cases(dataset, updated(kind, by=by), True, of_cases=True, finds_scans=True, joins_sequences=not kind.by)
    dataset.check_skipped()
    return list(dataset.inputs())


def as_case_input(given: AnyImage | list[AnyImage], kind: CaseKind, reads_frames: bool = True) -> CaseInput:
    """Return what the user gave as one input for a model: a single image, or the files of a case.

    A list, a volume, a slide, a video and a multi-frame file are each one case. A folder is one case if the model
    was trained on cases.
    """
    if isinstance(given, Path) and given.is_dir() and kind.whole:
        if len(cases := cases_in(given, kind)) > 1:
            fix = "Give the folder or the files of one case, or use a command that takes a whole data set."
            raise LookalikeError(Message(f"This folder holds {counted(len(cases), 'case')}, not one. {fix}", [given]))
        return cases[0]
    members = [
        absolute(image) if isinstance(image, Path) else image
        for image in (given if isinstance(given, list) else [given])
    ]
    path = members[0] if members and isinstance(members[0], Path) else Path(members[0].name if members else "list")
    if not members:
        raise LookalikeError(Message("A case needs at least one image.", [path]))
    layouts = [layout_of(image, kind.asks_for_tiles and isinstance(image, Path)) for image in members]
    if slides := [image for image, layout in zip(members, layouts, strict=True) if layout in (SLIDE, HUGE_TIFF)]:
        lower_levels = _lower_levels(slides)
        members = [image for image in members if not (isinstance(image, Path) and image in lower_levels)]
    if (clips := layouts.count(FRAMES) + layouts.count(VIDEO)) and not reads_frames:
        warn(Message(_one_frame_warning(clips), [path.name]))
        return CaseFiles(path, tuple(members), rules=kind.rules) if isinstance(given, list) else given
    has_volumes = any(map(_is_volume, members))
    is_slice = not members[1:] and has_grey_scale_of_series(members[0], kind.rules)
    if not isinstance(given, list) and not (kind.whole or slides or clips or has_volumes or is_slice):
        return given
    # A model of cases has learned DICOM frames in the grey levels of their series.
    is_series = kind.whole and len(members) == 1 and as_dicom(members[0]) is not None
    files = CaseFiles(
        path, tuple(members), kind.tiling if slides else None, bool(clips) and not is_series, rules=kind.rules
    )
    return replace(files, is_from_series=is_slice, frame_rate=kind.frame_rate if VIDEO in layouts else None)


def _lower_levels(slides: list[AnyImage]) -> set[Path]:
    """Return the files of DICOM slides that are further pyramid levels, and would give the same tiles again.

    This raises for a slide that is held in memory, which OpenSlide cannot read.
    """
    from lookalike.io.dicom.file import one_file_for_each_slide

    if held := [slide for slide in slides if not isinstance(slide, Path)]:
        raise UnreadableImage(Path(held[0].name), WHOLE_SLIDE)
    files = [slide for slide in slides if isinstance(slide, Path)]
    return set(files) - set(one_file_for_each_slide(files))


def _is_volume(image: AnyImage) -> bool:
    pixels = member_pixels(image) if isinstance(image, Path) and is_member(image) else None
    return is_volume_file(image) or (pixels is not None and pixels.ndim == 4)


def _cases_to_join(dataset: Dataset, kind: CaseKind, slides: set[Path], rules: ScanRules) -> list[list[Case]]:
    """Return the data set's entries in lists, with one list for each case that they will form."""
    by, sets = (kind.by or "").casefold(), defaultdict(list)
    if by == SERIES and not dataset.case_names:
        return split_into_series(dataset, slides, rules)
    for entry in dataset.cases:
        sets[
            dataset.case_names.get(entry.path)
            or (entry.path.parent if by == FOLDER and not dataset.case_names else entry.path)
        ].append(entry)
    if dataset.case_names:
        return list(sets.values())
    return [sorted(entries, key=lambda entry: natural_sort_key(entry.path)) for entries in sets.values()]


def _shared_value(cases: list[Case], name: str) -> str:
    """Return the label, group or split that all images of a case share. Raise if they disagree."""
    if len(values := sorted({getattr(case, name) for case in cases} - {""})) > 1:
        fix = f"All images of a case must have the same {name}"
        raise LookalikeError(
            f"The images of the case with {cases[0].path} have more than one {name}: {some_of(values)}. "
            f"{fix}. Check --case and --{name}."
        )
    return values[0] if values else ""


def _cut(dataset: Dataset, files: set[Path], pieces_of: Callable[[Path], list[Path]], title: str) -> None:
    """Replace each of these files by its tiles or frames. `title` labels the progress bar.

    The pieces of a file form one group, so that they stay in one split and a search can exclude a query's own file.
    """
    cases, root = [], os.path.commonpath([path.parent for path in files])
    with progress_bar(title, len(files)) as advance:
        for case in dataset.cases:
            if case.path not in files:
                cases.append(case)
                continue
            try:
                with reading(case.path):
                    pieces = pieces_of(case.path)
            except UnreadableImage as error:
                pieces, dataset.skipped[str(case.path)] = [], error.reason
            name = case.path.relative_to(root).as_posix()
            cases += [replace(case, path=piece, group=case.group or name) for piece in pieces]
            dataset.kept |= dict.fromkeys(pieces, dataset.kept[case.path]) if case.path in dataset.kept else {}
            advance(1)
    dataset.cases = cases


def _cut_into_frames(dataset: Dataset, videos: set[Path], kind: CaseKind) -> None:
    def frames_of(path: Path) -> list[Path]:
        return [frame_path(path, time) for time in open_video(path).sample(kind.frame_rate, path)]

    if videos:
        _cut(dataset, videos, frames_of, "Listing frames")


def _cut_into_tiles(dataset: Dataset, slides: set[Path], kind: CaseKind) -> None:
    unscaled: list[str] = []

    def tiles_of(path: Path) -> list[Path]:
        tiles = (slide := Slide(path)).tiles(kind.tiling)
        unscaled.extend([] if slide.microns or kind.slide_microns else [path.name])
        if not tiles:
            raise Refused("it shows only glass")
        return tiles

    _cut(dataset, slides, tiles_of, "Finding tissue")
    if unscaled:
        which = f"each of {len(unscaled):,} slides" if len(unscaled) > 1 else "1 slide"
        dataset.warn(f"For {which}, {no_resolution(kind.tiling.microns)}.", unscaled)
    count = counted(len(slides), "slide")
    note(f"Cutting {count} into tiles of {kind.tiling.size} pixels, at {kind.tiling.microns:g} µm per pixel.")


def natural_sort_key(path: Path) -> list[tuple[int, str]]:
    """Return a sort key that compares the numbers in a path by value, so that slice 2 comes before slice 10."""
    return [(int(part), "") if part.isdecimal() else (-1, part) for part in re.split(r"(\d+)", str(path))]
