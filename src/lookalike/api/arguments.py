"""From the arguments of a public function to what the commands take. No error here shows an argument's content."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields
from os import PathLike
from pathlib import Path
from typing import Any

from lookalike.data.tables.frames import DATA, JOINED, as_text, holding, is_frame
from lookalike.errors import LookalikeError
from lookalike.planning.options import ColumnOptions

AnyPath = str | Path
Data = Any
"""The path of a folder or a table, or a DataFrame."""


def options_from(kind: type, arguments: Mapping[str, Any]) -> Any:
    """The options dataclass `kind`, filled by name from a function's `locals()`."""
    return kind(**{field.name: arguments[field.name] for field in fields(kind) if field.name in arguments})


def as_path(path: AnyPath) -> Path:
    return Path(path).expanduser()


def optional_path(path: AnyPath | None) -> Path | None:
    return as_path(path) if path else None


@contextmanager
def data_path(data: Data, options: ColumnOptions) -> Iterator[Any]:
    """While this lasts, paths stand in for DataFrames: the one that it yields, and `options.join`.

    They lie in the working folder, from which a DataFrame's relative paths then count.
    """
    held = {}
    if is_frame(data):
        held[Path.cwd() / DATA], data = as_text(data), Path.cwd() / DATA
    if is_frame(options.join):
        held[Path.cwd() / JOINED], options.join = as_text(options.join), Path.cwd() / JOINED
    if not isinstance(data, str | PathLike | None):
        raise LookalikeError(f"The data must be a folder, a table's file or a DataFrame, not a {type(data).__name__}.")
    columns = {field.name for field in fields(ColumnOptions)} - {"grades", "tile_size", "microns_per_pixel"}
    for name, value in vars(options).items():
        is_cells = name in columns and not isinstance(value, str | PathLike | None)
        if is_cells or hasattr(value, "iloc") or is_frame(value):
            raise LookalikeError(f"{name} cannot be a {type(value).__name__}. A column is given by its name.")
    with holding(held):
        yield data if data is None else Path(data)
