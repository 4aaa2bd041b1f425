"""A DataFrame as a table. It stays in memory, since its other columns may hold what no file should."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

DATA, JOINED = "(DataFrame)", "(joined DataFrame)"
Held = dict[Path, list[list[str]]]
"""Tables by the paths that stand in for them: a header, and then the rows."""
_held: ContextVar[Held] = ContextVar("held tables")


def held_tables() -> Held:
    return _held.get({})


@contextmanager
def holding(tables: Held) -> Iterator[None]:
    token = _held.set(held_tables() | tables)
    try:
        yield
    finally:
        _held.reset(token)


def is_frame(value: object) -> bool:
    return hasattr(type(value), "columns") and (hasattr(value, "itertuples") or hasattr(type(value), "to_pandas"))


def as_text(frame: Any) -> list[list[str]]:
    frame = frame if hasattr(frame, "itertuples") else frame.to_pandas()
    named = [name for name in frame.index.names if name is not None and name not in frame.columns]
    if named or frame.index.inferred_type == "string":
        frame = frame.reset_index(named or None, allow_duplicates=True)
    rows = zip(frame.itertuples(index=False, name=None), frame.isna().to_numpy().tolist(), strict=True)
    body = [["" if blank else cell_text(one) for one, blank in zip(row, blanks, strict=True)] for row, blanks in rows]
    return [[str(title).strip() for title in frame.columns], *body]


def cell_text(cell: Any) -> str:
    if isinstance(cell, list | tuple | set) or getattr(cell, "ndim", 0) > 0:
        return str([cell_text(one) for one in cell if one is not None and one == one])
    # One missing value turns a column of whole numbers into floats.
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell).strip()
