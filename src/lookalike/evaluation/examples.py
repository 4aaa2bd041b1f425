"""Choosing example images of each class for a report, and mapping their evidence for that class."""

from dataclasses import dataclass

import numpy as np

from lookalike.data.views import Box
from lookalike.evaluation.run_evaluation import Evaluation
from lookalike.metrics.predictions import NO_ANSWER
from lookalike.prediction.answer import Answering
from lookalike.prediction.evidence import evidence_of

_MOST_CLASSES, _MOST_EXAMPLES, _MOST_OF_A_CLASS = 16, 16, 4


@dataclass(frozen=True)
class ClassExample:
    """An image that has a class or finding, with its probability of that class and the map of its evidence."""

    row: int
    name: str
    """The class, as the evaluated data spell it."""
    probability: float
    map: np.ndarray
    box: Box


def class_examples(evaluation: Evaluation, predictor: Answering) -> list[ClassExample]:
    """Return a few queries of each of the commonest classes, drawn at random whether or not they are predicted right.

    The result is empty for a model that predicts no classes, and for cases of many images.
    """
    answers, encoder = evaluation.answers, evaluation.encoder
    if not answers or not answers.kind.predicts_classes or evaluation.images.has_cases:
        return []
    classes, rng = encoder.description.classes, np.random.default_rng(0)
    is_familiar = answers.predicted != NO_ANSWER
    members = [evaluation.rows[answers.sides(number)[0] & is_familiar] for number in range(len(classes))]
    commonest = np.argsort([-len(rows) for rows in members], kind="stable")[:_MOST_CLASSES]
    shown, examples = sorted(number for number in commonest if len(members[number])), []
    for number in shown:
        for row in rng.permutation(members[number])[: min(_MOST_OF_A_CLASS, _MOST_EXAMPLES // len(shown))].tolist():
            evidence = evidence_of(encoder, predictor, evaluation.images[row]).of_classes([classes[number]])
            if not evidence.unfamiliar:
                probability = float(evidence.probabilities[0])
                examples.append(ClassExample(row, answers.names[number], probability, evidence.maps[0], evidence.box))
    return examples
