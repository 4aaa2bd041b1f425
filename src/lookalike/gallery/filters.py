"""Filters such as `sex=female` or `age>=50`, and the order of numbers, ages and dates in their cells."""

import math
import re
from collections import Counter
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from unicodedata import normalize

import pyarrow.compute as pc
from lancedb.expr import Expr

from lookalike.data.labels import Classes, LabelKind
from lookalike.data.labels.kind import ORDERINGS
from lookalike.data.patients import hashes_among
from lookalike.errors import LookalikeError, Message, some_of
from lookalike.gallery.maintenance import Memo
from lookalike.gallery.store import Gallery
from lookalike.io.tables import column_key

# --- Cells such as `050Y`, `1,5 mm`, `90+` or `2021-03-04`, put in order. What is in doubt is refused, never guessed.

_MISSING = {"", "-", "?", "na", "n/a", "nan", "nat", "none", "null", "unknown", "<na>"}
_NUMBER = r"[+-]?(?:\d+(?:[.,]\d*)?|[.,]\d+)(?:e[+-]?\d+)?"
_QUANTITY = re.compile(
    rf"(?P<sign>[<>]=?)?\s*(?P<low>{_NUMBER})(?:\s*[-–]\s*(?P<high>{_NUMBER}))?\s*(?P<plus>\+)?\s*"
    r"(?P<unit>[%°]|°?[^\W\d_]+(?:/[^\W\d_]+)?)?"
)
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_DATE = re.compile(r"(\d{4})-?(\d\d)-?(\d\d)(?:[t ]\d\d:\d\d.*)?")
# DICOM's age string, PS3.5 table 6.2-1.
_AGE, _IN_A_YEAR = re.compile(r"\d{3}[DWMY]"), {"d": 365.25, "w": 365.25 / 7, "m": 12, "y": 1, "": 1}


@dataclass(frozen=True)
class _Span:
    low: float
    high: float
    unit: str


def in_order(cells: Sequence[str], sign: str, value: str, column: str) -> list[str]:
    """Those for which `cell sign value` holds. A missing value never does."""
    cells = [cell for cell in cells if not is_missing(cell)]
    ages, commas = any(map(_AGE.fullmatch, [*cells, value])), any("," in cell for cell in cells)
    dates = "-" in value and _day(value) is not None

    def read(text: str) -> _Span | None:
        span = _day(text) if dates else _span(text, commas or "," in text)
        return _in_years(span) if span and ages else span

    def refusal(cause: str, examples: Sequence[str], fix: str) -> LookalikeError:
        return LookalikeError(Message(f"The filter on {column} {cause}. {fix}", map(repr, examples), 4))

    bound, spans = read(value), {cell: span for cell in cells if (span := read(cell))}
    if bound is None or bound.low != bound.high or (dates and ":" in value):
        raise refusal(f"needs a number after {sign}, or a date such as 2021-03-04", [value], "Correct its value.")
    mend = "List the wanted values with =, or correct these in the table and index it again."
    if unread := [cell for cell in cells if cell not in spans]:
        if not dates and all(map(_day, unread)):
            raise refusal("compares a number with dates", unread, "Give it a date, for cells like these.")
        raise refusal(f"meets cells that are not clearly {'year-month-day' if dates else 'numbers'}", unread, mend)
    units = {span.unit: cell for cell, span in spans.items()} | ({bound.unit: value} if bound.unit else {})
    if len(units) > 1:
        raise refusal("meets different units", list(units.values()), mend)
    ends = {cell: {ORDERINGS[sign](end, bound.low) for end in (one.low, one.high)} for cell, one in spans.items()}
    if undecided := [cell for cell, holds in ends.items() if len(holds) > 1]:
        raise refusal(
            "cuts through a range", undecided, "List the wanted values with =, or choose a bound outside these."
        )
    return [cell for cell, holds in ends.items() if True in holds]


def is_missing(cell: str) -> bool:
    return _plain(cell) in _MISSING


