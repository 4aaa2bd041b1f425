"""A text file or a workbook as numbered lines of text cells."""

import csv
import io
from collections import Counter
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any

from lookalike.errors import LookalikeError

Line = tuple[int, list[str]]

_SEPARATORS = ",;\t|"
_ROWS_TO_SNIFF = 200


def read_text(path: Path, known_titles: Callable[[list[str]], int]) -> list[Line]:
    """The separator is the one that brings out known titles, or else the most rows of one width."""
    try:
        text = path.read_text(encoding="utf-8-sig")

        def evidence_for(separator: str) -> tuple[int, int, int]:
            rows = [
                row for row in islice(csv.reader(io.StringIO(text), delimiter=separator), _ROWS_TO_SNIFF) if row[1:]
            ]
            widths = [(count, width) for width, count in Counter(map(len, rows)).items()]
            return max(map(known_titles, rows), default=0), *max(widths, default=(0, 0))

        separator = max(_SEPARATORS, key=evidence_for)
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        lines = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except UnicodeDecodeError as error:
        raise LookalikeError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8' or as .xlsx.") from error
    except (OSError, csv.Error) as error:
        raise LookalikeError(f"Cannot read the table {path}: {error}.") from error
    gaps = max(1, Counter(len(cells) for _, cells in lines).most_common(1)[0][0] - 1) if lines else 1
    for number, cells in lines:
        if any(part.count(separator) >= gaps for cell in cells for part in cell.split("\n")[1:]):
            raise LookalikeError(f"{path}: a cell that ends on line {number} holds whole rows. Remove the stray quote.")
    return [line for line in lines if any(line[1])]


def read_sheets(path: Path) -> dict[str, list[Line]]:
    """The visible ones, by their names."""
    from openpyxl import load_workbook

    try:
        book = load_workbook(path, data_only=True)
    except Exception as error:  # openpyxl passes on whatever its parts raise.
        raise LookalikeError(f"Cannot read the table {path}: {error}. Save it again, or as CSV.") from error
    sheets = {}
    for sheet in (sheet for sheet in book.worksheets if sheet.sheet_state == "visible"):
        rows = [[_as_shown(cell) for cell in row] for row in sheet.iter_rows()]
        # A cell merged down several rows, as a patient's often is, holds its value only in the first.
        for merged in sheet.merged_cells.ranges:
            for row in rows[merged.min_row : merged.max_row] if merged.min_col == merged.max_col else ():
                row[merged.min_col - 1] = rows[merged.min_row - 1][merged.min_col - 1]
        sheets[sheet.title] = [(number, row) for number, row in enumerate(rows, 1) if any(row)]
    return sheets


def _as_shown(cell: Any) -> str:
    """A spreadsheet keeps 007 as the number 7 in the format 000."""
    if cell.value is None:
        return ""
    if type(cell.value) is int and set(cell.number_format) == {"0"}:
        return str(cell.value).zfill(len(cell.number_format))
    return str(cell.value).strip()
