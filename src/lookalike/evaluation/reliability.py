"""Saying, wherever a model predicts, that it was no better than a constant answer."""

import numpy as np

from lookalike.metrics.trivial import useless_predictions
from lookalike.prediction.predictor import Predictor
from lookalike.storage.run_folder import RunFolder
from lookalike.storage.versions import read_json

_OPENING = "Do not rely on these predictions."


def useless_model_notes(run: RunFolder, predictor: Predictor) -> list[str]:
    """The verdict of the run's report. A model that has no report is judged by its validation images."""
    if run.metrics.exists():
        return [
            f"{_OPENING} The run's report says: {text}"
            for text in useless_predictions(read_json(run.metrics, "metrics"))
        ]
    classes = np.unique(predictor.score_labels)
    if (predictor.base_rates is None and len(classes) < max(2, predictor.probe.shape[1])) or not len(classes):
        return []  # The baseline below holds only for a mean over all classes.
    # With every class counted equally, any constant answer gives the true class 1 / C on average.
    baseline = 1 / len(classes) if predictor.base_rates is None else predictor.base_rates[classes].mean()
    scores = [predictor.scores[predictor.score_labels == label] for label in classes]
    mean = np.mean([of_class.mean() for of_class in scores])
    error = np.sqrt(sum(of_class.var() / len(of_class) for of_class in scores)) / len(classes)
    if mean - 1.96 * error > baseline + 1e-6:
        return []
    return [
        f"{_OPENING} The {predictor.validation_images:,} validation images do not show that they are better than a "
        f"constant answer: the true class gets {mean:.0%} on average, against {baseline:.0%}."
    ]