def as_ranges(cells: Sequence[str]) -> dict[str, tuple[float, float]]:
    """The least and the most that each cell can mean. Those that are unclear or of another unit are left out."""
    ages, commas = any(map(_AGE.fullmatch, cells)), any("," in cell for cell in cells)
    spans = {cell: _in_years(span) if ages else span for cell in cells if (span := _span(cell, commas))}
    units = Counter(span.unit for span in spans.values() if span)
    usual = max(units, key=units.__getitem__, default="")
    return {cell: (span.low, span.high) for cell, span in spans.items() if span and span.unit == usual}


def is_same_age(cell: str, value: str) -> bool:
    """`050Y` is 50."""
    wanted, age = _span(value, "," in value), _AGE.fullmatch(cell) and _span(cell, False)
    return bool(age and wanted and _in_years(age) == _in_years(wanted))


def _span(text: str, commas: bool) -> _Span | None:
    """Among decimal commas, neither `1,234` nor `1.234` is clear."""
    found = _QUANTITY.fullmatch(_plain(text))
    if not found or sum(bool(found[part]) for part in ("sign", "high", "plus")) > 1:
        return None
    ends = found["low"], found["high"] or found["low"]
    if commas and any(map(_THOUSANDS.fullmatch, ends)):
        return None
    low, high = (float(end.replace(",", ".")) for end in ends)
    low, high = {
        "<": (-math.inf, math.nextafter(low, -math.inf)),
        "<=": (-math.inf, low),
        ">": (math.nextafter(low, math.inf), math.inf),
        ">=": (low, math.inf),
        "+": (low, math.inf),
    }.get(found["sign"] or found["plus"], (low, high))
    return _Span(low, high, found["unit"] or "") if low <= high else None


def _in_years(span: _Span) -> _Span | None:
    parts = _IN_A_YEAR.get(span.unit)
    return _Span(span.low / parts, span.high / parts, "") if parts else None


def _day(text: str) -> _Span | None:
    """ISO's or DICOM's date. A time of day is passed over."""
    if found := _DATE.fullmatch(_plain(text)):
        with suppress(ValueError):
            day = date(*map(int, found.groups())).toordinal()
            return _Span(day, day, "")
    return None


def _plain(text: str) -> str:
    return text.strip().lower().replace("≥", ">=").replace("≤", "<=").replace("\N{MINUS SIGN}", "-")


# --- Conditions such as `sex=female` or `age>=50`. They are matched here, so no user's text is ever parsed as a query.

_SIGN = re.compile(r"!=|<=|>=|==?|<|>")
_MISTYPED_SIGNS = {"=>": ">=", "=<": "<=", "=!": "!=", "<>": "!="}
_JOINER = re.compile(r"\b(?:and|or)\b|[\s,;&|]", re.IGNORECASE)
_FEWEST_IN_A_RANGE, _SHARE_OF_PLAIN_NUMBERS = 6, 0.8


