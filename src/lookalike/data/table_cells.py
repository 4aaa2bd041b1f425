"""A table file as a header and rows of text."""

import csv
import io
import re
import zipfile
from collections import Counter
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from lookalike.errors import LookalikeError

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx")
_SEPARATORS = ",;\t|"
_ROWS_TO_SNIFF = 200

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
            raise LookalikeError(
                f"{self.path} has no column {name!r}. Its columns are: {', '.join(filter(None, self.header))}. "
                f"Name one with {flag}."
            )
        return index


def column_key(title: str) -> str:
    return re.sub(r"[\s_\-]+", "", title).casefold()


def read_cells(path: Path, expected: list[str]) -> Cells:
    """Read the table. Its header is the row with most of the `expected` names, or else the first full row."""
    try:
        lines = _read_workbook(path) if path.suffix.lower() == ".xlsx" else _read_text(path)
    except UnicodeDecodeError as error:
        raise LookalikeError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8' or as .xlsx.") from error
    except (OSError, csv.Error, zipfile.BadZipFile, KeyError) as error:
        raise LookalikeError(f"Cannot read the table {path}: {error}.") from error

    keys = {column_key(name) for name in expected}

    def likeness_to_header(index: int) -> tuple[int, int]:
        cells = lines[index][1]
        filled = sum(map(bool, cells))
        # pandas and R leave the first column, of row numbers, without a title.
        return len(keys & set(map(column_key, cells))), filled + (not cells[0] and filled > 1)

    start = max(range(min(len(lines), 20)), key=likeness_to_header, default=0)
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


def _read_workbook(path: Path) -> list[Line]:
    from openpyxl import load_workbook

    rows = load_workbook(path, data_only=True).worksheets[0].iter_rows(values_only=True)
    lines = [(n, ["" if cell is None else str(cell).strip() for cell in row]) for n, row in enumerate(rows, 1)]
    return [line for line in lines if any(line[1])]
