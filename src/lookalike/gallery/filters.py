"""Search filters such as `sex=female` or `age>=50`.

A filter is matched in Python against the distinct values of its column, so a user's text is never parsed as a database
query. Cells such as `050Y`, `1,5 mm`, `90+` or `2021-03-04` can be compared by size. An ambiguous cell is refused,
never guessed.
"""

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

_MISSING = {"", "-", "?", "na", "n/a", "nan", "nat", "none", "null", "unknown", "<na>"}
_NUMBER = r"[+-]?(?:\d+(?:[.,]\d*)?|[.,]\d+)(?:e[+-]?\d+)?"
_QUANTITY = re.compile(
    rf"(?P<sign>[<>]=?)?\s*(?P<low>{_NUMBER})(?:\s*[-–]\s*(?P<high>{_NUMBER}))?\s*(?P<plus>\+)?\s*"
    r"(?P<unit>[%°]|°?[^\W\d_]+(?:/[^\W\d_]+)?)?"
)
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_DATE = re.compile(r"(\d{4})-?(\d\d)-?(\d\d)(?:[t ]\d\d:\d\d.*)?")
# DICOM's age string (PS3.5, table 6.2-1), and how many of each of its units make a year.
_AGE, _IN_A_YEAR = re.compile(r"\d{3}[DWMY]"), {"d": 365.25, "w": 365.25 / 7, "m": 12, "y": 1, "": 1}


_SIGN = re.compile(r"!=|<=|>=|==?|<|>")
_MISTYPED_SIGNS = {"=>": ">=", "=<": "<=", "=!": "!=", "<>": "!="}
_JOINER = re.compile(r"\b(?:and|or)\b|[\s,;&|]", re.IGNORECASE)
_FEWEST_NUMBERS_FOR_A_RANGE, _SHARE_OF_PLAIN_NUMBERS = 6, 0.8


class Filters:
    """Turns a user's filter conditions into expressions on the gallery's table."""

    def __init__(self, gallery: Gallery, kind: LabelKind | None = None) -> None:
        self._gallery, self._kind = gallery, kind or Classes()
        self._memo = Memo()

    def columns(self) -> dict[str, str]:
        """Return the columns that can be filtered, as a map from the user's name to the name in the gallery's table."""
        return {"label": "label", "group": "group"} | self._gallery.kept_columns()

    def values(self, column: str) -> list[str]:
        """Return the distinct values that occur in the column, sorted."""
        stored = self.columns()[column]
        return self._memo.get(
            stored, self.state_of(column), lambda: sorted(pc.unique(self._gallery.select([stored])[stored]).to_pylist())
        )

    def state_of(self, column: str) -> Hashable:
        """Return a cache key that changes whenever the column's values may have changed.

        Label edits change the key of the `label` column only.
        """
        return self._gallery.state if column == "label" else self._gallery.version

    def choices(self, column: str) -> list[str]:
        """Return the values that a user can choose from when filtering by the column.

        If cases have several findings, the choices for `label` are the single findings and not their combinations.
        """
        cells = self.values(column)
        if column == "label":
            return self._kind.filter_choices(cells, _by_number)
        return cells if column == "group" else _by_number(cells)

    def choices_meant(self, column: str, value: str) -> list[str]:
        """Return the entries of `choices(column)` that the filter `column=value` selects."""
        passing, choices = set(self.matching(column, "=", value)), self.choices(column)
        if column == "label":
            return self._kind.choices_meant(value, choices, passing)
        return [choice for choice in choices if choice in passing]

    def range(self, column: str) -> tuple[float, float] | None:
        """Return the minimum and maximum of a numeric column.

        The result is None if the column is not numeric, has only a few distinct numbers, or holds ranges such as 50-59.
        """
        spans = {} if column in ("label", "group") else _spans_of(self.values(column))
        numbers = [low for low, high in spans.values() if low == high and math.isfinite(low)]
        is_range = len(numbers) >= max(_FEWEST_NUMBERS_FOR_A_RANGE, _SHARE_OF_PLAIN_NUMBERS * len(spans))
        return (min(numbers), max(numbers)) if is_range else None

    def matching(self, column: str, sign: str, value: str) -> list[str]:
        """Return the column's distinct values that satisfy a condition, such as the sign `>=` with the value `50`."""
        cells = self.values(column)
        self._refuse_misreading(column, sign, value)
        if column == "label" and (chosen := self._kind.passing(cells, sign, value)) is not None:
            return chosen
        if sign in ORDERINGS:
            return in_order(cells, sign, value, column)
        same = {
            cell for cell in cells if _is_same_value(cell, value) or (column != "group" and _is_same_age(cell, value))
        }
        same |= hashes_among(value, cells)
        return [cell for cell in cells if (cell in same) == (sign == "=")]

    def expression(self, conditions: Sequence[str]) -> Expr | None:
        """Combine the conditions into one LanceDB filter, or return None if there are no conditions.

        Several `=` conditions on the same column accept any of their values. All other conditions must hold together.
        """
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
        """Split a condition such as `age>=50` into its column, its comparison sign and its value."""
        columns = {column_key(name): name for name in self.columns()}
        # A column's name may itself contain a comparison sign, so every sign is tried as the dividing point.
        for sign in reversed(list(_SIGN.finditer(condition))):
            if column := columns.get(column_key(condition[: sign.start()])):
                return column, "=" if sign[0] == "==" else sign[0], condition[sign.end() :].strip()
        fix = (
            f"of the form column=value with one of the columns {some_of(columns.values(), 20)}. "
            "To filter by another column, index the data with --keep-columns."
        )
        raise LookalikeError(Message.worded(f"The filter {condition!r} is not {fix}", f"A filter is not {fix}"))

    def _refuse_misreading(self, column: str, sign: str, value: str) -> None:
        """Raise an error if the value contains a second condition or the rest of a mistyped sign, as in `age=>50`.

        Such text would otherwise be taken as part of the value. It is accepted if a cell of the column really holds it.
        """
        signs = list(_SIGN.finditer(value))
        if not (signs or value.startswith("!")) or any(_is_same_value(cell, value) for cell in self.values(column)):
            return
        columns = set(map(column_key, self.columns()))
        if any(
            column_key(value[joiner.end() : later.start()]) in columns
            for later in signs[:3]
            for joiner in _JOINER.finditer(value, max(0, later.start() - 200), later.start())
        ):
            raise LookalikeError(
                Message("A filter holds one condition. Give each separately, such as sex=female, and then age>50.")
            )
        if value[0] in "<>=!":
            meant = _MISTYPED_SIGNS.get(sign + value[0], ">=")
            fix = f"Use =, !=, <, <=, > or >=, as in age{meant}50."
            raise LookalikeError(Message(f"The filter on {column} has the unknown sign {sign}{value[0]}. {fix}"))


