"""Conditions such as `sex=female` or `age>=50`. They are matched here, so no user's text is ever parsed as a query."""

import math
import re
from collections.abc import Hashable, Sequence
from unicodedata import normalize

import pyarrow.compute as pc
from lancedb.expr import Expr

from lookalike.data.labels import Classes, LabelKind
from lookalike.data.labels.kind import ORDERINGS
from lookalike.data.patients import hashes_among
from lookalike.data.tables.cells import column_key
from lookalike.errors import LookalikeError, Message, some_of
from lookalike.gallery.memo import Memo
from lookalike.gallery.quantities import as_ranges, in_order, is_missing, is_same_age
from lookalike.gallery.store import Gallery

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
