"""Reading each row's label, from one column or from a column for each class or finding."""

import re
from collections.abc import Callable, Collection

from lookalike.console import note
from lookalike.data.dataset import Dataset, Unlabelled, UnnamedLabels
from lookalike.data.labels import Findings, Grades
from lookalike.data.labels.numbers import as_numbers
from lookalike.data.quantities import is_missing
from lookalike.data.settings import DataSettings
from lookalike.data.tables.findings import (
    MISSING_NUMBERS,
    elements_of,
    listed_findings,
    lists_findings,
    marked_findings,
    perhaps_several,
    surely_several,
)
from lookalike.errors import LookalikeError, some_of
from lookalike.io.files import without_suffix
from lookalike.io.tables import Cells, column_key

_YES = re.compile(r"1([.,]0*)?|true|yes|x", re.IGNORECASE)
_NO = re.compile(r"(0([.,]0*)?|false|no)?", re.IGNORECASE)
_UNCERTAIN = re.compile(r"[-−]1([.,]0*)?")
_NUMBER = re.compile(r"[-−]?\d+([.,]\d*)?")
_TITLE_OF_LABELS = re.compile(r"(dx|diagnosis|class|category|target|findings?|labels?)(name|labels?)?")


def label_columns(
    cells: Cells, name: str | None, taken: Collection[int | None], required: bool, flag: str = "--label"
) -> list[int]:
    """Return the indices of the label columns: one column, or one for each class or finding.

    `name` may list several titles, separated by commas. Without it, the column `label` or any one-hot columns are used.
    """
    if (index := cells.find(name or "label")) is not None:
        return [index]
    if name:
        names = [text.strip() for text in name.split(",") if text.strip()]
        return list(dict.fromkeys(cells.require(text, flag) for text in names or [name]))
    candidates = [
        index
        for index, title in enumerate(cells.header)
        if title and index not in taken and _is_indicator_column([row[index] for row in cells.rows])
    ]
    counts = [sum(bool(_YES.fullmatch(row[index])) for index in candidates) for row in cells.rows]
    # Columns of 0 and 1 may also record sex or a biopsy. They are not trusted if another title suggests labels, or if
    # a title is a file name, which means that the table has no header.
    doubtful = any(
        _TITLE_OF_LABELS.fullmatch(column_key(text)) or without_suffix(text) != text for text in cells.header
    )
    if required and 0 in counts:  # Any column may hold the missing classes.
        cells.check_saved(index for index, title in enumerate(cells.header) if title and index not in taken)
    if len(candidates) > 1 and not doubtful and (2 * counts.count(0) < len(counts) if required else set(counts) == {1}):
        note(f"Taking the classes from the one-hot columns {some_of(cells.header[index] for index in candidates)}.")
        return candidates
    if required:
        raise (UnnamedLabels if doubtful else Unlabelled)(cells.lacks("label", "--label"))
    return []


def read_any_labels(
    cells: Cells, columns: list[int], settings: DataSettings, dataset: Dataset, labelled: bool
) -> list[str]:
    """Return each row's label: a class, a set of findings or a number. Findings also set `dataset.kind`."""
    warn = dataset.warn if labelled else None
    cells.check_saved(columns)
    _blank_missing_numbers(cells, columns, settings)
    texts = {row[index] for row in cells.rows for index in columns}
    if settings.numbers and columns:
        if columns[1:]:
            raise LookalikeError(
                f"--target takes one column of {cells.path}. Its columns are: {some_of(cells.header, 30)}."
            )
        numbers = as_numbers(texts, f"In {cells.path}, the values of {cells.header[columns[0]]}")
        return [numbers[row[columns[0]]] for row in cells.rows]
    are_indicators = all(_is_yes_or_no(text) or _UNCERTAIN.fullmatch(text) for text in texts)
    if len(columns) > 1:
        # Only columns that the user named can be findings. Others may record anything, such as sex beside the classes.
        shows_findings = bool(settings.label) and (
            any(map(_UNCERTAIN.fullmatch, texts))
            or any(sum(bool(_YES.fullmatch(row[index])) for index in columns) > 1 for row in cells.rows)
        )
    else:
        filled = [text for text in texts if not is_missing(text)]
        shows_findings = lists_findings(texts) or (bool(filled) and all(map(elements_of, filled)))
    if not columns or not (settings.asks_for_findings or (shows_findings and settings.findings is None)):
        if warn and are_indicators and any(map(_UNCERTAIN.fullmatch, texts)) and not settings.grades:
            warn("The label -1 counts as a class of its own. If it means uncertain, pass --uncertain unknown.")
        # A grade with a decimal comma, such as 1,5, is no list of the grades 1 and 5.
        are_grades = settings.grades and all(map(Grades(settings.grades).can_score, texts - {""}))
        return read_labels(cells, columns, None if are_grades else warn)
    dataset.kind = kind = Findings()
    if len(columns) > 1 or (are_indicators and not settings.label_separator):
        dataset.finding_columns = [cells.header[index] for index in columns]
        if titled := [cells.header[index] for index in columns if re.search(r"\||\?$", cells.header[index])]:
            raise LookalikeError(f"{cells.path}: a finding's name cannot hold | or end in ?. Rename {titled[0]!r}.")
        rows = zip(cells.lines, cells.rows, strict=True)
        return [marked_findings(_indicators(cells, columns, line, row), settings) for line, row in rows]
    labels = listed_findings(texts, settings)
    if warn and (joined := sorted(surely_several(kind.named(labels.values())))):
        warn(f"These findings may each be several: {some_of(map(repr, joined))}. If so, pass --label-separator.")
    return [labels[row[columns[0]]] for row in cells.rows]


