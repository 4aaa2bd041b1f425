"""How good predictions are: their accuracy, their ranking of cases, their calibration, and their differentials."""

from collections.abc import Sequence

import numpy as np

from lookalike.metrics.summary import Metrics

_BINS = 10


def answer_metrics(
    probabilities: np.ndarray,
    predicted: Sequence[str | None],
    differential: Sequence[Sequence[str]] | None,
    labels: np.ndarray,
    classes: list[str],
) -> Metrics:
    """`probabilities` (N, C) are in the order of `classes`. An image with no prediction counts as wrong."""
    from sklearn.metrics import roc_auc_score

    right = np.array([own == label for own, label in zip(predicted, labels, strict=True)])
    per_class: dict[str, Metrics] = {}
    for name in np.unique(labels).tolist():
        own = labels == name
        per_class[name] = {"sensitivity": float(right[own].mean())}
        if name in classes and not own.all():
            per_class[name]["auroc"] = float(roc_auc_score(own, probabilities[:, classes.index(name)]))
    areas = [own["auroc"] for own in per_class.values() if "auroc" in own]
    metrics: Metrics = {
        "accuracy": float(right.mean()),
        "balanced_accuracy": float(np.mean([own["sensitivity"] for own in per_class.values()])),
        **({"auroc": float(np.mean(areas))} if areas else {}),
        "calibration_error": calibration_error(probabilities.max(axis=1), right),
    }
    if differential is not None:
        covered = np.array([label in own for own, label in zip(differential, labels, strict=True)])
        metrics["differential_size"] = float(np.mean([len(own) for own in differential]))
        metrics["differential_coverage"] = float(covered.mean())
        for name, of_class in per_class.items():
            of_class["coverage"] = float(covered[labels == name].mean())
    return metrics | {"answers_per_class": per_class}


def calibration_error(confidence: np.ndarray, right: np.ndarray) -> float:
    """The mean gap between confidence and accuracy, within ten equal bins of the confidence."""
    bins = np.minimum((confidence * _BINS).astype(int), _BINS - 1)
    return float(np.abs(np.bincount(bins, confidence - right)).sum() / len(bins))
