"""Embeddings, labels and groups as callers hold them, as plain values. Neither torch nor pandas is imported."""

from collections.abc import Iterable, Mapping, Set
from typing import Any

import numpy as np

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
    return None if is_missing(value) else value


def is_missing(value: Any) -> bool:
    try:
        return not value.strip() if isinstance(value, str) else value is None or bool(value != value)
    except TypeError:  # pandas' NA is neither equal nor unequal to itself.
        return True


def _sort_of(value: Any) -> type:
    return float if isinstance(value, int | float) else str if isinstance(value, str) else type(value)


def _as_text(value: Any) -> str | None:
    return None if value is None else str(int(value) if isinstance(value, float) and value.is_integer() else value)
