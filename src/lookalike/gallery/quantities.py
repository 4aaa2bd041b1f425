"""Cells such as `050Y`, `1,5 mm`, `90+` or `2021-03-04`, put in order. What is in doubt is refused, never guessed."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date

from lookalike.data.labels.kind import ORDERINGS
from lookalike.errors import LookalikeError, Message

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
