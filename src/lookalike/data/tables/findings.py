"""Cells that list several findings, and columns that mark one finding each."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from lookalike.data.labels.text import NO_FINDING, as_text, findings_in, folded, means_none
from lookalike.data.settings import DataSettings
from lookalike.errors import LookalikeError

# --- Labels that list several findings, as `Mass|Effusion`, `16 0` and `['a', 'b']` do.

_JOINER = re.compile(r"[|;,+&/\n]|\band\b")
_GAP = re.compile(r"[|;,+&/\s_\-\[\](){}'\"]+")
_LIST = re.compile(r"""[\[({]\s*['"][^'"]*['"][,\s]+['"]|\[[^,\]]+,[^\]]+\]$|\[ *\d+( +\d+)+\]$""")
# A name has a space after its comma. 1,5 may be a decimal and 1,000 a thousand.
_BARE_LIST = re.compile(r"\d+( +\d+)+|\d+(, \d+)+|\d+(,\d\d?){2,}|\(\d+(, ?\d+)+\)|[^,]*[^\W\d],[^\W\d].*")
# The order of their parts is part of the name: Gleason 3+4, ages 10-19, a shunt from left to right.
_ORDERED = re.compile(r"\d ?[+\-/_] ?\d|(?<![a-z])(to|on|in|of|over|than|vs)(?![a-z])")
_MOST_WORDS = 32

_Words = tuple[str, ...]


def surely_several(labels: Collection[str]) -> set[str]:
    """A name such as "head and neck" is one finding, unless its parts are classes too."""
    counts = _classes_among_parts(labels)
    return {label for label, count in counts.items() if "|" in label or count >= (1 if ";" in label else 2)}


def perhaps_several(labels: Collection[str]) -> set[str]:
    found = {label for label, count in _classes_among_parts(labels).items() if count or ";" in label}
    found |= {label for label in labels if _LIST.match(label) or _BARE_LIST.fullmatch(label)}
    words = {label: _words(label) for label in labels if not _ORDERED.search(label.casefold())}
    words = {label: own for label, own in words.items() if 0 < len(own) <= _MOST_WORDS}
    classes = set(words.values())
    orders: dict[_Words, set[_Words]] = defaultdict(set)
    for own in classes:
        orders[tuple(sorted(own))].add(own)
    combined = _are_combinations(classes)
    return found | {
        label
        for label, own in words.items()
        # "mild-moderate" lies between two classes.
        if len(orders[tuple(sorted(own))]) > 1
        or (own[1:] and combined)
        or (own != tuple(label.casefold().split("-")) and _is_made_of(own, classes))
    }


def _classes_among_parts(labels: Collection[str]) -> dict[str, int]:
    known = set(map(_bare, labels))
    parts = {label: [part.strip() for part in _JOINER.split(label)] for label in labels}
    return {label: sum(_bare(part) in known for part in own) for label, own in parts.items() if all(own) and own[1:]}


def _bare(label: str) -> str:
    return label.strip("[]'\" ").casefold()


def _words(label: str) -> _Words:
    return tuple(word for word in _GAP.split(label.casefold()) if word and word != "and")


def _is_made_of(words: _Words, classes: set[_Words]) -> bool:
    """Whether it is the names of other classes, one after another."""
    cuts = [0]
    for end in range(1, len(words) + 1):
        if any(end - start < len(words) and words[start:end] in classes for start in cuts):
            cuts.append(end)
    return cuts[-1] == len(words)


def _are_combinations(classes: set[_Words]) -> bool:
    """Tags make more labels than there are words, and most of the longer ones are another with one tag more."""
    vocabulary, longer = {word for own in classes for word in own}, [own for own in classes if own[2:]]
    extended = sum(any(own[:at] + own[at + 1 :] in classes for at in range(len(own))) for own in longer)
    return len(classes) > len(vocabulary) and len(set(map(len, classes))) > 2 and 2 * extended > len(longer)


# --- Several findings for each row: listed in one cell, or marked in a column each.

_NOT_GIVEN = ("?", "na", "n/a", "nan", "null", "<na>", "unknown")
_MARKS = {"1": 1, "0": 0, "-1": -1}
# As Python, JSON or NumPy print a list or a set: of quoted names, or of numbers.
_QUOTED = r"""'[^']*'|"[^"]*\""""
_FINDING_CELLS_LIST = re.compile(rf"[\[({{]\s*(({_QUOTED})[,\s]*)*[\])}}]|\[[^\[\]'\"]*\]|set\(\)")


def lists_findings(cells: Collection[str]) -> bool:
    """Whether these cells surely do. Any other separator may be part of a name."""
    filled = [cell for cell in cells if cell and not means_none(cell) and folded(cell) not in _NOT_GIVEN]
    if any("|" in cell for cell in filled):
        return True
    if not all(map(_FINDING_CELLS_LIST.fullmatch, filled)):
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
    if not _FINDING_CELLS_LIST.fullmatch(cell):
        parts = cell.split(separator) if separator else [cell]
    elif quoted := re.findall(_QUOTED, cell):
        parts = [name[1:-1] for name in quoted]
    else:
        inner = cell.removeprefix("set")[1:-1]
        parts = inner.split(separator or (None if re.fullmatch(r"[-\d.\s]*", inner) else ","))
    return [re.sub(r"^(-?\d+)\.0*$", r"\1", name) for name in map(str.strip, parts) if name]
