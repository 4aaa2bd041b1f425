"""Reading a data set from a table with one row for each image or folder of images, and joining a second table."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import compress
from pathlib import Path
from unicodedata import normalize

from lookalike.console import note
from lookalike.data.dataset import Case, Dataset, split_named
from lookalike.data.folders import pass_over
from lookalike.data.joining import FOLDER, ROW, SERIES, natural_sort_key
from lookalike.data.settings import DataSettings
from lookalike.data.tables.ids import dicom_tag, hash_kind_of_title, id_columns
from lookalike.data.tables.images import ImageColumn, ImageLocator, Names, PathEndings, names_in
from lookalike.data.tables.labels import label_columns, read_any_labels
from lookalike.errors import LookalikeError, counted, some_of
from lookalike.io.files import absolute, without_suffix
from lookalike.io.tables import Cells, column_key, read_cells

SPREADSHEET_ERROR = re.compile(r"#(N/A|REF!|VALUE!|NAME\?|DIV/0!|NULL!|NUM!)")
_ROUNDED_ID = re.compile(r"\d[.,]\d+E\+\d\d")
_NO_VALUE = ("na", "n/a", "nan", "none", "null", "unknown", "-", "?")


def expected_columns(settings: DataSettings) -> list[str]:
    """Return the titles of the columns that these settings use. They help to find a table's header row and sheet."""
    labels = (settings.label or "label").split(",")
    roles = [settings.group or "group", settings.split or "split", settings.label or "label", *labels]
    return [settings.image_column or "path", *roles, *settings.keep_columns, *filter(None, [settings.case])]


def read_table(cells: Cells, settings: DataSettings, labelled: bool) -> Dataset:
    """Return the data set that a table describes. If `labelled` is true, rows without a label are left out."""
    dataset = Dataset([])
    locator = ImageLocator(cells.path.parent, absolute(settings.images) if settings.images else None)
    unmatched: set[int] = set()
    if settings.join:
        cells, unmatched = _with_second_table(cells, settings, locator, dataset, labelled)
    for doubt in cells.doubts:
        dataset.warn(*doubt)
    columns = {
        "group": None
        if settings.has_no_groups
        else _column(cells, "group", settings.group, bool(dicom_tag(settings.group))),
        "split": None if settings.ignores_given_split else _column(cells, "split", settings.split),
    }
    flag = "--target" if settings.numbers else "--label"
    label_indices = label_columns(cells, settings.label, columns.values(), labelled, flag)
    case_index = _case_column(cells, settings.case)
    kept = _kept_columns(cells, settings, columns | {"label": label_indices[0] if len(label_indices) == 1 else None})
    cells.check_saved([*columns.values(), *label_indices, case_index, *kept.values()])
    images = ImageColumn(cells, settings.image_column, locator, label_indices)
    names_patients = bool(hash_kind_of_title(cells.header[images.index]))
    taken = [*columns.values(), *label_indices, None if names_patients else images.index]
    id_indices = id_columns(cells, taken) if settings.finds_groups else []
    cells.check_saved(id_indices[:1] if columns["group"] is None else [])
    with_errors = _blank_errors(cells, [*label_indices, columns["group"], case_index, *id_indices], dataset)
    if settings.blank == "absent" and with_errors & set(label_indices):
        raise LookalikeError(
            f"{cells.path} has errors such as #N/A among its findings, which --blank would hide. Correct them."
        )
    splits = {row[columns["split"]] for row in cells.rows} if columns["split"] is not None else set()
    if not any(splits) or not (labelled or all(map(split_named, splits))):
        columns["split"] = None

    first_seen: dict[Path, tuple[int, Case]] = {}
    unlabelled = []
    labels = read_any_labels(cells, label_indices, settings, dataset, labelled)
    for place, row in enumerate(cells.rows) if unmatched and settings.blank == "absent" else ():
        if cells.lines[place] in unmatched and not any(row[index] for index in label_indices):
            labels[place] = ""  # These cells are blank only because the joined table has no matching row.
    images.refuse_if_mostly_missing(compress(cells.rows, labels) if labelled else cells.rows)
    cases = _case_names(cells, case_index, dataset)
    # When merged cells are exported, only the first row of a case may keep the label.
    labelled_cases = set(compress(cases, labels)) - {""}
    for line, row, label, case in zip(cells.lines, cells.rows, labels, cases, strict=True):
        where, cell = f"{cells.path}, line {line}", row[images.index]
        if labelled and not label and case not in labelled_cases:
            unlabelled.append(line)
            continue
        files, folder = images.images_of(cell, where)
        if case and cell and not (files or folder or names_patients):
            files = [absolute(locator.root / cell)]  # The missing file counts among its case's lost images.
        if folder and (case_index is not None or settings.case == ROW):
            files, case = sorted(files, key=natural_sort_key), case or str(folder)
        if not files:
            name = cell if cell and not names_patients else f"line {line}"
            dataset.skipped[name] = "no images in it" if folder else "not found"
            continue
        values = {role: _normalised(row[index]) for role, index in columns.items() if index is not None}
        if "split" in values and (values["split"] or label or case not in labelled_cases):
            values["split"] = _parse_split(values["split"], where)
        if folder and not values.get("group") and not settings.has_no_groups:
            values["group"] = (
                folder.relative_to(locator.root) if locator.root in folder.parents else folder
            ).as_posix()
        for index in id_indices:
            dataset.id_columns.setdefault(cells.header[index], {}).update(dict.fromkeys(files, _normalised(row[index])))
        for entry in (Case(file, _normalised(label), **values) for file in files):
            in_two_cases = (case_index is not None or case) and dataset.case_names.setdefault(entry.path, case) != case
            if kept:
                dataset.kept[entry.path] = {title: row[index] for title, index in kept.items()}
            earlier_line, earlier = first_seen.setdefault(entry.path, (line, entry))
            if earlier != entry or in_two_cases:
                raise LookalikeError(
                    f"{cells.path}: lines {earlier_line} and {line} disagree about {entry.path}. Keep one of the two."
                )

    masks = pass_over(dataset, images.searched.values(), locator.root)
    dataset.cases = [entry for _, entry in first_seen.values() if entry.path not in masks]
    _check_groups(cells, dataset)
    if columns["group"] is not None:
        dataset.has_group_column, dataset.grouped_by = (
            True,
            f"the column {_group_title(cells, columns['group'], id_indices)}",
        )
    if unlabelled:
        dataset.without_label = len(unlabelled)
        dataset.warn(
            f"{counted(len(unlabelled), 'row of the table has', 'rows of the table have')} no label, "
            f"and will not be trained on or scored: {_lines(unlabelled)}."
        )
    return dataset


