"""Several findings for each row: listed in one cell, or marked in a column each."""

import re
from collections.abc import Collection, Iterable, Mapping

from lookalike.data.labels.text import NO_FINDING, as_text, findings_in, folded, means_none
from lookalike.data.settings import DataSettings
from lookalike.errors import LookalikeError

_NOT_GIVEN = ("?", "na", "n/a", "nan", "null", "<na>", "unknown")
_MARKS = {"1": 1, "0": 0, "-1": -1}
# As Python, JSON or NumPy print a list or a set: of quoted names, or of numbers.
_QUOTED = r"""'[^']*'|"[^"]*\""""
_LIST = re.compile(rf"[\[({{]\s*(({_QUOTED})[,\s]*)*[\])}}]|\[[^\[\]'\"]*\]|set\(\)")


def lists_findings(cells: Collection[str]) -> bool:
    """Whether these cells surely do. Any other separator may be part of a name."""
    filled = [cell for cell in cells if cell and not means_none(cell) and folded(cell) not in _NOT_GIVEN]
    if any("|" in cell for cell in filled):
        return True
    if not all(map(_LIST.fullmatch, filled)):
        return False
    rows = [_names(cell, None) for cell in filled]
    if _are_mark_vectors(rows):
        return any(sum(_MARKS[mark] != 0 for mark in row) > 1 for row in rows)
    # Bounds, such as [0, 5], are all of one length.
    has_one_length = len(set(map(len, rows))) == 1 and not re.search("['\"]", filled[0])
    return any(len(row) != 1 for row in rows) and not has_one_length


def listed_findings(cells: Collection[str], settings: DataSettings) -> dict[str, str]:
    """Each cell's label."""
    if doubtful := sorted(cell for cell in cells if folded(cell) in ("none", "-")):
        raise LookalikeError(
            f"Among findings, {doubtful[0]!r} may mean that there is none or that they are unknown. "
            f"Write {NO_FINDING}, or leave the cell blank."
        )
    rows = {cell: _names(cell, settings.label_separator) for cell in cells if cell and folded(cell) not in _NOT_GIVEN}
    if _are_mark_vectors(list(rows.values())):
        marks = {cell: {str(place): _MARKS[mark] for place, mark in enumerate(row)} for cell, row in rows.items()}
        labels = {cell: marked_findings(own, settings) for cell, own in marks.items()}
    else:
        labels = {cell: _counted(*findings_in("|".join(row)), [], settings) for cell, row in rows.items()}
    return dict.fromkeys(cells, "") | {"": NO_FINDING if settings.blank == "absent" else ""} | labels


def _are_mark_vectors(rows: list[list[str]]) -> bool:
    """As [1, 0, 1] are, whose findings have no names but their places."""
    return len(set(map(len, rows))) == 1 and len(rows[0]) > 1 and all(one in _MARKS for row in rows for one in row)


def marked_findings(marks: Mapping[str, int | None], settings: DataSettings) -> str:
    """Each column's title → 1, 0, -1 or None for a blank. Empty if nothing is known."""
    has_none = any(mark == 1 and means_none(name) for name, mark in marks.items())
    marks = {name: mark for name, mark in marks.items() if not means_none(name)}
    present, uncertain, blank = ([name for name, mark in marks.items() if mark == one] for one in (1, -1, None))
    # Whoever marked "No Finding" has answered for the blanks.
    text = _counted(present, uncertain, [] if has_none else blank, settings)
    return text if has_none or len(findings_in(text)[1]) < len(marks) else ""


def _counted(present: list[str], uncertain: list[str], blank: Iterable[str], settings: DataSettings) -> str:
    unknown = [] if settings.blank == "absent" else list(blank)
    if settings.uncertain == "present":
        return as_text(present + uncertain, unknown)
    return as_text(present, unknown if settings.uncertain == "absent" else unknown + uncertain)


def _names(cell: str, separator: str | None) -> list[str]:
    if means_none(cell):
        return []
    if not _LIST.fullmatch(cell):
        parts = cell.split(separator) if separator else [cell]
    elif quoted := re.findall(_QUOTED, cell):
        parts = [name[1:-1] for name in quoted]
    else:
        inner = cell.removeprefix("set")[1:-1]
        parts = inner.split(separator or (None if re.fullmatch(r"[-\d.\s]*", inner) else ","))
    return [re.sub(r"^(-?\d+)\.0*$", r"\1", name) for name in map(str.strip, parts) if name]
