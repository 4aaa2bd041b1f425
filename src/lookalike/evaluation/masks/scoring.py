"""Scoring masks against true ones, at each image's own size."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from lookalike.console import progress_bar
from lookalike.data.dataset import Dataset
from lookalike.metrics.intervals import Metrics
from lookalike.metrics.overlap import dice, overlap_metrics
from lookalike.segment.frames import at_size
from lookalike.segment.ground_truth import GroundTruth
from lookalike.segment.simple import SIMPLE_RULE_NAMES, SimpleRules

RULE_TITLES = SIMPLE_RULE_NAMES | {"empty": "Empty masks"}
Predict = Callable[[Sequence[Image.Image], Sequence[str]], np.ndarray]
"""From images and their class names to values (B, h, w)."""


@dataclass(frozen=True)
class Scores:
    rows: np.ndarray
    has_object: np.ndarray
    dices: dict[str, np.ndarray]
    """Of the "model", and of each simple rule."""

    def among(self, chosen: np.ndarray) -> "Scores":
        dices = {name: values[chosen] for name, values in self.dices.items()}
        return Scores(self.rows[chosen], self.has_object[chosen], dices)

    def rule_metrics(self, dataset: Dataset) -> dict[str, Metrics]:
        """Those of each simple rule. Empty masks are a rule too if some true masks are empty, and else score 0."""
        scores = self
        if not self.has_object.all():
            scores = replace(self, dices=self.dices | {"empty": (~self.has_object).astype(float)})
        return {name: scores.metrics(name, dataset) for name in scores.dices if name != "model"}

    def metrics(self, name: str, dataset: Dataset) -> Metrics:
        dices, groups, labels = self.dices[name], dataset.groups()[self.rows], dataset.labels()[self.rows]

        def of(chosen: np.ndarray) -> Metrics | None:
            return overlap_metrics(dices[chosen], groups[chosen]) if chosen.any() else None

        metrics = overlap_metrics(dices, groups) | {"with_object": of(self.has_object)}
        if name == "model":
            metrics["per_class"] = {label: of(labels == label) for label in np.unique(labels).tolist() if label}
        return metrics


def score_masks(
    truths: GroundTruth, rows: Sequence[int], predict: Predict, threshold: float, rules: SimpleRules | None = None
) -> Scores:
    scored, has_object, results = [], [], []
    with progress_bar("Scoring masks", len(rows)) as advance:
        for batch in truths.batches(rows):
            labels = [truths.dataset.cases[row].label for row, _ in batch]
            for (row, picture), values in zip(batch, predict([one.reduced for _, one in batch], labels), strict=True):
                if (truth := truths.mask(picture)) is not None:
                    found = {"model": at_size(values, truth.shape) > threshold}
                    found |= rules.masks(picture.reduced, truth.shape) if rules else {}
                    results.append({name: dice(mask, truth) for name, mask in found.items()})
                    scored.append(row)
                    has_object.append(truth.any())
            advance(len(batch))
    dices = {name: np.array([one[name] for one in results]) for name in (results[0] if results else ())}
    return Scores(np.array(scored, int), np.array(has_object, bool), dices)
