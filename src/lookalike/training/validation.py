"""The metrics by which training is steered."""

import numpy as np

from lookalike.data.labels import Labels
from lookalike.metrics.retrieval import Embedded
from lookalike.metrics.scoring import summarise
from lookalike.metrics.summary import Summary

_RECORDED = ("recall_at_1", "balanced_recall_at_1", "map_at_r", "nmi")


def recorded(summary: Summary, weights: np.ndarray | None = None) -> dict[str, float]:
    means = summary.means(weights)
    return {name: means[name] for name in (*_RECORDED, *summary.kind.relevance_metrics)}


def score_name(metrics: dict[str, float]) -> str:
    return "nDCG@10" if "ndcg_at_10" in metrics else "the mean of R@1, balanced R@1 and NMI"


def deciding(metrics: dict[str, float]) -> tuple[str, ...]:
    """Of the `recorded` ones. For classes, any single one is too noisy on a validation split of common size."""
    return ("ndcg_at_10",) if "ndcg_at_10" in metrics else ("recall_at_1", "balanced_recall_at_1", "nmi")


def validation_score(metrics: dict[str, float]) -> float:
    """One number to choose by."""
    return sum(metrics[name] for name in deciding(metrics)) / len(deciding(metrics))


def validate(
    subspaces: list[np.ndarray],
    labels: Labels,
    groups: np.ndarray,
    weightings: list[list[float]],
    counted: np.ndarray | None = None,
) -> tuple[dict[str, float], list[float]]:
    """The metrics of the `counted` queries, by default all, under the best of the weightings; and that weighting."""
    results = []
    for weights in weightings:
        vectors = np.hstack([weight**0.5 * part for weight, part in zip(weights, subspaces, strict=True)])
        results.append((recorded(summarise(Embedded.of(vectors, labels, groups)), counted), weights))
    return max(results, key=lambda result: validation_score(result[0]))
