"""Search filters such as `sex=female`, `age>=50` or `keywords~drusen`.

A filter is matched in Python against the distinct values of its column, so a user's text is never parsed as a database
query.
"""

import math
import re
from collections.abc import Hashable, Sequence
from unicodedata import normalize

import pyarrow.compute as pc
from lancedb.expr import Expr

from lookalike.data.labels import Classes, LabelKind
from lookalike.data.labels.text import folded
from lookalike.data.patients import hashes_among
from lookalike.data.quantities import ORDERINGS, by_number, in_order, is_same_age, spans_of
from lookalike.data.tables.findings import elements_of
from lookalike.errors import LookalikeError, Message, some_of
from lookalike.gallery.maintenance import Memo
from lookalike.gallery.store import Gallery
from lookalike.io.tables import column_key

_SIGN = re.compile(r"!=|<=|>=|==?|<|>|!?~")
_MISTYPED_SIGNS = {"=>": ">=", "=<": "<=", "=!": "!=", "<>": "!="}
_JOINER = re.compile(r"\b(?:and|or)\b|[\s,;&|]", re.IGNORECASE)
_MOST_LISTED = 20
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
            return self._kind.filter_choices(cells, by_number)
        return cells if column == "group" else by_number(cells)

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
        spans = {} if column in ("label", "group") else spans_of(self.values(column))
        numbers = [low for low, high in spans.values() if low == high and math.isfinite(low)]
        is_range = len(numbers) >= max(_FEWEST_NUMBERS_FOR_A_RANGE, _SHARE_OF_PLAIN_NUMBERS * len(spans))
        return (min(numbers), max(numbers)) if is_range else None

    def matching(self, column: str, sign: str, value: str) -> list[str]:
        """Return the column's distinct values that satisfy a condition, such as the sign `>=` with the value `50`."""
        cells = self.values(column)
        self._refuse_misreading(column, sign, value)
        if sign in ("~", "!~"):
            return [cell for cell in cells if (folded(value) in folded(cell)) == (sign == "~")]
        if column == "label" and (chosen := self._kind.passing(cells, sign, value)) is not None:
            return chosen
        if sign in ORDERINGS:
            return in_order(cells, sign, value, column)
        same = {
            cell
            for cell in cells
            if any(_is_same_value(part, value) for part in (cell, *(elements_of(cell) or ())))
            or (column != "group" and is_same_age(cell, value))
        }
        same |= hashes_among(value, cells)
        return [cell for cell in cells if (cell in same) == (sign == "=")]

    def absence(self, condition: str) -> Message | None:
        """Return a message that lists the column's values, if no case has the value that the condition names."""
        column, sign, value = self.parsed(condition)
        if self.matching(column, sign.replace("!=", "=").removeprefix("!"), value) or sign in ORDERINGS:
            return None
        parts = (part for cell in self.choices(column) for part in elements_of(cell) or [cell] if part)
        values = list(dict.fromkeys(re.sub(r"^(-?\d+)\.0+$", r"\1", part) for part in parts))
        text = f"No case has that {'text' if '~' in sign else 'value'} in the column {column}."
        if value and "=" in sign and _is_part_of(self.values(column), value):
            text += f" To match part of a cell, write {column}{sign.replace('=', '~')} before the text."
        listing = f"Its values are: {some_of(values, _MOST_LISTED)}." if values else "The column is blank."
        return Message.worded(f"{text} {listing}", text)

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
                value = condition[sign.end() :].strip()
                if sign[0] != "==":
                    return column, sign[0], value
                # The second `=` is the first character of the value, if a cell is written like that.
                whole = condition[sign.end() - 1 :].strip()
                return column, "=", whole if any(_is_same_value(cell, whole) for cell in self.values(column)) else value
        fix = (
            f"of the form column=value with one of the columns {some_of(columns.values(), 20)}. "
            "To filter by another column, index the data with --keep-columns."
        )
        raise LookalikeError(Message.worded(f"The filter {condition!r} is not {fix}", f"A filter is not {fix}"))

    def _refuse_misreading(self, column: str, sign: str, value: str) -> None:
        """Raise an error if the value contains a second condition or the rest of a mistyped sign, as in `age=>50`.

        Such text would otherwise be taken as part of the value. It is accepted if a cell of the column really holds it.
        """
        signs, cells = list(_SIGN.finditer(value)), self.values(column)
        if not (signs or value.startswith("!")):
            return
        if _is_part_of(cells, value) if "~" in sign else any(_is_same_value(cell, value) for cell in cells):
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
            fix = f"Use =, !=, <, <=, >, >=, ~ or !~, as in age{meant}50."
            raise LookalikeError(Message(f"The filter on {column} has the unknown sign {sign}{value[0]}. {fix}"))


def _is_part_of(cells: Sequence[str], text: str) -> bool:
    return any(folded(text) in folded(cell) for cell in cells)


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
