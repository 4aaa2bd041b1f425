"""A workbook's sheets as numbered lines of text cells, at the cost of the cells that hold something."""

import re
from bisect import bisect_left, bisect_right
from contextlib import closing
from pathlib import Path
from typing import Any

from openpyxl.cell.read_only import ReadOnlyCell
from openpyxl.reader.excel import ExcelReader
from openpyxl.worksheet._reader import FORMULA_TAG, VALUE_TAG, WorkSheetParser

from lookalike.data.tables.files import UNSAVED, Line
from lookalike.errors import LookalikeError

_Rows = dict[int, dict[int, str]]


class _SheetParser(WorkSheetParser):
    """openpyxl's public readers fill every gap between cells, and give a formula or its value but never both."""

    def parse_cell(self, element: Any) -> dict[str, Any]:
        cell = super().parse_cell(element)
        cell["formula"] = element.find(FORMULA_TAG) is not None
        is_empty_text = element.get("t") == "str" and element.find(VALUE_TAG) is not None
        if cell["formula"] and cell["value"] is None and not is_empty_text:
            cell["value"] = UNSAVED
        return cell


def read_sheets(path: Path) -> dict[str, list[Line]]:
    """The visible ones, by their names."""
    try:
        reader = ExcelReader(path, read_only=True, data_only=True, keep_links=False)
        with closing(reader.archive):
            reader.read()
            # openpyxl's own attribute is true also where the file does not say so.
            settings = reader.archive.read(reader.parser.workbook_part_name)
            uncalculated = bool(re.search(rb"fullCalcOnLoad=.(1|true)", settings))
            visible = (sheet for sheet in reader.wb.worksheets if sheet.sheet_state == "visible")
            return {sheet.title: _lines(_filled_cells(sheet, uncalculated)) for sheet in visible}
    except Exception as error:  # openpyxl passes on whatever its parts raise.
        raise LookalikeError(f"Cannot read the table {path}: {error}. Save it again, or as CSV.") from error


def _filled_cells(sheet: Any, uncalculated: bool) -> _Rows:
    book, formulas = sheet.parent, []
    rows: _Rows = {}
    with sheet._get_source() as source:
        parser = _SheetParser(
            source, sheet._shared_strings, True, book.epoch, book._date_formats, book._timedelta_formats
        )
        for _, cells in parser.parse():
            parser.row_dimensions.clear()
            for cell in cells:
                if cell.pop("formula"):
                    formulas.append(cell)
                if cell["value"] is not None and (text := _as_shown(ReadOnlyCell(sheet, **cell))):
                    rows.setdefault(cell["row"], {})[cell["column"]] = text
    # XlsxWriter, which pandas uses, saves 0 for every formula and leaves the calculation to whoever opens the file.
    if uncalculated and all(cell["value"] == 0 for cell in formulas):
        for cell in formulas:
            rows[cell["row"]][cell["column"]] = UNSAVED
    _merge(rows, parser.merged_cells.mergeCell if parser.merged_cells else [])
    return rows


def _merge(rows: _Rows, ranges: list[Any]) -> None:
    """A cell merged down several rows, as a patient's often is, holds its value only in the first."""
    numbers = sorted(rows)
    for merged in ranges:
        value = rows.get(merged.min_row, {}).get(merged.min_col, "")
        for number in numbers[bisect_left(numbers, merged.min_row) : bisect_right(numbers, merged.max_row)]:
            row = {
                column: text for column, text in rows[number].items() if not merged.min_col <= column <= merged.max_col
            }
            if value and (number == merged.min_row or merged.min_col == merged.max_col):
                row[merged.min_col] = value
            rows[number] = row


def _lines(rows: _Rows) -> list[Line]:
    columns = sorted({column for row in rows.values() for column in row})
    return [(number, [row.get(column, "") for column in columns]) for number, row in sorted(rows.items()) if row]


def _as_shown(cell: Any) -> str:
    """A spreadsheet keeps 007 as the number 7 in the format 000."""
    if type(cell.value) is int and set(cell.number_format) == {"0"}:
        return str(cell.value).zfill(len(cell.number_format))
    return str(cell.value).strip()
