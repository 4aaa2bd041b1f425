"""Reading text files and Excel workbooks as numbered lines of text cells."""

import codecs
import csv
import io
import re
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any
from xml.etree.ElementTree import iterparse

import chardet

from lookalike.errors import LookalikeError, some_of
from lookalike.storage.spreadsheet import cells_of_any_length

Doubt = tuple[str, list[str]]
"""A warning about how a file was read: its text, and the names of the files or sheets that it concerns."""

Line = tuple[int, list[str]]
"""A line's number in its file, counted from 1, and its cells."""
UNSAVED = "=\0"
"""The placeholder for a workbook cell whose formula has no saved value."""

_SEPARATORS = ",;\t|"
_ROWS_TO_SNIFF = 200

_Rows = dict[int, dict[int, str]]
"""The text of the cells that are not empty, by row number and column number."""
_Formulas = dict[tuple[int, int], str | None]
"""The saved value of each formula, by row number and column number. It is None if no value was saved."""
_SHEET_NAMESPACE = "http://schemas.openxmlformats.org/spreadsheetml/2006/main"
_ROW, _FORMULA, _VALUE, _MERGE = (f"{{{_SHEET_NAMESPACE}}}{tag}" for tag in ("row", "f", "v", "mergeCell"))


def decoded(path: Path) -> tuple[str, Doubt | None]:
    """Return the file's text. Unless the file is UTF-8, also return a warning that names its encoding."""
    data = path.read_bytes()
    encoding = chardet.detect(
        data.replace(b"\x1a", b" "),  # DOS programs end a text with Ctrl-Z, which chardet counts as binary data.
        max_bytes=len(data) + 1,
        encoding_era=chardet.EncodingEra.MODERN_WEB,
        prefer_superset=True,
        no_match_encoding=None,
    )["encoding"]
    if not encoding:
        raise LookalikeError(f"{path} is not text in a known encoding. Save it as 'CSV UTF-8' or as .xlsx.")
    try:
        text = data.decode(encoding)
    except UnicodeError as error:
        raise LookalikeError(f"{path} is not valid {encoding} text. Save it as 'CSV UTF-8' or as .xlsx.") from error
    if data.removeprefix(codecs.BOM_UTF8) == text.encode():
        return text, None
    warning = f"This file is not UTF-8, and was read as {encoding.replace('utf', 'UTF')}."
    if characters := some_of(dict.fromkeys(re.findall(r"[^\x00-\x7f]", text)), limit=12):
        warning += (
            f" Read that way, it has the characters {characters}. If they are wrong, save the file as 'CSV UTF-8'."
        )
    return text, (warning, [path.name])


def read_text(path: Path, known_titles: Callable[[list[str]], int]) -> tuple[list[Line], Doubt | None]:
    """Return the lines that are not empty, and any warning about the file's encoding.

    `known_titles` counts the expected column names among a row's cells. The separator that reveals the most such names
    is chosen. Among equals, it is the separator that gives the most rows of the same width.
    """

    def evidence_for(separator: str) -> tuple[int, int, int]:
        file.seek(0)
        rows = [row for row in islice(csv.reader(file, delimiter=separator), _ROWS_TO_SNIFF) if row[1:]]
        widths = [(count, width) for width, count in Counter(map(len, rows)).items()]
        return max(map(known_titles, rows), default=0), *max(widths, default=(0, 0))

    try:
        text, doubt = decoded(path)
        text = text.replace("\0", "")  # Exports from databases can pad their cells with NUL characters.
        with cells_of_any_length(), io.StringIO(text, newline=None) as file:
            separator = max(_SEPARATORS, key=evidence_for)
            file.seek(0)
            reader = csv.reader(file, delimiter=separator, skipinitialspace=True)
            lines = [(reader.line_num, list(map(str.strip, row))) for row in reader]
    except (OSError, csv.Error) as error:
        raise LookalikeError(f"Cannot read the table {path}: {error}.") from error
    if reader.line_num > len(lines):
        _refuse_stray_quotes(path, text, lines, separator)
    return [line for line in lines if any(line[1])], doubt


def _refuse_stray_quotes(path: Path, text: str, lines: list[Line], separator: str) -> None:
    """Refuse a table in which an unclosed quote has pulled the following rows into one cell.

    A cell that holds a written report also has line breaks and commas. But a space follows the commas of a report,
    and few of its lines have as many commas as a row of the table.
    """
    separators = max(1, Counter(len(cells) for _, cells in lines).most_common(1)[0][0] - 1)
    first_row = next((line for line in text.splitlines() if line.count(separator) >= separators), "")
    spaced = f"{separator} "

    def is_row(line: str) -> bool:
        return line.count(separator) - (0 if spaced in first_row else line.count(spaced)) >= separators

    for number, cells in lines:
        for cell in cells:
            later = [line for line in cell.split("\n")[1:] if line]
            if later and 2 * sum(map(is_row, later)) >= len(later):
                raise LookalikeError(
                    f"{path}: the cell that ends on line {number} contains whole rows of the table. "
                    "Remove the stray quote at the start of that cell."
                )


