"""Joining a data set's images into cases, and cutting its unlabelled slides into tiles."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from lookalike.console import note, progress_bar
from lookalike.data.cases.contents import is_dicom_file, no_resolution
from lookalike.data.cases.nifti import is_nifti
from lookalike.data.cases.stack import CaseKind, Item, Stack
from lookalike.data.dataset import Dataset, Sample
from lookalike.data.images.archives import is_member, member_pixels
from lookalike.data.images.files import absolute, search
from lookalike.data.images.held import AnyImage
from lookalike.data.images.reader import UnreadableImage, reading
from lookalike.data.images.slides import Slide, is_slide
from lookalike.errors import LookalikeError, Message, some_of

FOLDER, SERIES = "folder", "series"


def join_cases(dataset: Dataset, kind: CaseKind, keeps_slides_whole: bool) -> None:
    """Afterwards either every sample is a case, or none is."""
    slides = {one.path for one in dataset.samples if is_slide(one.path, kind.asks_for_tiles)}
    if kind.asks_for_tiles and not slides and dataset.samples:
        dataset.warn("These data hold no slide, so the size and the resolution of tiles change nothing.")
    if slides and not (kind.by or keeps_slides_whole):
        _cut_into_tiles(dataset, slides, kind)
    if not (
        kind.by or (slides and keeps_slides_whole) or any(one.images or is_nifti(one.path) for one in dataset.samples)
    ):
        return
    sets, by = _sets(dataset, kind), (kind.by or "").casefold()
    in_folder = Counter(home for own in sets for home in {one.path.parent for one in own})
    samples, kept = [], dict[Path, dict[str, str]]()
    for own in sets:
        members = tuple(one.path for one in own)
        fills_folder = (
            by in (FOLDER, SERIES) and len({one.parent for one in members}) == in_folder[members[0].parent] == 1
        )
        path = members[0].parent if fills_folder and (by == FOLDER or members[1:]) else members[0]
        stack = Stack(path, members, kind.tiling if slides.intersection(members) else None)
        samples.append(
            Sample(path, **{name: _shared(own, name) for name in ("label", "group", "split")}, images=stack.text)
        )
        kept |= {path: dataset.kept[members[0]]} if members[0] in dataset.kept else {}
    dataset.case_names = {
        case.path: dataset.case_names[own[0].path]
        for case, own in zip(samples, sets, strict=True)
        if own[0].path in dataset.case_names
    }
    if len(samples) < len(dataset):
        note(f"Joining {len(dataset):,} files into {len(samples):,} cases.")
    dataset.samples, dataset.kept = samples, kept
    dataset.count_passed_over()


def as_item(given: AnyImage | list[AnyImage], kind: CaseKind) -> Item:
    """For a model of cases, a folder or a list is one. For any model, so is a volume or a slide."""
    if isinstance(given, Path) and given.is_dir() and kind.whole:
        path, members = absolute(given), list[AnyImage](sorted(search(absolute(given)).images, key=_naturally))
    else:
        members = given if isinstance(given, list) else [given]
        members = [absolute(one) if isinstance(one, Path) else one for one in members]
        path = members[0] if members and isinstance(members[0], Path) else Path(members[0].name if members else "list")
    if not members:
        raise LookalikeError(Message("A case needs at least one image.", [path]))
    files = [one for one in members if isinstance(one, Path)]
    has_slides = any(is_slide(one, kind.asks_for_tiles) for one in files)
    if not kind.whole and not isinstance(given, list) and not has_slides and not any(map(_is_volume, files)):
        return given
    return Stack(path, tuple(members), kind.tiling if has_slides else None)


def _is_volume(path: Path) -> bool:
    return is_nifti(path) or (is_member(path) and np.ndim(member_pixels(path)) == 4)  # type: ignore[arg-type]


def _sets(dataset: Dataset, kind: CaseKind) -> list[list[Sample]]:
    by, sets = (kind.by or "").casefold(), defaultdict(list)
    if by == SERIES and not dataset.case_names:
        return _series(dataset)
    for one in dataset.samples:
        sets[
            dataset.case_names.get(one.path)
            or (one.path.parent if by == FOLDER and not dataset.case_names else one.path)
        ].append(one)
    if dataset.case_names:
        return list(sets.values())
    return [sorted(own, key=lambda one: _naturally(one.path)) for own in sets.values()]


def _series(dataset: Dataset) -> list[list[Sample]]:
    """A file is never parted, and so joins all series that have frames in it."""
    from lookalike.data.cases.series import series_in

    by_path = {one.path: one for one in dataset.samples}
    if not (dicom := dict.fromkeys(filter(is_dicom_file, by_path))):
        raise LookalikeError("--case series is for DICOM files, and there are none. Give a column, or `folder`.")
    with progress_bar("Sorting series", len(dicom)) as advance:

        def files() -> Iterable[Path]:
            for file in dicom:
                yield file
                advance(1)

        found = [series.files for series in series_in(files(), dataset.skipped)]
    taken, sets = set[Path](), []
    for own in [*found, *([path] for path in by_path if path not in dicom)]:
        sets += [[by_path[path] for path in new]] if (new := [path for path in own if path not in taken]) else []
        taken.update(own)
    return sets


def _shared(samples: list[Sample], name: str) -> str:
    if len(values := sorted({getattr(one, name) for one in samples} - {""})) > 1:
        fix = "The label belongs to the case" if name == "label" else f"A case lies in one {name}"
        raise LookalikeError(
            f"The images of the case with {samples[0].path} have more than one {name}: {some_of(values)}. "
            f"{fix}. Check --case and --{name}."
        )
    return values[0] if values else ""


def _cut_into_tiles(dataset: Dataset, slides: set[Path], kind: CaseKind) -> None:
    """A slide's tiles are one group, so that a search can leave them out."""
    samples, unscaled = [], []
    with progress_bar("Finding tissue", len(slides)) as advance:
        for sample in dataset.samples:
            if sample.path not in slides:
                samples.append(sample)
                continue
            try:
                with reading(sample.path):
                    tiles = (slide := Slide(sample.path)).tiles(kind.tiling)
                    unscaled += [sample.path.name] * (slide.microns is None)
            except UnreadableImage as error:
                tiles, dataset.skipped[str(sample.path)] = [], error.reason
            if not tiles:
                dataset.skipped.setdefault(str(sample.path), "it shows only glass")
            samples += [replace(sample, path=tile, group=sample.group or sample.path.name) for tile in tiles]
            dataset.kept |= dict.fromkeys(tiles, dataset.kept[sample.path]) if sample.path in dataset.kept else {}
            advance(1)
    if unscaled:
        dataset.warn(f"For each of {len(unscaled):,} slides, {no_resolution(kind.tiling.microns)}.", unscaled)
    note(f"Cutting {len(slides):,} slides into tiles of {kind.tiling.size} pixels of {kind.tiling.microns:g} µm.")
    dataset.samples = samples


def _naturally(path: Path) -> list[tuple[int, str]]:
    """Slice 2 comes before slice 10."""
    return [(int(part), "") if part.isdecimal() else (-1, part) for part in re.split(r"(\d+)", str(path))]
