"""Several findings for each row: listed in one cell, or marked in a column each."""

import re
from collections.abc import Collection, Iterable, Mapping

from lookalike.data.labels.text import as_text, findings_in, means_none
from lookalike.data.settings import DataSettings

# As Python, JSON or NumPy print a list or a set: of quoted names, or of numbers.
_QUOTED = r"""'[^']*'|"[^"]*\""""
_LIST = re.compile(rf"[\[({{]\s*(({_QUOTED})[,\s]*)*[\])}}]|\[[^\[\]'\"]*\]|set\(\)")


def lists_findings(cells: Collection[str]) -> bool:
    """Whether these cells surely do. Any other separator may be part of a name."""
    filled = [cell for cell in cells if cell]
    are_lists = all(map(_LIST.fullmatch, filled)) and any(len(_names(cell, None)) != 1 for cell in filled)
    # Rows of marks, such as [0, 1, 0], have no names, and bounds, such as [0, 5], are of one length too.
    has_one_length = len({len(_names(cell, None)) for cell in filled}) == 1 and not re.search("['\"]", filled[0])
    return any("|" in cell for cell in filled) or (are_lists and not has_one_length)


def listed_findings(cell: str, settings: DataSettings) -> str:
    if not cell and settings.blank != "absent":
        return ""
    present, uncertain = findings_in("|".join(_names(cell, settings.label_separator)))
    return _counted(present, uncertain, [], settings)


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
    {"present": present, "absent": [], "unknown": unknown}[settings.uncertain or "unknown"].extend(uncertain)
    return as_text(present, unknown)


def _names(cell: str, separator: str | None) -> list[str]:
    if means_none(cell):
        return []
    if not _LIST.fullmatch(cell):
        parts = cell.split(separator) if separator else [cell]
    elif quoted := re.findall(_QUOTED, cell):
        parts = [name[1:-1] for name in quoted]
    else:
        inner = cell.removeprefix("set")[1:-1]
        parts = inner.split(separator or ("," if "," in inner or not inner.replace(" ", "").isdecimal() else None))
    return [name for name in map(str.strip, parts) if name]
