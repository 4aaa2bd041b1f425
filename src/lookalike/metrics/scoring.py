"""`lookalike.score`: the metrics of any embeddings, with each embedding searched against all others.

The arguments may be lists, arrays, tensors or pandas objects. They are converted without importing torch or pandas.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from typing import Any

import numpy as np

from lookalike.console import warn
from lookalike.data.dataset import group_codes
from lookalike.data.labels import Classes, Findings, Grades, LabelKind
from lookalike.data.labels.grades import checked_grades
from lookalike.data.settings import DataSettings
from lookalike.data.tables.findings import listed_findings, lists_findings, marked_findings
from lookalike.errors import LookalikeError, counted, some_of
from lookalike.io.tables import cell_text
from lookalike.metrics.embedding import kmeans, spectral_decay
from lookalike.metrics.intervals import Metrics
from lookalike.metrics.predictions import Answers
from lookalike.metrics.retrieval import Embedded, chance_metrics, own_group_first, retrieve
from lookalike.metrics.summary import Summary

# In a NumPy array of text, a missing label turns into one of these strings. Other containers can hold a real NaN, so in
# them these strings are ordinary class names.
_MISSING_AS_TEXT = ("nan", "<NA>", "NaT")


def score(
    vectors: Any,
    labels: Iterable[Any],
    groups: Iterable[Any] | None = None,
    *,
    grades: Sequence[Any] | str | None = None,
    label_separator: str | None = None,
) -> Metrics:
    """Search every vector against the others by cosine similarity, and return the metrics.

    Each argument may be an array, a tensor, a list of either, or a pandas object. Rows are matched by position.

    Args:
        vectors: (N, D) embeddings from any model. They need not be normalised.
        labels: Each row's class, as a name or a number. A row without one is left out, with a warning. Several
            findings are a list or set of names for each row, or a column of 1, 0 and -1 (unknown) for each finding.
        groups: Each row's patient or lesion. A query never retrieves its own group. A row without one is a group of
            its own.
        grades: The classes from the lowest to the highest, if they are ordered grades.
        label_separator: The separator between findings, if each row gives its findings as one string.

    Returns:
        Fractions such as `recall_at_1`, `map_at_r` and `nmi`, with their 95% `intervals` and `per_class` values.
    """
    labels, kind = _as_labels(labels, grades, label_separator)
    return score_as(kind, vectors, labels, groups)


def score_as(kind: LabelKind, vectors: Any, labels: Iterable[Any], groups: Iterable[Any] | None) -> Metrics:
    """Return the same metrics as `score`, for labels whose kind (classes, findings or grades) is already known."""
    embedded, class_names = checked_embeddings(vectors, labels, groups, kind)
    return metrics_of(summarise(embedded), embedded, class_names) | {"label_kind": kind.name}


def metrics_of(summary: Summary, embedded: Embedded, class_names: Sequence[str]) -> Metrics:
    """Return the summary's metrics, together with the spectral decay and the metrics of a random ranking."""
    decay = {"spectral_decay": spectral_decay(embedded.vectors)}
    return summary.metrics(class_names) | decay | chance_metrics(embedded, embedded)


def summarise(embedded: Embedded, answers: Answers | None = None) -> Summary:
    """Search the images against each other, cluster them by k-means, and return the summary of both."""
    retrieval = retrieve(embedded, embedded)
    if not retrieval.scored.any():
        raise LookalikeError(
            "No image has a classmate outside its own group, so there is nothing to score. Some class needs "
            "images from at least two groups, such as two patients."
        )
    clusters = kmeans(embedded.vectors, len(np.unique(embedded.labels)))
    return Summary(embedded, retrieval, clusters, own_group_first(embedded), answers)


def checked_embeddings(
    vectors: Any, labels: Iterable[Any], groups: Iterable[Any] | None, kind: LabelKind | None = None
) -> tuple[Embedded, list[str]]:
    """Check the arguments of `score`, and return unit vectors with numbered classes and groups, and the class names."""
    vectors, classes = _as_vectors(vectors), _as_column(labels, "labels")
    group_numbers = np.arange(len(classes)) if groups is None else group_codes(_as_column(groups, "groups"))
    if vectors.ndim != 2 or not len(vectors) == len(classes) == len(group_numbers):
        raise LookalikeError(
            f"Embeddings of shape {vectors.shape} do not fit {len(classes)} labels and {len(group_numbers)} groups. "
            "Give one row, one label and one group per image."
        )
    as_text = _MISSING_AS_TEXT if isinstance(labels, np.ndarray) and labels.dtype.kind in "US" else ()
    known = np.array([label is not None and label not in as_text for label in classes], dtype=bool)
    rows = np.flatnonzero(known)
    if len(rows) < len(classes):
        missing = np.flatnonzero(~known)
        warn(
            f"{len(missing):,} of {len(classes):,} labels are missing, so these rows are left out: {some_of(missing)}."
        )
        vectors = vectors[rows]
    try:
        names, codes = np.unique([classes[row] for row in rows], return_inverse=True)
    except TypeError as error:
        raise LookalikeError(f"The labels cannot be sorted ({error}). Give them as text or as numbers.") from error
    if len(names) < 2:
        raise LookalikeError(
            "Scoring needs at least two classes: with only one class, every search result would be right."
        )
    lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
    if len(broken := rows[~np.isfinite(lengths[:, 0]) | (lengths[:, 0] == 0)]):
        raise LookalikeError(
            f"{counted(len(broken), 'embedding is', 'embeddings are')} zero, NaN or infinite, first in row "
            f"{broken[0]}. Correct or remove these rows."
        )
    numbered = (kind or Classes()).from_codes(codes, [str(name) for name in names])
    return Embedded.of(vectors / lengths, numbered, group_numbers[rows]), numbered.names


