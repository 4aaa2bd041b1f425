"""Reading a table file or a DataFrame as a header and rows of text.

A DataFrame is never written to disk, because its other columns may hold private data. It is held in memory under a
placeholder path.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lookalike.errors import LookalikeError, some_of
from lookalike.io.table_files import UNSAVED, Doubt, Line, read_sheets, read_text

DATA, JOINED = "(DataFrame)", "(joined DataFrame)"
"""The placeholder paths for a DataFrame that is given as the data, and for one that is given to be joined."""
Held = dict[Path, list[list[str]]]
"""Tables that are held in memory, by their placeholder paths. The first row of each table is its header."""
_held: ContextVar[Held] = ContextVar("held tables")

TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".xlsx")
_ROWS_FOR_A_HEADER = 20
_HOW_TO_SAVE = "Open the workbook in Excel or LibreOffice, calculate it and save it, or write the values themselves."


def held_tables() -> Held:
    return _held.get({})


@contextmanager
def holding(tables: Held) -> Iterator[None]:
    """Within this block, make `read_cells` return these in-memory tables when it is given their placeholder paths."""
    token = _held.set(held_tables() | tables)
    try:
        yield
    finally:
        _held.reset(token)


def is_frame(value: object) -> bool:
    """Return whether the value is a pandas DataFrame, or a table such as a Polars DataFrame that converts to one."""
    return hasattr(type(value), "columns") and (hasattr(value, "itertuples") or hasattr(type(value), "to_pandas"))


def as_text(frame: Any) -> list[list[str]]:
    """Return a DataFrame's header and rows as text. An index that has a name or holds strings becomes a column."""
    frame = frame if hasattr(frame, "itertuples") else frame.to_pandas()
    named = [name for name in frame.index.names if name is not None and name not in frame.columns]
    if named or frame.index.inferred_type == "string":
        frame = frame.reset_index(named or None, allow_duplicates=True)
    rows = zip(frame.itertuples(index=False, name=None), frame.isna().to_numpy().tolist(), strict=True)
    body = [["" if blank else cell_text(cell) for cell, blank in zip(row, blanks, strict=True)] for row, blanks in rows]
    return [[str(title).strip() for title in frame.columns], *body]


def cell_text(cell: Any) -> str:
    """Return a DataFrame's cell as the text that a CSV file would hold.

    A list of names loses its missing values. In a list of numbers they stay as `nan`, since each position is a finding.
    """
    if isinstance(cell, list | tuple | set) or getattr(cell, "ndim", 0) > 0:
        items = cell.tolist() if hasattr(cell, "tolist") else list(cell)
        texts = [None if _is_missing(item) else cell_text(item) for item in items]
        is_vector = len(items) > 1 and not any(isinstance(item, str) for item in items)
        return str([text or "nan" for text in texts if is_vector or text is not None])
    # One missing value turns a column of whole numbers into floats.
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell).strip()


def _is_missing(item: Any) -> bool:
    """Return whether an item of a list is None, NaN or pandas' NA, which is neither equal nor unequal to itself."""
    return item is None or (not isinstance(item, str) and str(item).lower() in ("nan", "<na>", "nat"))


@dataclass
class Cells:
    """A table whose cells are all text. Every row is as wide as the header."""

    path: Path
    header: list[str]
    lines: list[int]
    """The line number of each row in the file."""
    rows: list[list[str]]
    doubts: list[Doubt] = field(default_factory=list)
    """Warnings about how the file was read."""
    unsaved: dict[int, list[int]] = field(default_factory=dict)
    """For each column index, the lines whose cell is blank only because its formula has no saved value."""

    def find(self, name: str) -> int | None:
        """Return the index of the column with this name, ignoring case and spacing, or None if there is none."""
        matches = [index for index, title in enumerate(self.header) if column_key(title) == column_key(name)]
        if len(matches) > 1:
            raise LookalikeError(f"{self.path} has {len(matches)} columns called {name!r}. Rename all but one.")
        return matches[0] if matches else None

    def require(self, name: str, flag: str) -> int:
        index = self.find(name)
        if index is None:
            raise LookalikeError(self.lacks(name, flag))
        return index

    def lacks(self, name: str, flag: str) -> str:
        """Return the error message for a missing column, which the option `flag` can name."""
        columns = ", ".join(filter(None, self.header))
        return f"{self.path} has no column {name!r}. Its columns are: {columns}. Name the right column with {flag}."

    def check_saved(self, columns: Iterable[int | None]) -> None:
        """Raise an error if any of these workbook columns has formulas whose values were not saved."""
        if problem := self.unsaved_among(columns):
            raise LookalikeError(f"{self.path}: {problem}")

    def unsaved_among(self, columns: Iterable[int | None]) -> str:
        """Return the error message for the first of these columns that has unsaved formulas, or else an empty text."""
        for index in columns:
            if index is not None and index in self.unsaved:
                where = f"the column {self.header[index]} have no saved values: lines {some_of(self.unsaved[index])}"
                return f"The formulas in {where}. {_HOW_TO_SAVE}"
        return ""

    def column(self, name: str) -> list[str]:
        if (index := self.find(name)) is None:
            raise KeyError(name)
        self.check_saved([index])
        return [row[index] for row in self.rows]


