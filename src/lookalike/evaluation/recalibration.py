"""Recalibrating a run's predictor to a labelled sample of other data, and measuring what that changes."""

from dataclasses import dataclass, replace

import numpy as np

from lookalike.config.options import DEFAULT_LEVEL
from lookalike.config.settings import Config
from lookalike.console import note, warn
from lookalike.data.dataset import Case, Dataset
from lookalike.errors import LookalikeError, counted, some_of
from lookalike.evaluation.other_data import unseen_data
from lookalike.evaluation.run_evaluation import OTHER
from lookalike.evaluation.run_predictor import RunPredictor, paired_with_truth
from lookalike.evaluation.seen_cases import CALIBRATION
from lookalike.inference.encoder import Encoder
from lookalike.metrics.intervals import Metrics
from lookalike.metrics.operating_points import Goal, OperatingPoint
from lookalike.metrics.predictions import Answers, answers_of
from lookalike.prediction.predictor import Examples, Predictor
from lookalike.prediction.recalibration import recalibrated
from lookalike.storage.cache import Cache
from lookalike.storage.run_folder import RunFolder

_FEWEST_GROUPS = 10


@dataclass(frozen=True)
class Recalibration:
    predictor: Predictor
    sample: list[Case]
    """The cases that the predictor was recalibrated to, in the split `CALIBRATION`."""
    metrics: Metrics


def recalibrate_to(
    run: RunFolder, config: Config, encoder: Encoder, given: Dataset, goal: Goal | None, cache: Cache
) -> Recalibration:
    """Recalibrate the run's predictor to those of the `given` images that played no part in making the model.

    A `goal` replaces that of the predictor's operating point.
    """
    classes, before = encoder.description.classes, RunPredictor(run, encoder, cache.folder).completed()
    data = unseen_data(run, config, encoder, given, None, cache)
    dataset, rows = data.dataset, data.dataset.rows(OTHER)[~data.leaked]
    if leaked := int(data.leaked.sum()):
        note(f"Leaving out {counted(leaked, 'image')} of patients whom the run has seen.")
    _check_size(dataset, rows)
    encoded, kind = encoder.encode_rows(data.images, rows, cache), dataset.kind
    answer = before.answer(encoded, classes, DEFAULT_LEVEL, kind)
    answers = paired_with_truth(answer, dataset, rows)
    rows, encoded, answers = rows[answers.is_known], encoded[answers.is_known], answers[answers.is_known]
    _check_size(dataset, rows)
    if encoded.parts is not None and not encoder.description.cases.whole:
        raise LookalikeError(
            "The model learned single images, so it must be recalibrated to labelled single images, and not to cases "
            "of many frames. Pass --case none, or export the frames with their labels."
        )
    _check_classes(answers, answer.classes)
    truth = kind.numbered(dataset.labels()[rows].tolist(), answers.names[: len(classes)])
    after, outputs = recalibrated(before, Examples(encoded, truth.truths(len(classes)), answers.groups), kind)
    results, point = after.held_out, before.operating_point
    assert results
    if goal:
        answers, point = replace(answers, decisions=None), OperatingPoint.choose(goal, results, answer.classes, kind)
    elif point:
        point = point.chosen_on(results, point.positive, classes, kind)
    after = replace(after, operating_point=point)
    held_out = answers_of(kind, outputs, results.unfamiliar, None, truth, answers.groups)
    metrics = {
        "images": len(rows),
        "groups": len(np.unique(answers.groups)),
        "label_kind": kind.name,
        "before": answers.metrics(),
        "after": held_out.metrics() | after.held_out_operating_point(classes, kind),
    }
    return Recalibration(after, [replace(dataset.cases[row], split=CALIBRATION) for row in rows], metrics)


def _check_classes(answers: Answers, classes: list[str]) -> None:
    """Refuse a sample that has only one of the model's `classes`, and warn of classes that the sample lacks."""
    if classes and not answers.rankings:
        raise LookalikeError(
            f"The sample needs images with and without at least one of {some_of(classes)}. Give a random sample of "
            "the images that the model will see, and check --label."
        )
    if absent := [name for number, name in enumerate(classes) if not answers.sides(number)[0].any()]:
        warn(
            f"The sample has no {some_of(absent)}, so the new run takes these to be rare, and never rules them out. "
            "Add images of them if they do occur."
        )


def _check_size(dataset: Dataset, rows: np.ndarray) -> None:
    if (count := len(np.unique(dataset.groups()[rows]))) < _FEWEST_GROUPS:
        raise LookalikeError(
            f"A recalibration needs labelled images of at least {_FEWEST_GROUPS} new patients or groups with classes "
            f"that the model knows, and these data have {count}. Label more images: 100 patients are a good start."
        )
