"""CSV files in which users' text stays text when a spreadsheet opens them."""

import csv
import io
import threading
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path

from lookalike.storage.atomic import write_text

# A spreadsheet runs a cell that starts with one of these characters as a formula, so such a cell gets a guard character
# in front. A leading quote is guarded too, so that reading can remove exactly one quote.
_NEEDS_QUOTE = ("=", "+", "-", "@", "\t", "\r", "'")
_LONGEST_CELL = 2**31 - 1  # A C long, which has 32 bits on Windows.
_limit_lock = threading.RLock()


@contextmanager
def cells_of_any_length() -> Iterator[None]:
    """Lift the csv module's limit on the length of a cell during the block.

    The limit applies to the whole process, so the previous limit is restored afterwards.
    """
    with _limit_lock:
        before = csv.field_size_limit(_LONGEST_CELL)
        try:
            yield
        finally:
            csv.field_size_limit(before)


def write_csv(path: Path, rows: Sequence[Mapping[str, object]], first_columns: Sequence[str] = ()) -> None:
    write_text(path, csv_text(rows, first_columns))


def csv_text(rows: Sequence[Mapping[str, object]], first_columns: Sequence[str] = (), is_input: bool = False) -> str:
    """Return the rows as CSV text, guarding any cell that a spreadsheet would run as a formula.

    The guard is normally a leading quote. If the table `is_input` to a later command, the guard is a leading space,
    because the table reader strips spaces but would keep a quote.
    """
    columns = list(dict.fromkeys(key for row in chain([first_columns], rows) for key in row))
    return csv_lines(chain([columns], ([row.get(column) for column in columns] for row in rows)), is_input)


def csv_lines(lines: Iterable[Sequence[object]], is_input: bool = False) -> str:
    text, guard = io.StringIO(), " " if is_input else "'"
    writer = csv.writer(text, quoting=csv.QUOTE_ALL if is_input else csv.QUOTE_MINIMAL)
    for cells in lines:
        writer.writerow(
            guard + cell if isinstance(cell, str) and cell.startswith(_NEEDS_QUOTE) else cell for cell in cells
        )
    return text.getvalue()


def read_csv(path: Path) -> list[dict[str, str]]:
    return list(csv_rows(path))


def csv_rows(path: Path) -> Generator[dict[str, str], None, None]:
    """Yield the rows of a file that `write_csv` wrote, with the quotes that guard against formulas removed."""
    with cells_of_any_length(), path.open(newline="", encoding="utf-8", errors="surrogateescape") as file:
        yield from ({key: cell.removeprefix("'") for key, cell in row.items()} for row in csv.DictReader(file))
