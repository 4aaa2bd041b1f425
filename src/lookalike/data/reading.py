"""Reading the data that a command is given, whether a folder, a table, an archive or one image.

This module also converts a data set's labels for a model or a segmenter once they are read.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from lookalike.console import muted, note
from lookalike.data.cases import CUTTING_SETTINGS, CaseFiles, CaseKind, is_dicom_file
from lookalike.data.dataset import Case, Dataset, Unlabelled
from lookalike.data.folders import read_folder
from lookalike.data.groups import NoSuchIds, find_groups, group_by_pattern, share_matched, stored_ids
from lookalike.data.joining import FOLDER, ROW, SERIES, as_case_input, join_cases
from lookalike.data.labels import Grades, LabelKind, Numbers
from lookalike.data.labels.numbers import far_out
from lookalike.data.layouts import read_archive, recognise
from lookalike.data.patients import hash_kept_columns
from lookalike.data.settings import CELL_SETTINGS, DataSettings
from lookalike.data.tables.ids import dicom_tag, hash_kind_of_title, spelling_key
from lookalike.data.tables.reader import expected_columns, read_table
from lookalike.errors import LookalikeError
from lookalike.io.archives import file_of, is_archive
from lookalike.io.files import absolute, is_image, is_video, walk
from lookalike.io.tables import DATA, JOINED, TABLE_SUFFIXES, Cells, held_tables, read_cells
from lookalike.settings import updated


def read_dataset(
    settings: DataSettings,
    labelled: bool = True,
    like: DataSettings | None = None,
    cases: CaseKind | None = None,
    known: Sequence[Case] = (),
    cuts_videos: bool = True,
) -> Dataset:
    """Read the folder, table or archive that the settings name, join its cases and find its groups.

    If `labelled` is false, images without a label are included too. Without `cuts_videos`, an unlabelled video
    stays one case, where a gallery would hold its frames.

    The other arguments serve to read new data as a run read its data. `like` holds the run's settings, whose label,
    group and kept columns are used if the new table has them. `cases` says how the model's cases were joined and its
    slides cut. `known` are the run's cases, which show how its groups were found.
    """
    source = absolute(settings.source)
    if any(
        Path(path).name in (DATA, JOINED) and Path(path) not in held_tables() for path in (source, settings.join or "")
    ):
        raise LookalikeError("These data were a DataFrame, which a run does not store. Give it again, from Python.")
    if not source.exists() and source not in held_tables():
        raise LookalikeError(f"{source} does not exist. Give a folder of images or a table.")
    if settings.images and not absolute(settings.images).is_dir():
        raise LookalikeError(f"The folder {settings.images} does not exist. Check --images.")
    if settings.join_on and not settings.join:
        raise LookalikeError("--join-on needs a second table. Give it with --join.")
    if settings.group and settings.group_pattern:
        raise LookalikeError("--group and --group-pattern both say where the groups are. Keep one of the two flags.")
    if settings.numbers and (settings.grades or settings.asks_for_findings):
        raise LookalikeError("--target learns a number, so leave out the options for grades and findings.")

    if like and like.has_no_groups and not (settings.group or settings.group_pattern):
        settings = updated(settings, group=like.group)
    reads_frames, cases = not settings.has_no_cases, cases or (like.case_kind if like else None)
    if settings.has_no_cases:
        settings, cases = updated(settings, case=None), cases and updated(cases, by=None)
    joins_sequences = not (settings.case or (cases and cases.by))
    expected = expected_columns(settings) + (expected_columns(like) if like else [])
    if cells := cells_of(source, expected, labelled):
        settings = _with_parsing_of(like, settings) if like else settings
        settings = _with_columns_of(like, settings, cells) if like else settings
        settings = _with_cases_of(cases, settings, cells)
        dataset = read_table(cells, settings, labelled)
    else:
        settings = _with_cases_of(cases, settings, None)
        settings = settings if reads_frames else updated(settings, case=None)
        dataset = _read_without_table(source, settings, labelled)
    order_as_grades(dataset, settings)
    if not dataset.cases:
        dataset.check_skipped()
        raise Unlabelled(f"{source} lists no labelled image. Check --label.")

    root = root_of(settings)
    if pattern := settings.group_pattern or _pattern_of(like, settings, dataset):
        group_by_pattern(dataset, pattern, root)
    if labelled:
        _refuse_near_spellings(dataset.kind.named(case.label for case in dataset.cases), "", f"{source}: the labels")
        _refuse_near_spellings({case.group for case in dataset.cases}, " ", f"{source}: the groups")
    _refuse_near_spellings(set(dataset.case_names.values()), " ", f"{source}: the cases")
    if dataset.has_group_column and not pattern and (kind := hash_kind_of_title(settings.group or "")):
        groups = stored_ids(dataset, [case.group for case in dataset.cases], kind)
        dataset.cases = [replace(case, group=group) for case, group in zip(dataset.cases, groups, strict=True)]
    keeps_slides_whole = labelled if settings.whole_slides is None else settings.whole_slides
    of_cases = cases.whole if cases else settings.whole_slides
    # A table labels each of its files, so they are joined unasked only for a model of cases.
    finds_scans = bool(cases and cases.whole) if cells else source.is_dir()
    join_cases(
        dataset,
        settings.case_kind,
        keeps_slides_whole,
        of_cases,
        reads_frames,
        cuts_videos,
        finds_scans,
        joins_sequences,
    )
    if not dataset.cases:
        dataset.check_skipped()
    if settings.has_no_groups:
        dataset.cases = [replace(case, group="") for case in dataset.cases]
    else:
        tag = None if dataset.has_group_column else dicom_tag(settings.group or (like.group if like else None))
        try:
            find_groups(dataset, settings, root, tag, known)
        except NoSuchIds:
            columns = f" Its columns are: {', '.join(cells.header)}." if cells else ""
            raise LookalikeError(
                f"{source} has no column {settings.group!r}, and no DICOM file with that id.{columns} Check --group."
            ) from None
    if settings.numbers:
        _sort_into_ranges(dataset, settings, labelled)
    hash_kept_columns(dataset)
    dataset.same_patients = settings.same_patients
    return dataset


def root_of(settings: DataSettings) -> Path:
    """Return the data's folder. Group patterns are matched against the paths below it."""
    source = absolute(settings.source)
    return source if source.is_dir() else absolute(settings.images or source.parent)