class Filters:
    def __init__(self, gallery: Gallery, kind: LabelKind | None = None) -> None:
        self._gallery, self._kind = gallery, kind or Classes()
        self._memo = Memo()

    def columns(self) -> dict[str, str]:
        return {"label": "label", "group": "group"} | self._gallery.kept_columns()

    def values(self, column: str) -> list[str]:
        """Those that occur in the column."""
        stored = self.columns()[column]
        return self._memo.get(
            stored, self.state_of(column), lambda: sorted(pc.unique(self._gallery.select([stored])[stored]).to_pylist())
        )

    def state_of(self, column: str) -> Hashable:
        """It changes whenever the column may have. Edits change only the labels."""
        return self._gallery.state if column == "label" else self._gallery.version

    def choices(self, column: str) -> list[str]:
        """What one can ask the column for. Those of `label` are single findings, where a case has several."""
        cells = self.values(column)
        if column == "label":
            return self._kind.filter_choices(cells, _by_number)
        return cells if column == "group" else _by_number(cells)

    def choices_meant(self, column: str, value: str) -> list[str]:
        """Those of the column's `choices` that the filter `column=value` names."""
        passing, choices = set(self.matching(column, "=", value)), self.choices(column)
        if column == "label":
            return self._kind.choices_meant(value, choices, passing)
        return [choice for choice in choices if choice in passing]

    def range(self, column: str) -> tuple[float, float] | None:
        """The least and the most of a column of numbers. None for one of a few values, or of ranges like 50-59."""
        spans = {} if column in ("label", "group") else _spans_of(self.values(column))
        numbers = [low for low, high in spans.values() if low == high and math.isfinite(low)]
        is_range = len(numbers) >= max(_FEWEST_IN_A_RANGE, _SHARE_OF_PLAIN_NUMBERS * len(spans))
        return (min(numbers), max(numbers)) if is_range else None

    def matching(self, column: str, sign: str, value: str) -> list[str]:
        cells = self.values(column)
        self._refuse_misreading(column, sign, value)
        if column == "label" and (chosen := self._kind.passing(cells, sign, value)) is not None:
            return chosen
        if sign in ORDERINGS:
            return in_order(cells, sign, value, column)
        same = {one for one in cells if is_same(one, value) or (column != "group" and is_same_age(one, value))}
        same |= hashes_among(value, cells)
        return [one for one in cells if (one in same) == (sign == "=")]

    def expression(self, conditions: Sequence[str]) -> Expr | None:
        """Several `=` on one column allow any of their values. All else must hold together."""
        wanted: dict[str, set[str]] = {}
        required = []
        for column, sign, value in map(self.parsed, conditions):
            matching = set(self.matching(column, sign, value))
            if sign == "=":
                wanted.setdefault(column, set()).update(matching)
            else:
                required.append((column, matching))
        result = None
        for column, values in [*wanted.items(), *required]:
            term = self._gallery.among(self.columns()[column], sorted(values))
            result = term if result is None else result & term
        return result

    def parsed(self, condition: str) -> tuple[str, str, str]:
        """Its column, its sign and its value."""
        columns = {column_key(name): name for name in self.columns()}
        # A column's own name may hold a sign, so each one is tried.
        for sign in reversed(list(_SIGN.finditer(condition))):
            if column := columns.get(column_key(condition[: sign.start()])):
                return column, "=" if sign[0] == "==" else sign[0], condition[sign.end() :].strip()
        fix = f"column=value with one of the columns {some_of(columns.values(), 20)}. Keep more with --keep-columns."
        raise LookalikeError(Message.worded(f"The filter {condition!r} is not {fix}", f"A filter is not {fix}"))

    def _refuse_misreading(self, column: str, sign: str, value: str) -> None:
        """A second condition, or half a sign, would pass as part of the value. A cell may hold either, though."""
        signs = list(_SIGN.finditer(value))
        if not (signs or value.startswith("!")) or any(is_same(cell, value) for cell in self.values(column)):
            return
        columns = set(map(column_key, self.columns()))
        if any(
            column_key(value[joiner.end() : later.start()]) in columns
            for later in signs[:3]
            for joiner in _JOINER.finditer(value, max(0, later.start() - 200), later.start())
        ):
            raise LookalikeError(
                Message("A filter holds one condition. Give each by itself, such as sex=female, and then age>50.")
            )
        if value[0] in "<>=!":
            meant = _MISTYPED_SIGNS.get(sign + value[0], ">=")
            fix = f"Use =, !=, <, <=, > or >=, as in age{meant}50."
            raise LookalikeError(Message(f"The filter on {column} has the unknown sign {sign}{value[0]}. {fix}"))


def _by_number(cells: list[str]) -> list[str]:
    """Cells that are mostly numbers or ranges in their numeric order. Any other cells keep their order."""
    spans = _spans_of(cells)
    return sorted(cells, key=lambda cell: spans.get(cell, (math.inf,)))


def _spans_of(cells: Sequence[str]) -> dict[str, tuple[float, float]]:
    """Empty unless every cell is a quantity, or missing."""
    cells = [cell for cell in cells if not is_missing(cell)]
    spans = as_ranges(cells) if as_ranges(cells[:1]) else {}
    return spans if len(spans) == len(cells) else {}


def is_same(cell: str, value: str) -> bool:
    """Tables often store 45 as 45.0, but an id such as 007 is not 7."""
    return re.sub(r"\.0+$", "", cell.casefold()) == re.sub(r"\.0+$", "", value.casefold())


def groups_named(name: str, known: set[str]) -> set[str]:
    """A run may hold one patient both by the id and by its hash."""
    found = {group for group in known if is_same(_composed(group), _composed(name))}
    return found | hashes_among(_composed(name), known)


def _composed(name: str) -> str:
    return normalize("NFC", " ".join(name.split()))