def _normalised(name: str) -> str:
    """Return the name with accents and no-break spaces normalised, since each has two encodings that look the same."""
    return normalize("NFC", name).replace("\N{NO-BREAK SPACE}", " ")


def _blank_errors(cells: Cells, columns: list[int | None], dataset: Dataset) -> set[int]:
    """Blank the cells of these columns that hold a spreadsheet error such as #N/A. Return the columns that had any."""
    lines, with_errors = [], set()
    for line, row in zip(cells.lines, cells.rows, strict=True):
        for index in columns:
            if index is not None and row[index].startswith("#") and SPREADSHEET_ERROR.fullmatch(row[index]):
                row[index] = ""
                lines.append(line)
                with_errors.add(index)
    if lines:
        dataset.warn(
            f"{counted(len(lines), 'cell holds', 'cells hold')} an error such as #N/A, which counts as blank: "
            f"{_lines(lines)}."
        )
    return with_errors


def _refuse_rounded(cells: Cells, role: str, ids: Iterable[str]) -> None:
    """Raise if a spreadsheet has turned a long id into a rounded number such as 1.23E+15."""
    if rounded := next(filter(_ROUNDED_ID.fullmatch, ids), None):
        raise LookalikeError(
            f"{cells.path}: a spreadsheet has rounded the {role} {rounded}. Export that column as text."
        )


def _check_groups(cells: Cells, dataset: Dataset) -> None:
    _refuse_rounded(cells, "group", (entry.group for entry in dataset.cases))
    if placeholders := sum(case.group.casefold() in _NO_VALUE for case in dataset.cases):
        dataset.warn(
            f"{counted(placeholders, 'row has', 'rows have')} a group such as NA, which counts as one group. "
            "If the group is unknown, leave the cell blank."
        )


