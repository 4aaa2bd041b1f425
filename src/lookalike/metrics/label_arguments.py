"""Findings and grades as callers of `score` hold them. They are read as a table's would be."""

from collections.abc import Iterable, Iterator, Set
from typing import Any

import numpy as np

from lookalike.console import warn
from lookalike.data.labels import Classes, Findings, Grades, LabelKind
from lookalike.data.labels.grades import checked_grades
from lookalike.data.settings import DataSettings
from lookalike.data.tables.finding_cells import listed_findings, lists_findings, marked_findings
from lookalike.data.tables.frames import cell_text
from lookalike.errors import LookalikeError
from lookalike.metrics.arguments import is_missing


def as_labels(labels: Any, grades: Iterable[Any] | str | None, separator: str | None) -> tuple[Any, LabelKind]:
    """Several findings become a text for each image. All other labels stay as they are."""
    if grades is not None:
        if separator:
            raise LookalikeError("grades order one class for each image, so leave out label_separator.")
        return labels, Grades(checked_grades(grades))
    labels = list(labels) if isinstance(labels, Iterator) else labels
    titles, settings = getattr(labels, "columns", None), DataSettings(source="", label_separator=separator)
    table = labels if titles is None else np.asarray(labels, dtype=object)
    rows = table.tolist() if hasattr(table, "tolist") else table
    if not isinstance(rows, list | tuple):
        return labels, Classes()
    rows = [row.tolist() if hasattr(row, "tolist") else row for row in rows]
    if _are_marks(rows):
        names = list(map(str, range(len(rows[0])) if titles is None else titles))
        marks = ({name: None if is_missing(one) else one for name, one in zip(names, row, strict=True)} for row in rows)
        return [marked_findings(own, settings) or None for own in marks], Findings()
    cells = ["" if is_missing(row) else cell_text(row) for row in rows]
    if separator or _are_findings(rows, set(cells)):
        texts = listed_findings(set(cells), settings)
        return [texts[cell] or None for cell in cells], Findings()
    if any("|" in cell for cell in cells):
        warn('Each label counts as one class. If bars part several findings, pass label_separator="|".')
    return labels, Classes()


def _are_marks(rows: list[Any]) -> bool:
    """Columns of 1, 0 and -1, of which some row has several 1s."""
    if not all(isinstance(row, list | tuple) and len(row) == len(rows[0]) for row in rows):
        return False
    values = [[one for one in row if not is_missing(one)] for row in rows]
    return all(one in (-1, 0, 1) for row in values for one in row) and any(row.count(1) > 1 for row in values)


def _are_findings(rows: list[Any], cells: set[str]) -> bool:
    """A bar may also join a site and a class. Rows of numbers that are all of one length may be anything."""
    if not lists_findings(cells):
        return False
    if joined := [cell for cell in cells if "|" in cell]:
        return any(part.strip() in cells for cell in joined for part in cell.split("|"))
    lists = [row for row in rows if isinstance(row, list | tuple | Set)]
    return len(set(map(len, lists))) != 1 or all(isinstance(one, str) for row in lists for one in row)
