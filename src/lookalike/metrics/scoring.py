"""Scoring a set of embeddings against itself."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from lookalike.console import warn
from lookalike.data.dataset import group_codes
from lookalike.data.labels import Classes, LabelKind
from lookalike.errors import LookalikeError, some_of
from lookalike.metrics.answers import Answers
from lookalike.metrics.arguments import as_column, as_vectors
from lookalike.metrics.clustering import kmeans
from lookalike.metrics.intervals import Metrics
from lookalike.metrics.label_arguments import as_labels
from lookalike.metrics.retrieval import Embedded, chance_metrics, own_group_first, retrieve
from lookalike.metrics.spectrum import spectral_decay
from lookalike.metrics.summary import Summary

# What a missing label becomes in a NumPy array of text. Anything else can hold NaN itself, so there they are names.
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
        vectors: (N, D) embeddings from any model, of any length.
        labels: Each row's class, as a name or a number. A row without one is left out, with a warning. Several
            findings are a list or set of names for each row, or a column of 1, 0 and -1 (unknown) for each finding.
        groups: Each row's patient or lesion. A query never retrieves its own group. A row without one is a group of
            its own.
        grades: The classes in their order, from the lowest.
        label_separator: What stands between several findings, if each row's are one text.

    Returns:
        Fractions such as `recall_at_1`, `map_at_r` and `nmi`, with their 95% `intervals` and `per_class` values.
    """
    labels, kind = as_labels(labels, grades, label_separator)
    return score_as(kind, vectors, labels, groups)


def score_as(kind: LabelKind, vectors: Any, labels: Iterable[Any], groups: Iterable[Any] | None) -> Metrics:
    embedded, class_names = checked_embeddings(vectors, labels, groups, kind)
    return metrics_of(summarise(embedded), embedded, class_names) | {"label_kind": kind.name}


def metrics_of(summary: Summary, embedded: Embedded, class_names: Sequence[str]) -> Metrics:
    decay = {"spectral_decay": spectral_decay(embedded.vectors)}
    return summary.metrics(class_names) | decay | chance_metrics(embedded, embedded)


def summarise(embedded: Embedded, answers: Answers | None = None) -> Summary:
    retrieval = retrieve(embedded, embedded)
    if not retrieval.scored.any():
        raise LookalikeError("No image has a classmate outside its own group, so there is nothing to score.")
    clusters = kmeans(embedded.vectors, len(np.unique(embedded.labels)))
    return Summary(embedded, retrieval, clusters, own_group_first(embedded), answers)


def checked_embeddings(
    vectors: Any, labels: Iterable[Any], groups: Iterable[Any] | None, kind: LabelKind | None = None
) -> tuple[Embedded, list[str]]:
    """Unit vectors with numbered classes and groups, and the class names."""
    vectors, classes = as_vectors(vectors), as_column(labels, "labels")
    group_numbers = np.arange(len(classes)) if groups is None else group_codes(as_column(groups, "groups"))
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
        raise LookalikeError("Scoring needs at least two classes: with only one class, every answer is right.")
    lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
    if len(broken := rows[~np.isfinite(lengths[:, 0]) | (lengths[:, 0] == 0)]):
        raise LookalikeError(f"{len(broken)} embeddings are zero, NaN or infinite, first in row {broken[0]}.")
    numbered = (kind or Classes()).from_codes(codes, [str(name) for name in names])
    return Embedded.of(vectors / lengths, numbered, group_numbers[rows]), numbered.names