def _with_cases_of(model: CaseKind | None, settings: DataSettings, cells: Cells | None) -> DataSettings:
    """Return the settings with a model's way of joining cases and cutting slides, as far as these data allow."""
    if model is None:
        return settings
    by, source = settings.case or model.by, absolute(settings.source)
    if not settings.case and by and by.casefold() not in (FOLDER, SERIES) and (cells is None or cells.find(by) is None):
        by = ROW if cells else FOLDER if source.is_dir() else None
        note(f"These data have no column {model.by}, so each {by or 'file'} is a case. To change that, pass --case.")
    elif model.whole and not by and not cells and source.is_dir():
        by = SERIES if is_dicom_file(next(filter(is_image, walk(source)), source)) else None
    sizes = {name: getattr(settings, name) or getattr(model, name) for name in (*CUTTING_SETTINGS, "scan_rules")}
    return settings.model_copy(update=sizes | {"case": by} | ({"whole_slides": True} if model.whole else {}))


def _pattern_of(like: DataSettings | None, settings: DataSettings, dataset: Dataset) -> str | None:
    """Return a run's --group-pattern if these data have no groups yet and it matches all their paths, or else None."""
    if not like or not like.group_pattern or settings.group or dataset.has_groups:
        return None
    return like.group_pattern if share_matched(dataset, like.group_pattern, root_of(settings)) == 1 else None


def read_unlabelled(settings: DataSettings, labelled: Dataset) -> list[Case]:
    """Return the images that were left out of the `labelled` data set because they have no label."""
    if not labelled.without_label:
        return []
    try:
        with muted():
            whole = read_dataset(
                updated(settings, whole_slides=labelled.has_cases), labelled=False, known=labelled.cases
            )
    except LookalikeError as error:
        labelled.warn("The images without a label cannot be listed, and stay out of the gallery.", [error])
        return []
    # With the unlabelled files, groups may merge or get other ids. They are given the labelled cases' ids again.
    known = {case.path: case.group for case in labelled.cases}
    renamed = {entry.group: known[entry.path] for entry in whole.cases if entry.group and known.get(entry.path)}
    return [
        replace(case, group=renamed.get(case.group, case.group))
        for case in whole.cases
        if not case.label and case.path not in known
    ]


