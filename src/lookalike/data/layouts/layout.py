"""What a public data set's layout is."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from lookalike.console import warn
from lookalike.data.tables.cells import Cells
from lookalike.data.tables.text_encoding import decoded
from lookalike.errors import LookalikeError, Message


@dataclass(frozen=True)
class Layout:
    name: str
    marks: tuple[str, ...]
    """Patterns of the files or folders that give it away."""
    read: Callable[[list[Path]], Cells]
    """From those that were found to a table with the columns path, label, group and split, or some of them."""
    unseen_classes: bool = False
    labelled: bool = True
    confirms: Callable[[Path], bool] = Path.exists
    """For a mark whose name is common."""


def table_of(source: Path, header: list[str], rows: Iterable[Sequence[str]]) -> Cells:
    body = [list(row) for row in rows]
    return Cells(source, header, list(range(1, len(body) + 1)), body)


def with_columns(cells: Cells, **columns: Sequence[str]) -> Cells:
    """A column that the user has added to the table stands."""
    new = {name: values for name, values in columns.items() if cells.find(name) is None}
    rows = [[*row, *(values[number] for values in new.values())] for number, row in enumerate(cells.rows)]
    return replace(cells, header=[*cells.header, *new], rows=rows)


def words_of(file: Path) -> list[list[str]]:
    """A file whose columns are separated by spaces."""
    text, doubt = decoded(file)
    if doubt:
        warn(Message(*doubt))
    return [line.split() for line in text.splitlines() if line.strip()]


def mentions(file: Path, word: str) -> bool:
    """Whether it is text that holds the word."""
    try:
        return word in decoded(file)[0]
    except LookalikeError:
        return False
