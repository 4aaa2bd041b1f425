"""Reading findings from a table, where one cell lists several or each finding has a column.

This module also detects class labels that seem to list several findings, such as `Mass;Effusion` or `16 0`.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from lookalike.data.labels.text import NO_FINDING, as_text, findings_in, folded, means_none
from lookalike.data.settings import DataSettings
from lookalike.errors import LookalikeError

_JOINER = re.compile(r"[|;,+&/\n]|\band\b")
_GAP = re.compile(r"[|;,+&/\s_\-\[\](){}'\"]+")
_LIST = re.compile(r"""[\[({]\s*['"][^'"]*['"][,\s]+['"]|\[[^,\]]+,[^\]]+\]$|\[ *\d+( +\d+)+\]$""")
# Lists without brackets. "a, b" may be one name, 1,5 a decimal and 1,000 a thousand, so those do not match.
_BARE_LIST = re.compile(r"\d+( +\d+)+|\d+(, \d+)+|\d+(,\d\d?){2,}|\(\d+(, ?\d+)+\)|[^,]*[^\W\d],[^\W\d].*")
# Names in which the order of the parts matters, such as Gleason 3+4, ages 10-19, or a shunt from left to right.
_ORDERED = re.compile(r"\d ?[+\-/_] ?\d|(?<![a-z])(to|on|in|of|over|than|vs)(?![a-z])")
_MOST_WORDS = 32
_NOT_GIVEN = ("?", "na", "n/a", "nan", "null", "<na>", "unknown")
MISSING_NUMBERS = ("na", "n/a", "nan", "null", "<na>", ".")
"""How R, pandas, SQL and SAS write a missing value among numbers, in lower case."""
_MISSING_IN_A_LIST = (*MISSING_NUMBERS, "none")
_INDICATORS = {"1": 1, "0": 0, "-1": -1, "true": 1, "false": 0} | dict.fromkeys(_MISSING_IN_A_LIST)
# These match a list or a set of quoted names or of numbers, as Python, JSON or NumPy print it. A tuple or a vector of R
# matches only if it holds indicators.
_QUOTED = r"""'[^']*'|"[^"]*\""""
_TUPLE = r"c?\((?:(?i:-?1|0|true|false|nan?|none)(?:\.0*)?(?:, ?|(?=\)))){2,}\)"
_PRINTED_LIST = re.compile(rf"[\[({{]\s*(({_QUOTED})[,\s]*)*[\])}}]|\[[^\[\]'\"]*\]|set\(\)|{_TUPLE}")

_Words = tuple[str, ...]


def surely_several(labels: Collection[str]) -> set[str]:
    """Return the labels that certainly list several findings.

    A name such as "head and neck" is one finding, unless its parts are classes too.
    """
    counts = _classes_among_parts(labels)
    return {label for label, count in counts.items() if "|" in label or count >= (1 if ";" in label else 2)}


def perhaps_several(labels: Collection[str]) -> set[str]:
    """Return the labels that may list several findings, judged by their separators and by the other labels' words."""
    suspects = {label for label, count in _classes_among_parts(labels).items() if count or ";" in label}
    suspects |= {label for label in labels if _LIST.match(label) or _BARE_LIST.fullmatch(label)}
    words = {label: _words(label) for label in labels if not _ORDERED.search(label.casefold())}
    words = {label: parts for label, parts in words.items() if 0 < len(parts) <= _MOST_WORDS}
    classes = set(words.values())
    orders: dict[_Words, set[_Words]] = defaultdict(set)
    for parts in classes:
        orders[tuple(sorted(parts))].add(parts)
    combined = _are_combinations(classes)
    return suspects | {
        label
        for label, parts in words.items()
        # A hyphenated name such as "mild-moderate" lies between two classes, and is no list.
        if len(orders[tuple(sorted(parts))]) > 1
        or (parts[1:] and combined)
        or (parts != tuple(label.casefold().split("-")) and _is_made_of(parts, classes))
    }


def _classes_among_parts(labels: Collection[str]) -> dict[str, int]:
    """Return, for each label with a separator, how many of its parts are themselves labels."""
    known = set(map(_bare, labels))
    parts = {label: [part.strip() for part in _JOINER.split(label)] for label in labels}
    return {
        label: sum(_bare(part) in known for part in pieces)
        for label, pieces in parts.items()
        if all(pieces) and pieces[1:]
    }


def _bare(label: str) -> str:
    return label.strip("[]'\" ").casefold()


def _words(label: str) -> _Words:
    return tuple(word for word in _GAP.split(label.casefold()) if word and word != "and")


def _is_made_of(words: _Words, classes: set[_Words]) -> bool:
    """Return whether these words are the names of two or more other classes, one after another."""
    cuts = [0]
    for end in range(1, len(words) + 1):
        if any(end - start < len(words) and words[start:end] in classes for start in cuts):
            cuts.append(end)
    return cuts[-1] == len(words)


def _are_combinations(classes: set[_Words]) -> bool:
    """Return whether the labels look like combinations of tags.

    Tags give more distinct labels than there are words, and most of the longer labels are another label plus one tag.
    """
    vocabulary, longer = {word for words in classes for word in words}, [words for words in classes if words[2:]]
    extended = sum(any(words[:at] + words[at + 1 :] in classes for at in range(len(words))) for words in longer)
    return len(classes) > len(vocabulary) and len(set(map(len, classes))) > 2 and 2 * extended > len(longer)


def lists_findings(cells: Collection[str]) -> bool:
    """Return whether these cells certainly list findings, with `|` or as printed lists.

    Any other separator may be part of a name.
    """
    filled = [cell for cell in cells if cell and not means_none(cell) and folded(cell) not in _NOT_GIVEN]
    if any("|" in cell for cell in filled):
        return True
    if not all(map(_PRINTED_LIST.fullmatch, filled)):
        return False
    rows = [_names(cell, None) for cell in filled]
    if _are_indicator_vectors(rows):
        vectors = [[_INDICATORS[value.casefold()] for value in row] for row in rows]
        return any(None in vector or len(vector) - vector.count(0) > 1 for vector in vectors)
    rows = list(map(_without_missing, rows))
    # Lists of numbers that all have one length are probably ranges, such as [0, 5].
    has_one_length = len(set(map(len, rows))) == 1 and not re.search("['\"]", filled[0])
    return any(len(row) != 1 for row in rows) and not has_one_length


def listed_findings(cells: Collection[str], settings: DataSettings) -> dict[str, str]:
    """Return the label for each distinct cell of a column that lists findings."""
    if doubtful := sorted(cell for cell in cells if folded(cell) in ("none", "-")):
        raise LookalikeError(
            f"Among findings, {doubtful[0]!r} may mean that there is none or that they are unknown. "
            f"Write {NO_FINDING}, or leave the cell blank."
        )
    rows = {cell: _names(cell, settings.label_separator) for cell in cells if cell and folded(cell) not in _NOT_GIVEN}
    if _are_indicator_vectors(list(rows.values())):
        vectors = {
            cell: {str(place): _INDICATORS[value.casefold()] for place, value in enumerate(row)}
            for cell, row in rows.items()
        }
        labels = {cell: marked_findings(vector, settings) for cell, vector in vectors.items()}
    else:
        labels = {
            cell: _label_for(*findings_in("|".join(_without_missing(row))), [], settings) for cell, row in rows.items()
        }
    return dict.fromkeys(cells, "") | {"": NO_FINDING if settings.blank == "absent" else ""} | labels


def _are_indicator_vectors(rows: list[list[str]]) -> bool:
    """Return whether the rows are vectors of one length such as [1, 0, 1], in which each position is a finding."""
    return (
        len(set(map(len, rows))) == 1
        and len(rows[0]) > 1
        and all(value.casefold() in _INDICATORS for row in rows for value in row)
    )


def _without_missing(names: list[str]) -> list[str]:
    """Drop the missing values with which a list of findings is padded to the length of the other lists."""
    return [name for name in names if name not in ("nan", "NaN", "null", "<NA>")]


def marked_findings(indicators: Mapping[str, int | None], settings: DataSettings) -> str:
    """Return the label of a row that has a column for each finding, or an empty string if nothing is known.

    `indicators` maps each column's title to 1 (present), 0 (absent), -1 (uncertain) or None (blank).
    """
    has_none = any(value == 1 and means_none(name) for name, value in indicators.items())
    indicators = {name: value for name, value in indicators.items() if not means_none(name)}
    present, uncertain, blank = (
        [name for name, value in indicators.items() if value == state] for state in (1, -1, None)
    )
    # A 1 under "No Finding" means that the findings with blank cells are absent.
    text = _label_for(present, uncertain, [] if has_none else blank, settings)
    return text if has_none or len(findings_in(text)[1]) < len(indicators) else ""


def _label_for(present: list[str], uncertain: list[str], blank: Iterable[str], settings: DataSettings) -> str:
    """Return the label for these findings, with uncertain and blank ones counted as --uncertain and --blank say."""
    unknown = [] if settings.blank == "absent" else list(blank)
    if settings.uncertain == "present":
        return as_text(present + uncertain, unknown)
    return as_text(present, unknown if settings.uncertain == "absent" else unknown + uncertain)


def elements_of(cell: str) -> list[str] | None:
    """Return the names in a printed list of quoted names, such as `['D']` or `['D', 'G']`, or None for another cell."""
    is_list = cell[:1] in "[({" and _PRINTED_LIST.fullmatch(cell) and re.search(_QUOTED, cell)
    return _names(cell, None) if is_list else None


def _names(cell: str, separator: str | None) -> list[str]:
    """Return the names of the findings that a cell lists."""
    if means_none(cell):
        return []
    if not _PRINTED_LIST.fullmatch(cell):
        parts = cell.split(separator) if separator else [cell]
    elif quoted := re.findall(_QUOTED, cell):
        parts = [name[1:-1] for name in quoted]
    else:
        inner = cell.removeprefix("set").removeprefix("c")[1:-1]
        is_numpy = re.fullmatch(r"([-\d.\s]|nan|True|False|None)*", inner)
        parts = inner.split(separator or (None if is_numpy else ","))
    return [re.sub(r"^(-?\d+)\.0*$", r"\1", name) for name in map(str.strip, parts) if name]