def read_sheets(path: Path) -> dict[str, list[Line]]:
    """Return the lines of each visible sheet, by the sheet's name. Empty rows and columns are left out."""
    from openpyxl.reader.excel import ExcelReader  # openpyxl is slow to load, and most commands read no workbook.

    try:
        # Outside read-only mode, openpyxl creates every cell of a merged range, and those can be billions.
        reader = ExcelReader(path, read_only=True, data_only=True, keep_links=False)
        with closing(reader.archive) as archive:
            reader.read()
            parts = {sheet.name: link.target for sheet, link in reader.parser.find_sheets()}
            # openpyxl's attribute for this setting is true even if the file does not have the setting.
            uncalculated = re.search(rb"fullCalcOnLoad=.(1|true)", archive.read(reader.parser.workbook_part_name))
            sheets = {}
            for sheet in reader.wb.worksheets:
                if sheet.sheet_state == "visible":
                    rows = _filled_cells(sheet)
                    with archive.open(parts[sheet.title]) as xml:
                        formulas, merged_ranges = _formulas_and_merged_ranges(xml)
                    _mark_unsaved(rows, formulas, bool(uncalculated))
                    _fill_merged(rows, merged_ranges)
                    sheets[sheet.title] = _lines(rows)
            return sheets
    except Exception as error:  # openpyxl passes on whatever its ZIP and XML readers raise.
        raise LookalikeError(f"Cannot read the table {path}: {error}. Save it again, or save it as CSV.") from error


def _filled_cells(sheet: Any) -> _Rows:
    sheet.reset_dimensions()  # Some programs state a wrong size for the sheet.
    rows: _Rows = {}
    for cell in chain.from_iterable(sheet.iter_rows()):
        if cell.value is not None and (text := _as_shown(cell)):
            rows.setdefault(cell.row, {})[cell.column] = text
    return rows


def _as_shown(cell: Any) -> str:
    """Return the cell's text with its leading zeros. A spreadsheet stores 007 as the number 7 in the format 000."""
    if type(cell.value) is int and set(cell.number_format) == {"0"}:
        return str(cell.value).zfill(len(cell.number_format))
    return str(cell.value).strip()


def _formulas_and_merged_ranges(xml: IO[bytes]) -> tuple[_Formulas, list[str]]:
    """Find what openpyxl's read-only mode omits: merged ranges, and whether a blank cell is an unsaved formula."""
    from openpyxl.utils.cell import coordinate_to_tuple

    formulas: _Formulas = {}
    merged_ranges, row = [], 0
    for _, element in iterparse(xml):
        if element.tag == _MERGE:
            merged_ranges.append(element.attrib["ref"])
        elif element.tag == _ROW:
            previous, row, column = row, int(float(element.get("r", row + 1))), 0
            if row <= previous:  # openpyxl would silently skip the row.
                raise ValueError(f"a sheet has its rows out of order, with row {row} after row {previous}")
            for cell in element if element.find(f"*/{_FORMULA}") is not None else ():
                column = coordinate_to_tuple(cell.attrib["r"])[1] if "r" in cell.attrib else column + 1
                if cell.find(_FORMULA) is not None:
                    value = cell.findtext(_VALUE)
                    # An empty value is a saved result only if the cell's type is text.
                    formulas[row, column] = value if cell.get("t") == "str" else value or None
            element.clear()
    return formulas, merged_ranges


def _mark_unsaved(rows: _Rows, formulas: _Formulas, uncalculated: bool) -> None:
    """Put the placeholder `UNSAVED` into each cell whose formula has no real saved value."""
    # XlsxWriter, which pandas uses, saves 0 for every formula and leaves the calculation to whoever opens the file.
    are_placeholders = uncalculated and all(value == "0" for value in formulas.values())
    for (row, column), value in formulas.items():
        cells = rows.setdefault(row, {})
        if are_placeholders or (value is None and column not in cells):
            cells[column] = UNSAVED


def _fill_merged(rows: _Rows, merged_ranges: list[str]) -> None:
    """Repeat the value of a cell that is merged down several rows, as a patient's id often is, in each of the rows."""
    from openpyxl.utils.cell import range_boundaries

    numbers = sorted(number for number, row in rows.items() if row)
    for merged in merged_ranges:
        left, top, right, bottom = range_boundaries(merged)
        value = rows.get(top, {}).get(left, "")
        for number in numbers[bisect_left(numbers, top) : bisect_right(numbers, bottom)]:
            row = {column: text for column, text in rows[number].items() if not left <= column <= right}
            if value and (number == top or left == right):
                row[left] = value
            rows[number] = row


def _lines(rows: _Rows) -> list[Line]:
    columns = sorted({column for row in rows.values() for column in row})
    return [(number, [row.get(column, "") for column in columns]) for number, row in sorted(rows.items()) if row]
