"""Reading a CSV file, or a text file with another separator, as numbered lines of text cells."""

import csv
import io
from collections import Counter
from collections.abc import Callable
from itertools import islice
from pathlib import Path

from lookalike.data.tables.text_encoding import Doubt, decoded
from lookalike.errors import LookalikeError
from lookalike.storage.spreadsheet import cells_of_any_length

Line = tuple[int, list[str]]
"""A line's number in its file, counted from 1, and its cells."""
UNSAVED = "=\0"
"""The placeholder for a workbook cell whose formula has no saved value."""

_SEPARATORS = ",;\t|"
_ROWS_TO_SNIFF = 200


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