@dataclass(frozen=True)
class _Span:
    """The interval of numbers that a cell stands for, with its unit. A single number has `low == high`."""

    low: float
    high: float
    unit: str


def in_order(cells: Sequence[str], sign: str, value: str, column: str) -> list[str]:
    """Return the cells that satisfy a comparison such as `>= 50`, reading them as numbers, ranges, ages or dates.

    A missing value never satisfies the comparison. An ambiguous cell raises an error that names the `column`.
    """
    cells = [cell for cell in cells if not is_missing(cell)]
    ages, commas = any(map(_AGE.fullmatch, [*cells, value])), any("," in cell for cell in cells)
    dates = "-" in value and _parse_date(value) is not None

    def read(text: str) -> _Span | None:
        span = _parse_date(text) if dates else _parse_quantity(text, commas or "," in text)
        return _in_years(span) if span and ages else span

    def refusal(cause: str, examples: Sequence[str], fix: str) -> LookalikeError:
        return LookalikeError(Message(f"The filter on {column} {cause}. {fix}", map(repr, examples), 4))

    bound, spans = read(value), {cell: span for cell in cells if (span := read(cell))}
    if bound is None or bound.low != bound.high or (dates and ":" in value):
        raise refusal(f"needs a number after {sign}, or a date such as 2021-03-04", [value], "Correct its value.")
    advice = "List the wanted values with =, or correct the following cells in your table and index it again."
    if unread := [cell for cell in cells if cell not in spans]:
        if not dates and all(map(_parse_date, unread)):
            raise refusal(
                "compares a number with dates", unread, "Give it a date, since the column holds cells like these."
            )
        raise refusal(f"found cells that are not clearly {'year-month-day' if dates else 'numbers'}", unread, advice)
    units = {span.unit: cell for cell, span in spans.items()} | ({bound.unit: value} if bound.unit else {})
    if len(units) > 1:
        raise refusal("cannot compare cells that have different units", list(units.values()), advice)
    ends = {cell: {ORDERINGS[sign](end, bound.low) for end in (span.low, span.high)} for cell, span in spans.items()}
    if undecided := [cell for cell, holds in ends.items() if len(holds) > 1]:
        raise refusal(
            "cuts through a range, so it cannot tell whether those cases match",
            undecided,
            "List the wanted values with =, or choose a bound outside the following ranges.",
        )
    return [cell for cell, holds in ends.items() if True in holds]