def _blank_missing_numbers(cells: Cells, columns: list[int], settings: DataSettings) -> None:
    """Blank the label cells such as `NA`, if the other labels are numbers, yes and no, or the given grades.

    Among names, `NA` may be the name of a class.
    """
    texts = {row[index] for row in cells.rows for index in columns}
    missing = {text for text in texts if text.casefold() in MISSING_NUMBERS}
    if settings.grades:
        missing = {text for text in missing if not Grades(settings.grades).can_score(text)}
    elif len(columns) == 1 and not all(_NUMBER.fullmatch(text) or _is_yes_or_no(text) for text in texts - missing):
        return
    for row in cells.rows if missing and texts - missing - {""} else ():
        for index in columns:
            row[index] = "" if row[index] in missing else row[index]


def read_labels(cells: Cells, columns: list[int], warn: Callable[[str], None] | None) -> list[str]:
    """Return each row's class, or an empty string for a row without one.

    If `warn` is given, labels that certainly list several findings are refused, and doubtful ones cause a warning.
    """
    cells.check_saved(columns)
    if len(columns) > 1:
        return _one_hot(cells, columns)
    labels = [row[columns[0]] if columns else "" for row in cells.rows]
    if not warn:
        return labels
    classes = set(labels) - {""}
    if several := surely_several(classes):
        rows = [f"line {line} ({label})" for line, label in zip(cells.lines, labels, strict=True) if label in several]
        raise LookalikeError(
            f"{cells.path} has rows with several findings: {some_of(rows)}. To learn each finding, pass the character "
            "between them as --label-separator. To treat each mixture as one class, give it a name such as a_with_b."
        )
    if doubtful := sorted(perhaps_several(classes)):
        warn(
            f"These labels may list several findings, yet count as one class each: {some_of(map(repr, doubtful))}. "
            "If they do, pass --label-separator."
        )
    return labels


def _is_yes_or_no(value: str) -> bool:
    return bool(_YES.fullmatch(value) or _NO.fullmatch(value))


def _is_indicator_column(values: list[str]) -> bool:
    """Return whether a column holds yes and no, or 1 and 0.

    A few other values such as NA or -1 are allowed, and are reported later. A number such as 2 makes the column a
    count.
    """
    odd = [value for value in values if not _is_yes_or_no(value)]
    return any(values) and 2 * len(odd) < sum(map(bool, values)) and not any(value[0].isdecimal() for value in odd)


def _indicators(cells: Cells, columns: list[int], line: int, row: list[str]) -> dict[str, int | None]:
    """Return a row's value for each finding's title: 1 (present), 0 (absent), -1 (uncertain) or None (blank)."""
    indicators: dict[str, int | None] = {}
    for title, value in ((cells.header[index], row[index]) for index in columns):
        if not (_is_yes_or_no(value) or _UNCERTAIN.fullmatch(value)):
            raise LookalikeError(f"{cells.path}, line {line}: {title} is {value!r}, not 1, 0, -1 or blank. Correct it.")
        indicators[title] = None if not value else 1 if _YES.fullmatch(value) else 0 if _NO.fullmatch(value) else -1
    return indicators


def _one_hot(cells: Cells, columns: list[int]) -> list[str]:
    labels, several = [], []
    for line, row in zip(cells.lines, cells.rows, strict=True):
        classes = [cells.header[index] for index in columns if _YES.fullmatch(row[index])]
        for index in columns:
            if not _is_yes_or_no(row[index]):
                raise LookalikeError(
                    f"{cells.path}, line {line}: {cells.header[index]} is {row[index]!r}, not 0 or 1. Correct it."
                )
        several += [f"line {line} ({' and '.join(classes)})"] if len(classes) > 1 else []
        labels.append(classes[0] if classes else "")
    if several:
        raise LookalikeError(
            f"{cells.path} has rows with several findings: {some_of(several)}. "
            "Name the columns that hold the findings or the classes, as in --label A or --label A,B,C. "
            f"The columns are: {', '.join(filter(None, cells.header))}."
        )
    return labels
