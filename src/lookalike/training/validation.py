"""The metrics by which training is steered."""

import numpy as np

from lookalike.metrics.retrieval import Embedded
from lookalike.metrics.scoring import summarise

RECORDED = ("recall_at_1", "balanced_recall_at_1", "map_at_r", "nmi")
_DECIDING = ("recall_at_1", "balanced_recall_at_1", "nmi")


def validation_score(metrics: dict[str, float]) -> float:
    """One number to choose by. Any single metric is too noisy on a validation split of common size."""
    return sum(metrics[name] for name in _DECIDING) / len(_DECIDING)


def validate(
    subspaces: list[np.ndarray],
    labels: np.ndarray,
    groups: np.ndarray,
    weightings: list[list[float]],
    counted: np.ndarray | None = None,
) -> tuple[dict[str, float], list[float]]:
    """The metrics of the `counted` queries, by default all, under the best of the weightings; and that weighting."""
    results = []
    for weights in weightings:
        vectors = np.hstack([weight**0.5 * part for weight, part in zip(weights, subspaces, strict=True)])
        means = summarise(Embedded(vectors, labels, groups)).means(counted)
        results.append(({name: means[name] for name in RECORDED}, weights))
    return max(results, key=lambda result: validation_score(result[0]))