def _as_vectors(vectors: Any) -> np.ndarray:
    """Return the embeddings as a float32 array. The caller checks that its shape is (N, D)."""
    try:
        array = _as_array(vectors)
    except (TypeError, ValueError, RuntimeError) as error:
        raise LookalikeError(f"The embeddings are not an array of numbers, with one row per image: {error}.") from error
    # A loop that embeds one image at a time gives rows of shape (1, D).
    return array[:, 0] if array.ndim == 3 and array.shape[1] == 1 else array


def _as_column(values: Any, what: str) -> list[Any]:
    """Return labels or groups as a list with one hashable value for each image, and None for a missing value.

    `what` is "labels" or "groups", and names the argument in error messages.
    """
    if isinstance(values, str | bytes | Mapping | Set) or not isinstance(values, Iterable):
        raise LookalikeError(f"The {what} are a {type(values).__name__}. Give a list, with one for each image in turn.")
    # Iterating over a data frame would give its column names, and not its rows.
    if hasattr(values, "columns"):
        values = np.asarray(values, dtype=object)
    rows = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(rows, Iterable) or isinstance(rows, str):
        raise LookalikeError(f"The {what} are a single value. Give a list, with one for each image in turn.")
    column = [_as_value(row, what) for row in rows]
    # If the types are mixed, compare the values as text, so that 7, 7.0 and "7" are equal, as they are in a table.
    return (
        list(map(_as_text, column)) if len({_sort_of(value) for value in column if value is not None}) > 1 else column
    )


def _as_array(values: Any) -> np.ndarray:
    # NumPy cannot convert a tensor that needs gradients, is bfloat16 or lies on a GPU.
    if hasattr(values, "detach"):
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
    # A group may be a tuple, such as (hospital, patient).
    if isinstance(value, tuple) and what == "groups":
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


def _as_labels(labels: Any, grades: Iterable[Any] | str | None, separator: str | None) -> tuple[Any, LabelKind]:
    """Return the labels and their kind: classes, findings or grades. They are recognised as in a table.

    Each image's findings are joined into one string. Classes and grades are returned unchanged.
    """
    if grades is not None:
        if separator:
            raise LookalikeError(
                "grades order one class for each image, so they cannot be combined with label_separator. Leave "
                "out one of the two."
            )
        return labels, Grades(checked_grades(grades))
    labels = list(labels) if isinstance(labels, Iterator) else labels
    titles, settings = getattr(labels, "columns", None), DataSettings(source="", label_separator=separator)
    table = labels if titles is None else np.asarray(labels, dtype=object)
    rows = table.tolist() if hasattr(table, "tolist") else table
    if not isinstance(rows, list | tuple):
        return labels, Classes()
    rows = [row.tolist() if hasattr(row, "tolist") else row for row in rows]
    if _are_label_indicators(rows):
        names = list(map(str, range(len(rows[0])) if titles is None else titles))
        indicators = (
            {name: None if is_missing(value) else value for name, value in zip(names, row, strict=True)} for row in rows
        )
        return [marked_findings(of_image, settings) or None for of_image in indicators], Findings()
    cells = ["" if is_missing(row) else cell_text(row) for row in rows]
    if separator or _are_findings(rows, set(cells)):
        texts = listed_findings(set(cells), settings)
        return [texts[cell] or None for cell in cells], Findings()
    if any("|" in cell for cell in cells):
        warn('Each label counts as one class. If "|" separates several findings, pass label_separator="|".')
    return labels, Classes()


def _are_label_indicators(rows: list[Any]) -> bool:
    """Return whether the rows form a table of 1, 0 and -1 (unknown) in which some row has more than one 1."""
    if not all(isinstance(row, list | tuple) and len(row) == len(rows[0]) for row in rows):
        return False
    values = [[value for value in row if not is_missing(value)] for row in rows]
    return all(value in (-1, 0, 1) for row in values for value in row) and any(row.count(1) > 1 for row in values)


def _are_findings(rows: list[Any], cells: set[str]) -> bool:
    """Return whether the labels are clearly lists of findings.

    A "|" may also join a site and a class, so it counts only if one of the parts also occurs alone. Rows of numbers
    that all have the same length are ambiguous, and do not count.
    """
    if not lists_findings(cells):
        return False
    if joined := [cell for cell in cells if "|" in cell]:
        return any(part.strip() in cells for cell in joined for part in cell.split("|"))
    lists = [row for row in rows if isinstance(row, list | tuple | Set)]
    return len(set(map(len, lists))) != 1 or all(isinstance(value, str) for row in lists for value in row)
