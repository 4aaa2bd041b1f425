"""The warning that accompanies predictions if the model did no better than always giving the same answer."""

from functools import singledispatch

import numpy as np

from lookalike.metrics.intervals import clustered_variance
from lookalike.metrics.trivial import useless_predictions
from lookalike.prediction.predictor import Predictor
from lookalike.prediction.regressor import Regressor
from lookalike.storage.run_folder import RunFolder
from lookalike.storage.versions import read_json

_OPENING = "Do not rely on these predictions."


def useless_model_notes(run: RunFolder, predictor: Predictor) -> list[str]:
    """Return a warning if the model is no better than a constant prediction, and otherwise an empty list.

    The verdict comes from the run's stored metrics. A shared copy carries the verdict of its run, and any other model
    without metrics is judged on its validation images.
    """
    if run.marker.exists() and (manifest := run.read_manifest()).is_shared_copy:
        return list(manifest.warnings)
    if run.metrics.exists():
        return [
            f"{_OPENING} The run's report says: {text}"
            for text in useless_predictions(read_json(run.metrics, "metrics"))
        ]
    return _validation_notes(predictor)


@singledispatch
def _validation_notes(predictor: Predictor) -> list[str]:
    classes = np.unique(predictor.score_labels)
    if (predictor.base_rates is None and len(classes) < max(2, predictor.probe.shape[1])) or not len(classes):
        # The baseline below is valid only if every class has validation images.
        return []
    # With every class counted equally, a constant prediction gives the true class a mean probability of 1 / C.
    baseline = 1 / len(classes) if predictor.base_rates is None else predictor.base_rates[classes].mean()
    scores = [predictor.scores[predictor.score_labels == label] for label in classes]
    mean = np.mean([of_class.mean() for of_class in scores])
    error = np.sqrt(sum(of_class.var() / len(of_class) for of_class in scores)) / len(classes)
    if mean - 1.96 * error > baseline + 1e-6:
        return []
    return [
        f"{_OPENING} The {predictor.validation_images:,} validation images do not show that they are better than "
        f"a constant prediction. The model gives the true class a probability of {mean:.0%} on average, against "
        f"{baseline:.0%} for a constant prediction."
    ]


@_validation_notes.register
def _of_numbers(predictor: Regressor) -> list[str]:
    if not len(errors := -predictor.scores):
        return []
    assert predictor.score_groups is not None
    mean, baseline = errors.mean(), predictor.median_error[0]
    standard_error = clustered_variance((errors - mean) / len(errors), predictor.score_groups) ** 0.5
    if mean + 1.96 * standard_error < baseline:
        return []
    return [
        f"{_OPENING} The {predictor.validation_images:,} validation images do not show that they are better than "
        f"always answering the median. The mean error is {mean:.4g}, against {baseline:.4g} for the median."
    ]
