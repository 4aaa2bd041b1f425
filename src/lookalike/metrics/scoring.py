"""Scoring a set of embeddings against itself."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from lookalike.data.dataset import group_codes
from lookalike.errors import LookalikeError
from lookalike.metrics.clustering import kmeans
from lookalike.metrics.retrieval import Embedded, retrieve
from lookalike.metrics.spectrum import spectral_decay
from lookalike.metrics.summary import Metrics, Summary


def score(vectors: Any, labels: Iterable[Any], groups: Iterable[Any] | None = None) -> Metrics:
    """Search every vector against the others by cosine similarity, and return the metrics.

    Args:
        vectors: (N, D) embeddings from any model, of any length: whatever NumPy can turn into an array.
        labels: Each row's class, as a name or a number.
        groups: Each row's patient or lesion. A query never retrieves its own group. By default every row is a group
            of its own.

    Returns:
        Fractions such as `recall_at_1`, `map_at_r` and `nmi`, with their 95% `intervals` and `per_class` values.
    """
    embedded, class_names = checked_embeddings(vectors, labels, groups)
    return metrics_of(summarise(embedded), embedded, class_names)


def metrics_of(summary: Summary, embedded: Embedded, class_names: Sequence[str]) -> Metrics:
    return summary.metrics(class_names) | {"spectral_decay": spectral_decay(embedded.vectors)}


def summarise(embedded: Embedded) -> Summary:
    retrieval = retrieve(embedded, embedded)
    if not retrieval.scored.any():
        raise LookalikeError("No image has a classmate outside its own group, so there is nothing to score.")
    return Summary(embedded, retrieval, kmeans(embedded.vectors, len(np.unique(embedded.labels))))


def checked_embeddings(vectors: Any, labels: Iterable[Any], groups: Iterable[Any] | None) -> tuple[Embedded, list[str]]:
    """Unit vectors with numbered classes and groups, and the class names."""
    try:
        vectors = np.asarray(vectors, dtype=np.float32)
    except (TypeError, ValueError) as error:
        raise LookalikeError(f"The embeddings are not an array of numbers: {error}.") from error
    names, codes = np.unique(_as_list(labels), return_inverse=True)
    group_numbers = np.arange(len(codes)) if groups is None else group_codes(_as_list(groups))
    if vectors.ndim != 2 or codes.ndim != 1 or not len(vectors) == len(codes) == len(group_numbers):
        raise LookalikeError(
            f"Embeddings of shape {vectors.shape} do not fit {len(codes)} labels and {len(group_numbers)} groups. "
            "Give one row, one label and one group per image."
        )
    if len(names) < 2:
        raise LookalikeError("Scoring needs at least two classes: with only one class, every answer is right.")
    lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
    if len(broken := np.flatnonzero(~np.isfinite(lengths) | (lengths == 0))):
        raise LookalikeError(f"{len(broken)} embeddings are zero, NaN or infinite, first in row {broken[0]}.")
    return Embedded(vectors / lengths, codes, group_numbers), [str(name) for name in names]


def _as_list(values: Any) -> list[Any]:
    # The elements of a tensor hash by identity, so that equal groups would not match.
    return values.tolist() if hasattr(values, "tolist") else list(values)
