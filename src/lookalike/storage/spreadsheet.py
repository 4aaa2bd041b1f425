"""CSV files in which users' text stays text when a spreadsheet opens them."""

import csv
import io
import threading
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path

from lookalike.storage.atomic import write_text

# A spreadsheet runs a cell that starts with one of these as a formula. The quote is escaped so that reading is exact.
_NEEDS_QUOTE = ("=", "+", "-", "@", "\t", "\r", "'")
_LONGEST_CELL = 2**31 - 1  # A C long, which has 32 bits on Windows.
_limit_lock = threading.RLock()


@contextmanager
def cells_of_any_length() -> Iterator[None]:
    """The csv module has one limit for the whole process, so the caller's is put back."""
    with _limit_lock:
        before = csv.field_size_limit(_LONGEST_CELL)
        try:
            yield
        finally:
            csv.field_size_limit(before)


def write_csv(path: Path, rows: Sequence[Mapping[str, object]], first_columns: Sequence[str] = ()) -> None:
    write_text(path, csv_text(rows, first_columns))


def csv_text(rows: Sequence[Mapping[str, object]], first_columns: Sequence[str] = (), is_input: bool = False) -> str:
    """One that `is_input` to a command is guarded by a space. Tables are read without that, but with a quote."""
    columns = list(dict.fromkeys(key for row in chain([first_columns], rows) for key in row))
    return csv_lines(chain([columns], ([row.get(column) for column in columns] for row in rows)), is_input)


def csv_lines(lines: Iterable[Sequence[object]], is_input: bool = False) -> str:
    text, guard = io.StringIO(), " " if is_input else "'"
    writer = csv.writer(text, quoting=csv.QUOTE_ALL if is_input else csv.QUOTE_MINIMAL)
    for cells in lines:
        writer.writerow(guard + c if isinstance(c, str) and c.startswith(_NEEDS_QUOTE) else c for c in cells)
    return text.getvalue()


def read_csv(path: Path) -> list[dict[str, str]]:
    return list(csv_rows(path))


def csv_rows(path: Path) -> Generator[dict[str, str], None, None]:
    """Of a file that `write_csv` wrote, one at a time."""
    with cells_of_any_length(), path.open(newline="", encoding="utf-8", errors="surrogateescape") as file:
        yield from ({key: cell.removeprefix("'") for key, cell in row.items()} for row in csv.DictReader(file))
