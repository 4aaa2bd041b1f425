"""Reading a table's cells as quantities, for filters, subgroups and labels that are numbers.

Cells such as `050Y`, `1,5 mm`, `90+` or `2021-03-04` can be compared by size. An ambiguous cell is refused, never
guessed.
"""

import math
import operator
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from itertools import pairwise

import numpy as np

from lookalike.errors import LookalikeError, Message

ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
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


def is_same_age(cell: str, value: str) -> bool:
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


def by_number(cells: list[str]) -> list[str]:
    """Sort the cells numerically if they are numbers or ranges, and otherwise keep their order."""
    spans = spans_of(cells)
    return sorted(cells, key=lambda cell: spans.get(cell, (math.inf,)))


def spans_of(cells: Sequence[str]) -> dict[str, tuple[float, float]]:
    """Return each cell's lowest and highest number, or an empty dict if any cell is neither a quantity nor missing."""
    cells = [cell for cell in cells if not is_missing(cell)]
    spans = as_ranges(cells) if as_ranges(cells[:1]) else {}
    return spans if len(spans) == len(cells) else {}


def number_text(number: float) -> str:
    """Return the shortest text that gives this number back, with no exponent and no trailing `.0`."""
    return np.format_float_positional(number + 0.0, trim="-")


def band_names(edges: Sequence[float]) -> list[str]:
    """Return the names of the bands into which these rising edges divide the numbers, such as "40 to under 60"."""
    bounds = list(map(number_text, edges))
    inner = (f"{low} to under {high}" for low, high in pairwise(bounds))
    return [f"under {bounds[0]}", *inner, f"{bounds[-1]} and over"] if bounds else ["given"]
