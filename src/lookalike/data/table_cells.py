"""A table file as a header and rows of text."""

import csv
import io
import re
import zipfile
from collections import Counter
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from lookalike.console import warn
from lookalike.errors import LookalikeError

TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".xlsx")
_SEPARATORS = ",;\t|"
_ROWS_TO_SNIFF, _ROWS_FOR_A_HEADER = 200, 20

Line = tuple[int, list[str]]


@dataclass
class Cells:
    path: Path
    header: list[str]
    lines: list[int]
    rows: list[list[str]]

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
    try:
        sheets = _read_workbook(path) if path.suffix.lower() == ".xlsx" else [_read_text(path)]
    except UnicodeDecodeError as error:
        raise LookalikeError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8' or as .xlsx.") from error
    except (OSError, csv.Error, zipfile.BadZipFile, KeyError) as error:
        raise LookalikeError(f"Cannot read the table {path}: {error}.") from error

    keys = {column_key(name) for name in expected if name}

    def likeness_to_header(line: Line) -> tuple[int, int]:
        cells = line[1]
        filled = sum(map(bool, cells))
        # pandas and R leave the first column, of row numbers, without a title.
        return len(keys & set(map(column_key, cells))), filled + (not cells[0] and filled > 1)

    def names_found(sheet: list[Line]) -> int:
        return max((likeness_to_header(line)[0] for line in sheet[:_ROWS_FOR_A_HEADER]), default=-1)

    lines = max(sheets, key=names_found)
    if names_found(lines) > 0 and sum(names_found(sheet) == names_found(lines) for sheet in sheets) > 1:
        warn(f"Several sheets of {path.name} could be the table, and only the first of them is read.")
    start = max(range(min(len(lines), _ROWS_FOR_A_HEADER)), key=lambda row: likeness_to_header(lines[row]), default=0)
    if len(lines) < start + 2:
        raise LookalikeError(f"{path} has no rows under a header. It needs a header, then one row per image.")
    header = lines[start][1]
    body = [(number, cells) for number, cells in lines[start + 1 :] if cells != header]
    for number, cells in body:
        if any(cells[len(header) :]):
            raise LookalikeError(
                f"{path}, line {number}, has more cells than the header. Put quotes round cells that hold a separator."
            )
    rows = [cells + [""] * (len(header) - len(cells)) for _, cells in body]
    return Cells(path, header, [number for number, _ in body], rows)


def _read_text(path: Path) -> list[Line]:
    text = path.read_text(encoding="utf-8-sig")

    def evidence_for(separator: str) -> tuple[int, int]:
        rows = islice(csv.reader(io.StringIO(text), delimiter=separator), _ROWS_TO_SNIFF)
        widths = Counter(len(row) for row in rows if len(row) > 1)
        return max(((count, width) for width, count in widths.items()), default=(0, 0))

    separator = max(_SEPARATORS, key=evidence_for)
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
    lines = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    return [line for line in lines if any(line[1])]


def _read_workbook(path: Path) -> list[list[Line]]:
    from openpyxl import load_workbook

    sheets = []
    for sheet in load_workbook(path, data_only=True).worksheets:
        rows = [[_as_shown(cell) for cell in row] for row in sheet.iter_rows()]
        # A cell merged down several rows, as a patient's often is, holds its value only in the first.
        for merged in sheet.merged_cells.ranges:
            for row in rows[merged.min_row : merged.max_row] if merged.min_col == merged.max_col else ():
                row[merged.min_col - 1] = rows[merged.min_row - 1][merged.min_col - 1]
        sheets.append([(number, row) for number, row in enumerate(rows, 1) if any(row)])
    return sheets


def _as_shown(cell: Any) -> str:
    """A spreadsheet keeps 007 as the number 7 in the format 000."""
    if cell.value is None:
        return ""
    if type(cell.value) is int and set(cell.number_format) == {"0"}:
        return str(cell.value).zfill(len(cell.number_format))
    return str(cell.value).strip()
