"""Embeddings, labels and groups as callers hold them, as plain values. Neither torch nor pandas is imported."""

from collections.abc import Iterable, Iterator, Mapping, Set
from typing import Any

import numpy as np

from lookalike.data.labels.kind import LabelKind, checked_grades
from lookalike.data.labels.text import as_text, findings_in
from lookalike.errors import LookalikeError


def as_vectors(vectors: Any) -> np.ndarray:
    """float32, and (N, D) if they have a row for each image."""
    try:
        array = _as_array(vectors)
    except (TypeError, ValueError, RuntimeError) as error:
        raise LookalikeError(f"The embeddings are not an array of numbers, with one row per image: {error}.") from error
    # A loop that embeds one image at a time gives rows of shape (1, D).
    return array[:, 0] if array.ndim == 3 and array.shape[1] == 1 else array


def as_column(values: Any, what: str) -> list[Any]:
    """A hashable value for each image, by position. A missing one is None."""
    if isinstance(values, str | bytes | Mapping | Set) or not isinstance(values, Iterable):
        raise LookalikeError(f"The {what} are a {type(values).__name__}. Give a list, with one for each image in turn.")
    if hasattr(values, "columns"):  # Iterating over a data frame gives its titles.
        values = np.asarray(values, dtype=object)
    rows = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(rows, Iterable) or isinstance(rows, str):
        raise LookalikeError(f"The {what} are a single value. Give a list, with one for each image in turn.")
    column = [_as_value(row, what) for row in rows]
    # As in a table, 7, 7.0 and "7" are then one.
    return list(map(_as_text, column)) if len({_sort_of(one) for one in column if one is not None}) > 1 else column


def as_labels(labels: Any, grades: Iterable[Any] | str | None, separator: str | None) -> tuple[Any, LabelKind]:
    """Several findings become a text for each image. All other labels stay as they are."""
    if grades is not None:
        if separator:
            raise LookalikeError("grades order one class for each image, so leave out label_separator.")
        return labels, LabelKind(grades=checked_grades(grades))
    if separator:
        texts = [one and str(one).replace(separator, "|") for one in map(_as_text, as_column(labels, "labels"))]
        return [text and as_text(*findings_in(text)) for text in texts], LabelKind(findings=True)
    labels = list(labels) if isinstance(labels, Iterator) else labels
    findings = _as_findings(labels)
    return (labels, LabelKind()) if findings is None else (findings, LabelKind(findings=True))


def _as_findings(labels: Any) -> list[str | None] | None:
    """None unless the rows are collections of names, or marks of which some row has several."""
    titles = getattr(labels, "columns", None)
    table = np.asarray(labels, dtype=object) if titles is not None else labels
    rows = table.tolist() if hasattr(table, "tolist") else table
    if not isinstance(rows, list | tuple):
        return None
    rows = [row.tolist() if hasattr(row, "tolist") else row for row in rows]
    lists = [row for row in rows if isinstance(row, list | tuple | Set)]
    if all(len(row) == 1 for row in lists) or not all(
        isinstance(row, list | tuple | Set) or _is_missing(row) or row is None for row in rows
    ):
        return None
    values = [value for row in lists for value in row]
    if titles is None and all(isinstance(value, str) for value in values):
        return [as_text(row) if isinstance(row, list | tuple | Set) else None for row in rows]
    are_marks = len(lists) == len(rows) and len(set(map(len, rows))) == 1 and not isinstance(rows[0], Set)
    if not (are_marks and all(value is None or _is_missing(value) or value in (-1, 0, 1) for value in values)):
        return None
    marks = np.array([[-1 if one is None or _is_missing(one) else one for one in row] for row in rows], int)
    if (marks == 1).sum(axis=1).max() < 2:
        return None
    names = np.array(list(map(str, range(marks.shape[1]) if titles is None else titles)))
    return [
        None if (row == -1).all() else as_text(names[row == 1].tolist(), names[row == -1].tolist()) for row in marks
    ]


def _as_array(values: Any) -> np.ndarray:
    if hasattr(values, "detach"):  # NumPy takes no tensor that needs gradients, is bfloat16 or lies on a GPU.
        return values.detach().cpu().float().numpy()
    if np.ma.isMaskedArray(values):
        return np.ma.filled(values.astype(np.float32), np.nan)
    holds_rows = getattr(values, "ndim", None) == 1 and getattr(values, "dtype", None) == np.dtype(object)
    if holds_rows or (isinstance(values, Iterable) and not hasattr(values, "shape") and not isinstance(values, str)):
        values = [_as_array(row) if hasattr(row, "detach") or np.ma.isMaskedArray(row) else row for row in values]
    return np.asarray(values, dtype=np.float32)


def _as_value(value: Any, what: str) -> Any:
    if hasattr(value, "tolist"):  # Tensors hash by identity, so equal ones would not match.
        value = value.tolist()
    if isinstance(value, list | tuple) and len(value) == 1:
        return _as_value(value[0], what)
    if isinstance(value, tuple) and what == "groups":  # Such as a hospital and its patient.
        parts = tuple(_as_value(part, what) for part in value)
        return None if all(part is None for part in parts) else parts
    if isinstance(value, list | tuple | Mapping | Set):
        raise LookalikeError(
            f"A row of the {what} holds {len(value)} values. Give one for each image: join batches, "
            "choose one column, or take the argmax of one-hot rows."
        )
    if isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    return None if _is_missing(value) else value


def _is_missing(value: Any) -> bool:
    try:
        return not value.strip() if isinstance(value, str) else bool(value != value)
    except TypeError:  # pandas' NA is neither equal nor unequal to itself.
        return True


def _sort_of(value: Any) -> type:
    return float if isinstance(value, int | float) else str if isinstance(value, str) else type(value)


def _as_text(value: Any) -> str | None:
    return None if value is None else str(int(value) if isinstance(value, float) and value.is_integer() else value)