def column_key(title: str) -> str:
    """Return the form in which column names are compared: lower case, without spaces, underscores and hyphens."""
    return re.sub(r"[\s_\-]+", "", title).casefold()


def read_cells(path: Path, expected: list[str]) -> Cells:
    """Read a table, and find its header among the first rows.

    The header is the row that has the most of the `expected` column names. In a tie, it is the first row with the most
    filled cells. In a workbook, the sheet whose header has the most of these names is read.
    """
    if path in held_tables():
        titles, *held = map(list, held_tables()[path])
        if not held:
            raise LookalikeError(f"{path.name} has no rows. It needs one row per image.")
        return Cells(path, titles, list(range(1, len(held) + 1)), held)
    keys = {column_key(name) for name in expected if name}

    def known_titles(cells: list[str]) -> int:
        return len(keys & set(map(column_key, cells)))

    def likeness_to_header(line: Line) -> tuple[int, int]:
        filled = sum(map(bool, cells := line[1]))
        # pandas and R leave the first column, of row numbers, without a title.
        return known_titles(cells), filled + (not cells[0] and filled > 1)

    def header_of(lines: list[Line]) -> Line:
        return max(lines[:_ROWS_FOR_A_HEADER], key=likeness_to_header, default=(0, []))

    if is_workbook := path.suffix.lower() == ".xlsx":
        sheets, doubt = read_sheets(path), None
    else:
        lines, doubt = read_text(path, known_titles)
        sheets = {"": lines}
    name = max(sheets, key=lambda name: (known_titles(header_of(sheets[name])[1]), len(sheets[name])), default="")
    lines = sheets.pop(name, [])
    start, header = header_of(lines)
    if UNSAVED in header:
        raise LookalikeError(f"{path}: The formulas in the header, line {start}, have no saved values. {_HOW_TO_SAVE}")
    body = [(number, cells) for number, cells in lines if number > start and cells != header]
    if not body:
        raise LookalikeError(f"{path} has no rows under a header. It needs a header, then one row per image.")
    # R's write.table begins each row with its number, but writes no cell for that column in the header.
    if all(len(cells) == len(header) + 1 and cells[0] == str(row) for row, (_, cells) in enumerate(body, 1)):
        header = ["", *header]
    width = len(header)
    for number, cells in body:
        if len(cells) != width:
            if any(cells[width:]):
                raise LookalikeError(
                    f"{path}, line {number}, has more cells than the header. "
                    "Put quotes around any cell that contains the separator."
                )
            cells[:] = cells[:width] + [""] * (width - len(cells))
    unsaved = _blank_unsaved(body) if is_workbook else {}
    if unsaved:  # Formulas are often filled down beyond the last row.
        body = [line for line in body if any(line[1])] or body
    others = [
        other
        for other, other_lines in sheets.items()
        if len(other_lines) > 1 and known_titles(header_of(other_lines)[1]) == known_titles(header)
    ]
    if others:
        doubt = "Only one sheet of the workbook is read.", [f"{name}, and not {some_of(others)}"]
    numbers, rows = [number for number, _ in body], [cells for _, cells in body]
    return Cells(path, header, numbers, rows, [doubt] if doubt else [], unsaved)


def _blank_unsaved(body: list[Line]) -> dict[int, list[int]]:
    """Blank the cells with unsaved formulas, and return their line numbers by column index."""
    unsaved: dict[int, list[int]] = {}
    for number, cells in body:
        for index in (index for index, cell in enumerate(cells) if cell == UNSAVED):
            cells[index] = ""
            unsaved.setdefault(index, []).append(number)
    return unsaved