def _group_title(cells: Cells, column: int, of_ids: list[int]) -> str:
    """Return the title to report for the column of groups.

    For a public data set, `group` is a copy of one of its published columns, whose title is more informative.
    """
    copies = (index for index in of_ids if all(row[index] == row[column] for row in cells.rows))
    return cells.header[next(copies, column) if column_key(cells.header[column]) == "group" else column]


def _column(cells: Cells, role: str, name: str | None, optional: bool = False) -> int | None:
    return cells.require(name, f"--{role}") if name and not optional else cells.find(name or role)


def _case_column(cells: Cells, name: str | None) -> int | None:
    """Return the index of the column that --case names, or None if it names no column.

    If the table has a column called `folder` or `series`, --case with that word means the column.
    """
    if not name or name == ROW:
        return None
    if name.casefold() not in (FOLDER, SERIES):
        return cells.require(name, "--case")
    if (index := cells.find(name)) is not None:
        note(f"Joining the rows by the table's column {cells.header[index]}. If that is not meant, rename it.")
    return index


def _case_names(cells: Cells, column: int | None, dataset: Dataset) -> list[str]:
    """Return each row's value in the column of cases. It is empty for a row that forms a case by itself."""
    names = ["" if column is None else _normalised(row[column]) for row in cells.rows]
    _refuse_rounded(cells, "case", names)
    if placeholders := sum(name.casefold() in _NO_VALUE for name in names):
        dataset.warn(
            f"{counted(placeholders, 'row has', 'rows have')} a case such as NA, and such a row is a case of its own."
        )
    return ["" if name.casefold() in _NO_VALUE else name for name in names]


def _kept_columns(cells: Cells, settings: DataSettings, roles: dict[str, int | None]) -> dict[str, int]:
    indices = (cells.require(name, "--keep-columns") for name in settings.keep_columns)
    kept = {cells.header[index]: index for index in indices if index != roles.get(column_key(cells.header[index]))}
    if clashing := [title for title in kept if column_key(title) in ("label", "group")]:
        raise LookalikeError(
            f"The column {clashing[0]!r} of {cells.path} cannot be kept, because a gallery already has a column "
            "of that name. Rename it."
        )
    return kept


def _with_second_table(
    cells: Cells, settings: DataSettings, locator: ImageLocator, dataset: Dataset, labelled: bool
) -> tuple[Cells, set[int]]:
    """Return the table with the columns of the --join table added, and the line numbers of rows without a match."""
    assert settings.join
    expected, label = expected_columns(settings), cells.find(settings.label or "label")
    images = ImageColumn(cells, settings.image_column, locator, [label])
    images.refuse_if_mostly_missing(row for row in cells.rows if not labelled or (label is not None and row[label]))
    second, wanted = read_cells(absolute(settings.join), [*expected, *cells.header]), expected[1:]
    keys = _key_columns(cells, second, images.index, settings)
    if settings.finds_groups:
        # An id that differs between the rows of one key, such as a patient's studies, says nothing about an image.
        count = len({row[keys[1]] for row in second.rows})
        ids = [
            index
            for index in id_columns(second, [])
            if len({(row[keys[1]], row[index]) for row in second.rows}) == count
        ]
        wanted += [second.header[index] for index in ids]
    if label is None and (their_label := second.find(settings.label or "label")) is not None:
        # Rows that are sure to get a label can be tried before the join, which takes far longer.
        sure = {row[keys[1]] for row in second.rows if row[their_label]}
        images.refuse_if_mostly_missing(row for row in cells.rows if row[keys[0]] in sure)
    cells, unmatched = joined(cells, second, wanted, keys, by_images=keys[0] == images.index)
    if unmatched:
        dataset.warn(
            f"{counted(len(unmatched), 'row has', 'rows have')} no partner in the joined table: {_lines(unmatched)}."
        )
    return cells, set(unmatched)


def _parse_split(text: str, where: str) -> str:
    split = split_named(normalize("NFKC", text))
    if split is None:
        raise LookalikeError(f"{where}: the split {text!r} is not train, val or test. Correct it.")
    return split