def read_image_or_dataset(settings: DataSettings, cases: CaseKind | None = None) -> Dataset:
    """Read one image, or a folder or table, as a data set. Labels are optional, and groups are not detected."""
    source = absolute(settings.source)
    if file_of(source) != source or (source.is_file() and is_image(source)):
        kind = _with_cases_of(cases and updated(cases, by=None), settings, None).case_kind
        if settings.has_no_cases and is_video(source):
            join_cases(frames := Dataset([Case(source)]), kind, keeps_slides_whole=True, reads_frames=False)
            return frames
        kind = updated(kind, scan_rules=cases.rules) if cases else kind
        item = as_case_input(
            source, updated(kind, whole=kind.whole or bool(kind.by)), reads_frames=not settings.has_no_cases
        )
        return Dataset([Case(source, images=item.text if isinstance(item, CaseFiles) else "")])
    return read_dataset(updated(settings, find_groups=False), labelled=False, cases=cases, cuts_videos=False)


def is_plain_folder(source: Path) -> bool:
    """Return whether the source is a folder and no public data set, so that any labels are its subfolders' names."""
    return source.is_dir() and not recognise(source, labelled=False)


def has_unseen_classes(source: str) -> bool:
    """Return whether this is a public data set whose usual split tests on other classes than it trains on."""
    known = recognise(absolute(source))
    return bool(known and known.layout.unseen_classes)


def cells_of(source: Path, expected: list[str], labelled: bool) -> Cells | None:
    """Return the table at `source`, which may be a public data set. Return None for a plain folder or an archive."""
    if source in held_tables():
        return read_cells(source, expected)
    if known := recognise(source, labelled):
        note(f"Reading {source.name} as {known.layout.name}.")
        return known.cells()
    if source.is_dir() or is_archive(source):
        return None
    if source.suffix.lower() not in TABLE_SUFFIXES:
        raise LookalikeError(
            f"{source} is neither a folder nor a table ({', '.join(TABLE_SUFFIXES)}), nor MedMNIST's .npz. "
            "For a single image or slide, give its folder."
        )
    return read_cells(source, expected)


def _read_without_table(source: Path, settings: DataSettings, labelled: bool) -> Dataset:
    allowed = {"group": dicom_tag(settings.group) or settings.has_no_groups, "split": settings.ignores_given_split}
    of_findings = "label_separator", "uncertain", "blank"
    for option in ("label", *of_findings, "group", "split", "image_column", "images", "join", "keep_columns"):
        if getattr(settings, option) and not allowed.get(option):
            flag, kind = option.replace("_", "-"), "a folder" if source.is_dir() else "an archive"
            raise LookalikeError(f"--{flag} is for a table, but {source} is {kind}. Give the table as DATA.")
    if settings.case and settings.case.casefold() not in (FOLDER, SERIES):
        raise LookalikeError(f"{source} has no columns, so --case must be {FOLDER} or {SERIES}.")
    dataset = (read_folder if source.is_dir() else read_archive)(source, labelled)
    if settings.ignores_given_split:
        dataset.cases = [replace(case, split="") for case in dataset.cases]
    return dataset


def _with_parsing_of(earlier: DataSettings, settings: DataSettings) -> DataSettings:
    """Return the settings with the `earlier` run's way of parsing labels filled in where they are unset."""
    return settings.model_copy(
        update={name: getattr(earlier, name) for name in CELL_SETTINGS if getattr(settings, name) is None}
    )


