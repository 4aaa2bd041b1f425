"""A table file as a header and rows of text."""

import re
from dataclasses import dataclass
from pathlib import Path

from lookalike.data.tables.files import Line, read_sheets, read_text
from lookalike.errors import LookalikeError, some_of

TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".xlsx")
_ROWS_FOR_A_HEADER = 20


@dataclass
class Cells:
    path: Path
    header: list[str]
    lines: list[int]
    rows: list[list[str]]
    doubt: str | None = None
    """A warning about how the file was read."""

    def find(self, name: str) -> int | None:
        """The column of that name, whatever its case and spacing."""
        found = [index for index, title in enumerate(self.header) if column_key(title) == column_key(name)]
        if len(found) > 1:
            raise LookalikeError(f"{self.path} has {len(found)} columns called {name!r}. Rename all but one.")
        return found[0] if found else None

    def require(self, name: str, flag: str) -> int:
        index = self.find(name)
        if index is None:
            raise LookalikeError(self.lacks(name, flag))
        return index

    def lacks(self, name: str, flag: str) -> str:
        columns = ", ".join(filter(None, self.header))
        return f"{self.path} has no column {name!r}. Its columns are: {columns}. Name one with {flag}."

    def column(self, name: str) -> list[str]:
        if (index := self.find(name)) is None:
            raise KeyError(name)
        return [row[index] for row in self.rows]


def column_key(title: str) -> str:
    return re.sub(r"[\s_\-]+", "", title).casefold()


def read_cells(path: Path, expected: list[str]) -> Cells:
    """Read the table. Its header is the row with most of the `expected` names, or else the first full row."""
    keys = {column_key(name) for name in expected if name}

    def known_titles(cells: list[str]) -> int:
        return len(keys & set(map(column_key, cells)))

    def likeness_to_header(line: Line) -> tuple[int, int]:
        filled = sum(map(bool, cells := line[1]))
        # pandas and R leave the first column, of row numbers, without a title.
        return known_titles(cells), filled + (not cells[0] and filled > 1)

    def header_of(lines: list[Line]) -> Line:
        return max(lines[:_ROWS_FOR_A_HEADER], key=likeness_to_header, default=(0, []))

    sheets = read_sheets(path) if path.suffix.lower() == ".xlsx" else {"": read_text(path, known_titles)}
    name = max(sheets, key=lambda name: (known_titles(header_of(sheets[name])[1]), len(sheets[name])), default="")
    lines = sheets.pop(name, [])
    start, header = header_of(lines)
    body = [(number, cells) for number, cells in lines if number > start and cells != header]
    if not body:
        raise LookalikeError(f"{path} has no rows under a header. It needs a header, then one row per image.")
    # R's write.table leaves out even the separator before the first title.
    if all(len(cells) == len(header) + 1 and cells[0] == str(row) for row, (_, cells) in enumerate(body, 1)):
        header = ["", *header]
    for number, cells in body:
        if any(cells[len(header) :]):
            raise LookalikeError(
                f"{path}, line {number}, has more cells than the header. Put quotes round cells that hold a separator."
            )
    rows = [cells[: len(header)] + [""] * (len(header) - len(cells)) for _, cells in body]
    others = [
        other
        for other, own in sheets.items()
        if len(own) > 1 and known_titles(header_of(own)[1]) == known_titles(header)
    ]
    doubt = f"Only one sheet of the workbook is read: {name}, and not {some_of(others)}." if others else None
    return Cells(path, header, [number for number, _ in body], rows, doubt)