def joined(
    first: Cells, second: Cells, wanted: Sequence[str], keys: tuple[int, int], by_images: bool = True
) -> tuple[Cells, list[int]]:
    """Add to the first table those `wanted` columns that only the second table has.

    `keys` are the indices of the linking column in each table. If `by_images` is true, the keys are compared as paths.
    Return the joined table, and the line numbers of the rows that have no match in the second table.
    """
    empty = {index for name in wanted if (index := first.find(name)) is not None and second.find(name) is not None}
    empty = {index for index in empty if not any(row[index] for row in first.rows)}
    first = replace(first, header=["" if index in empty else title for index, title in enumerate(first.header)])
    names_of = _path_names if by_images else lambda cell: (cell.casefold(),) * bool(cell)
    indices = [second.find(name) for name in wanted if first.find(name) is None]
    taken = [index for index in dict.fromkeys(indices) if index is not None]
    if not taken:
        raise LookalikeError(
            f"{second.path} adds no column that is used. Its columns are: {', '.join(filter(None, second.header))}. "
            "Name one with --group, --label or --split."
        )
    first.check_saved(keys[:1])
    second.check_saved([keys[1], *taken])
    offers: dict[Names, dict[tuple[str, ...], int]] = {}
    for line, row in zip(second.lines, second.rows, strict=True):
        offers.setdefault(names_of(row[keys[1]]), {}).setdefault(tuple(row[index] for index in taken), line)

    endings, rows, unmatched = PathEndings(offers.items()), [], []
    for line, row in zip(first.lines, first.rows, strict=True):
        # Either table may have the longer path, but the longer must end with the whole of the shorter.
        names = names_of(row[keys[0]])
        partners = next(
            (candidates for ending, candidates in endings.matches(names) if ending == names or ending in offers), []
        )
        matches = {values: number for offer in reversed(partners) for values, number in offer.items()}
        if len(matches) > 1:
            raise LookalikeError(
                f"{second.path}: lines {some_of(sorted(matches.values()))} disagree about {row[keys[0]]!r}. "
                "Keep one of these lines, or choose the column to join by with --join-on."
            )
        unmatched += [] if matches else [line]
        rows.append([*row, *next(iter(matches), [""] * len(taken))])
    if len(unmatched) == len(rows):
        raise LookalikeError(
            f"No {first.header[keys[0]]} of {first.path} matches any {second.header[keys[1]]} of {second.path}. "
            "Choose the column to join by with --join-on."
        )
    header = [*first.header, *(second.header[index] for index in taken)]
    return replace(first, header=header, rows=rows, doubts=first.doubts + second.doubts), unmatched


def _key_columns(first: Cells, second: Cells, image_column: int, settings: DataSettings) -> tuple[int, int]:
    """Return the indices of the columns that link the two tables, from --join-on or else by their titles and values."""
    if settings.join_on:
        first_title, _, second_title = settings.join_on.partition("=")
        return first.require(first_title, "--join-on"), second.require(second_title or first_title, "--join-on")
    if (index := second.find(first.header[image_column])) is not None:
        return image_column, index
    excluded = second.find(settings.label or "label"), second.find(settings.split or "split")
    others = {index: first.find(title) for index, title in enumerate(second.header) if title and index not in excluded}
    ids = _file_names(first, image_column)
    by_name = [
        (first_index, index)
        for index, first_index in others.items()
        if first_index is not None and any(row[first_index] for row in first.rows)
    ]
    by_content = [
        (image_column, index)
        for index, first_index in others.items()
        if first_index is None and len((names := _file_names(second, index)) & ids) > min(len(ids), len(names)) / 2
    ]
    # Any two columns of small numbers overlap, so such an overlap does not overrule a shared title.
    if by_content and not all(row[index].isdecimal() for _, index in by_content for row in second.rows):
        by_name = []
    if len(pairs := by_name + by_content) != 1:
        first.check_saved(others.values())
        second.check_saved(others)
        raise LookalikeError(
            f"It is not clear which columns link {first.path} ({', '.join(first.header)}) and {second.path} "
            f"({', '.join(second.header)}). Name them with --join-on NAME, or --join-on FIRST=SECOND."
        )
    note(f"Joining {second.path.name} by its column {second.header[pairs[0][1]]}.")
    return pairs[0]


def _file_names(cells: Cells, column: int) -> set[str]:
    return {name for row in cells.rows for name in _path_names(row[column])[-1:]}


def _path_names(cell: str) -> Names:
    return names_in(without_suffix(cell.casefold()))


def _lines(numbers: Sequence[int]) -> str:
    return f"{'line' if len(numbers) == 1 else 'lines'} {some_of(numbers)}"