def is_missing(cell: str) -> bool:
    return _normalised(cell) in _MISSING


def as_ranges(cells: Sequence[str]) -> dict[str, tuple[float, float]]:
    """Return the lowest and highest number that each cell can mean, such as (50, 59) for `50-59`.

    Cells that are ambiguous, or that do not have the most common unit, are left out.
    """
    ages, commas = any(map(_AGE.fullmatch, cells)), any("," in cell for cell in cells)
    spans = {cell: _in_years(span) if ages else span for cell in cells if (span := _parse_quantity(cell, commas))}
    units = Counter(span.unit for span in spans.values() if span)
    usual = max(units, key=units.__getitem__, default="")
    return {cell: (span.low, span.high) for cell, span in spans.items() if span and span.unit == usual}


def _is_same_age(cell: str, value: str) -> bool:
    """Return whether the cell is a DICOM age that equals the value, as `050Y` equals `50`."""
    wanted, age = _parse_quantity(value, "," in value), _AGE.fullmatch(cell) and _parse_quantity(cell, False)
    return bool(age and wanted and _in_years(age) == _in_years(wanted))


def _parse_quantity(text: str, commas: bool) -> _Span | None:
    """Parse a number or a range with an optional unit, or return None if the text is not clearly one.

    `commas` says that the column uses commas. Then `1,234` and `1.234` are ambiguous, since the separator might mark
    either decimals or thousands.
    """
    match = _QUANTITY.fullmatch(_normalised(text))
    if not match or sum(bool(match[part]) for part in ("sign", "high", "plus")) > 1:
        return None
    ends = match["low"], match["high"] or match["low"]
    if commas and any(map(_THOUSANDS.fullmatch, ends)):
        return None
    low, high = (float(end.replace(",", ".")) for end in ends)
    low, high = {
        "<": (-math.inf, math.nextafter(low, -math.inf)),
        "<=": (-math.inf, low),
        ">": (math.nextafter(low, math.inf), math.inf),
        ">=": (low, math.inf),
        "+": (low, math.inf),
    }.get(match["sign"] or match["plus"], (low, high))
    return _Span(low, high, match["unit"] or "") if low <= high else None


def _in_years(span: _Span) -> _Span | None:
    parts = _IN_A_YEAR.get(span.unit)
    return _Span(span.low / parts, span.high / parts, "") if parts else None


def _parse_date(text: str) -> _Span | None:
    """Parse an ISO or DICOM date into a day number, or return None. Any time of day is ignored."""
    if match := _DATE.fullmatch(_normalised(text)):
        with suppress(ValueError):
            day = date(*map(int, match.groups())).toordinal()
            return _Span(day, day, "")
    return None


def _normalised(text: str) -> str:
    return text.strip().lower().replace("≥", ">=").replace("≤", "<=").replace("\N{MINUS SIGN}", "-")


def _by_number(cells: list[str]) -> list[str]:
    """Sort the cells numerically if they are numbers or ranges, and otherwise keep their order."""
    spans = _spans_of(cells)
    return sorted(cells, key=lambda cell: spans.get(cell, (math.inf,)))


def _spans_of(cells: Sequence[str]) -> dict[str, tuple[float, float]]:
    """Return each cell's lowest and highest number, or an empty dict if any cell is neither a quantity nor missing."""
    cells = [cell for cell in cells if not is_missing(cell)]
    spans = as_ranges(cells) if as_ranges(cells[:1]) else {}
    return spans if len(spans) == len(cells) else {}


def _is_same_value(cell: str, value: str) -> bool:
    """Return whether a cell equals a filter's value, ignoring letter case and a trailing `.0`.

    Tables often store 45 as 45.0. Leading zeros do count, since the id 007 is not the id 7.
    """
    return re.sub(r"\.0+$", "", cell.casefold()) == re.sub(r"\.0+$", "", value.casefold())


def groups_named(name: str, known: set[str]) -> set[str]:
    """Return the `known` groups that a user's name for a group refers to.

    There can be several, because a run may hold one patient both under the plain id and under its hash.
    """
    plain = {group for group in known if _is_same_value(_composed(group), _composed(name))}
    return plain | hashes_among(_composed(name), known)


def _composed(name: str) -> str:
    return normalize("NFC", " ".join(name.split()))
