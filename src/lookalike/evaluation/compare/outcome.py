"""What one system makes of one split's queries."""

from dataclasses import dataclass, field, replace

import numpy as np

from lookalike.data.cache.images import decode_dataset
from lookalike.data.dataset import Dataset
from lookalike.evaluation.run_predictor import beside_truth, fit_predictor
from lookalike.inference.description import MOST_CLASSES_TO_PREDICT
from lookalike.inference.encoder import Encoder
from lookalike.metrics.answers import Answers
from lookalike.metrics.retrieval import Embedded
from lookalike.planning.config import Config
from lookalike.planning.options import DEFAULT_LEVEL, Split
from lookalike.storage.cache import Cache


@dataclass(frozen=True)
class Outcome:
    embedded: Embedded
    answers: Answers | None
    seed: int | None = None
    costs: dict[str, float] = field(default_factory=dict)

    def among(self, rows: np.ndarray) -> "Outcome":
        return replace(self, embedded=self.embedded[rows], answers=self.answers and self.answers[rows])


def outcome_of(encoder: Encoder, config: Config, dataset: Dataset, on: Split, cache: Cache) -> Outcome:
    """Plain classes have answers only in a fold, since those take a pass over the training images."""
    images, rows, classes = decode_dataset(dataset, encoder.views, cache), dataset.rows(on), dataset.classes("train")
    encoded, labels = encoder.encode_rows(images, rows, cache), dataset.numbered()
    embedded = Embedded.of(encoded.vectors, labels[rows], dataset.groups()[rows], dataset.has_groups)
    is_predicted = config.data.test_fold or "auroc" in dataset.kind.comparison_metrics
    if not is_predicted or len(dataset.classes()) > MOST_CLASSES_TO_PREDICT:
        return Outcome(embedded, None)
    predictor = fit_predictor(encoder, classes, dataset, images, config.budget.refit, cache)
    answers = beside_truth(predictor.answer(encoded, classes, DEFAULT_LEVEL, dataset.kind), dataset, rows)
    return Outcome(embedded, replace(answers, differential=None))