def _with_columns_of(earlier: DataSettings, settings: DataSettings, cells: Cells) -> DataSettings:
    """Return the settings with the `earlier` run's label, group and kept columns, if unset and in this table."""

    def present(name: str) -> bool:
        return cells.find(name) is not None or all(cells.find(title) is not None for title in name.split(","))

    roles = {role: getattr(earlier, role) for role in ("label", "group") if not getattr(settings, role)}
    if settings.group_pattern:
        roles.pop("group", None)
    taken = {
        role: name for role, name in roles.items() if name and (present(name) or (settings.join and role == "group"))
    }
    kept = settings.keep_columns or list(filter(present, earlier.keep_columns))
    return settings.model_copy(update=taken | {"keep_columns": kept})


def _refuse_near_spellings(names: set[str], gap: str, what: str) -> None:
    """Raise if two names differ only in case, spacing or a trailing `.0`, since they probably mean the same.

    Each run of spaces is replaced by `gap` for the comparison. With a space, the groups `1 11` and `11 1` stay
    distinct.
    """
    spellings = defaultdict(list)
    for name in sorted(names):
        spellings[spelling_key(name, gap)].append(name)
    for variants in spellings.values():
        if len(variants) > 1:
            listing = " and ".join(map(repr, variants))
            raise LookalikeError(
                f"{what} {listing} differ only in case or spacing, or as 1 and 1.0 do. Spell them alike, or rename one."
            )


def order_as_grades(dataset: Dataset, settings: DataSettings) -> None:
    """Convert the data set's labels to ordered grades, if the user passed --grades."""
    if settings.grades:
        dataset.kind.check_can_be_ordered(settings.source)
        convert_labels_for_model(dataset, Grades(settings.grades), [])


def _sort_into_ranges(dataset: Dataset, settings: DataSettings, labelled: bool) -> None:
    """Give the data set the kind `Numbers`, with ranges that are chosen without the labels of a given test split."""
    column = settings.label or "label"
    convert_labels_for_model(dataset, Numbers(column, ()), [])
    labels, rows = dataset.labels(), np.flatnonzero([case.split != "test" for case in dataset.cases])
    rows = rows if len(np.unique(labels[rows])) > 1 else np.arange(len(labels))
    dataset.kind = Numbers.fitted(column, labels[rows].tolist(), len(np.unique(dataset.groups()[rows])))
    if labelled and (suspects := far_out(labels.tolist())):
        dataset.warn(
            f"Some values of {column} lie far from all others. If they are mistakes or stand for a missing value, "
            "leave those cells blank.",
            suspects,
        )


def convert_labels_for_model(dataset: Dataset, kind: LabelKind, classes: list[str]) -> None:
    """Convert a data set's labels in place, to suit a model that learned this `kind` of label and these `classes`."""
    _relabel(dataset, *kind.adopt(_distinct_labels(dataset), dataset.kind, classes, dataset.finding_columns))


def label_for_segmenter(dataset: Dataset, kind: LabelKind, background: str | None) -> None:
    """Convert a data set's labels in place to those that a segmenter with this `background` class learns from."""
    if background:
        _relabel(dataset, *kind.for_segmenter(_distinct_labels(dataset), dataset.kind, background))


def check_kind_is_meant(dataset: Dataset, settings: DataSettings) -> None:
    """Raise if a table's labels were read as classes by default, and are probably a quantity such as an age."""
    # Runs from before 0.3, which have `find_groups = false`, took any numbers for classes, and must still resume.
    is_decided = settings.numbers is not None or settings.unseen_classes or settings.find_groups is False
    if not is_decided and (settings.label or Path(settings.source).suffix.lower() in TABLE_SUFFIXES):
        dataset.kind.check_is_meant(_distinct_labels(dataset), settings.label or "label")


def suggest_grades(dataset: Dataset) -> None:
    """Print a note if the labels look like another kind than they were read as, such as grades read as classes."""
    for sentence in dataset.kind.advice(_distinct_labels(dataset)):
        note(sentence)


def _distinct_labels(dataset: Dataset) -> set[str]:
    return {case.label for case in dataset.cases}


def _relabel(dataset: Dataset, kind: LabelKind, texts: dict[str, str]) -> None:
    dataset.kind = kind
    if texts:
        dataset.cases = [replace(case, label=texts.get(case.label, case.label)) for case in dataset.cases]
