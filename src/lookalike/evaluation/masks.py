"""Scoring a segmenter's masks against true masks, beside simple rules that need no training."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from lookalike.console import progress_bar, warn
from lookalike.data.dataset import Dataset
from lookalike.data.leaks import leak_warning
from lookalike.data.views import Views, read_pictures
from lookalike.io.masks import Masks, at_size
from lookalike.metrics.intervals import Metrics
from lookalike.metrics.overlap import dice, dice_by_threshold, overlap_metrics
from lookalike.metrics.trivial import trivial_masks
from lookalike.segment.proxies import GroundTruth, MapSource, proxy_masks
from lookalike.segment.segmenter import Segmenter
from lookalike.segment.simple import SIMPLE_RULE_NAMES, SimpleRules
from lookalike.segment.unet import resized
from lookalike.storage.manifest import numbered

RULE_TITLES = SIMPLE_RULE_NAMES | {"empty": "Empty masks"}
Predict = Callable[[Sequence[Image.Image], Sequence[str]], np.ndarray]
"""A function that takes B images and their class names, and returns maps (B, h, w) that are thresholded into masks."""

_RANDOM_EXAMPLES, _WORST_EXAMPLES, _IMAGES_FOR_A_CURVE = 6, 4, 200


@dataclass(frozen=True)
class Scores:
    """The Dice score of each scored image, with its row in the data set and whether its true mask shows an object."""

    rows: np.ndarray
    has_object: np.ndarray
    dices: dict[str, np.ndarray]
    """The Dice score of each image (N,), under the key "model" and under the name of each simple rule."""

    def among(self, chosen: np.ndarray) -> "Scores":
        """Return the scores of the chosen images only."""
        dices = {name: values[chosen] for name, values in self.dices.items()}
        return Scores(self.rows[chosen], self.has_object[chosen], dices)

    def rule_metrics(self, dataset: Dataset) -> dict[str, Metrics]:
        """Return the metrics of each simple rule.

        Predicting an empty mask counts as a rule only if some true masks are empty, since it would otherwise score 0.
        """
        scores = self
        if not self.has_object.all():
            scores = replace(self, dices=self.dices | {"empty": (~self.has_object).astype(float)})
        return {name: scores.metrics(name, dataset) for name in scores.dices if name != "model"}

    def metrics(self, name: str, dataset: Dataset) -> Metrics:
        """Return the mean Dice and IoU of the model or rule `name`: overall, and for the images that show an object.

        The model's metrics are also given for each class.
        """
        dices, groups, labels = self.dices[name], dataset.groups()[self.rows], dataset.labels()[self.rows]

        def subset_metrics(chosen: np.ndarray) -> Metrics | None:
            return overlap_metrics(dices[chosen], groups[chosen]) if chosen.any() else None

        metrics = overlap_metrics(dices, groups) | {"with_object": subset_metrics(self.has_object)}
        if name == "model":
            metrics["per_class"] = {
                label: subset_metrics(labels == label) for label in np.unique(labels).tolist() if label
            }
        return metrics


def score_masks(
    truths: GroundTruth, rows: Sequence[int], predict: Predict, threshold: float, rules: SimpleRules | None = None
) -> Scores:
    """Score the thresholded maps of `predict`, and any simple `rules`, against the true masks of these rows.

    Each image is scored at the size of its true mask. An image without a usable true mask is skipped.
    """
    scored, has_object, results = [], [], []
    with progress_bar("Scoring masks", len(rows)) as advance:
        for batch in truths.batches(rows):
            labels = [truths.dataset.cases[row].label for row, _ in batch]
            for (row, picture), values in zip(
                batch, predict([picture.reduced for _, picture in batch], labels), strict=True
            ):
                if (truth := truths.mask(picture)) is not None:
                    masks = {"model": at_size(values, truth.shape) > threshold}
                    masks |= rules.masks(picture.reduced, truth.shape) if rules else {}
                    results.append({name: dice(mask, truth) for name, mask in masks.items()})
                    scored.append(row)
                    has_object.append(truth.any())
            advance(len(batch))
    dices = {name: np.array([result[name] for result in results]) for name in (results[0] if results else ())}
    return Scores(np.array(scored, int), np.array(has_object, bool), dices)


@dataclass(frozen=True)
class Example:
    """One image to show in the report, with its map and its masks. All arrays have the size of the image."""

    label: str
    image: Image.Image
    map: np.ndarray
    proxy: np.ndarray
    prediction: np.ndarray
    truth: np.ndarray | None
    dice: float | None


def _metrics_of(scores: Scores, dataset: Dataset) -> Metrics:
    if not len(scores.rows):
        return {"images": 0}
    return scores.metrics("model", dataset) | {"simple": scores.rule_metrics(dataset)}


class Assessment:
    """A segmenter's metrics and example images on some rows of a data set.

    Without true masks nothing is scored, and the metrics only describe the segmenter's training.
    """

    def __init__(
        self,
        segmenter: Segmenter,
        dataset: Dataset,
        masks: Masks | None,
        rows: np.ndarray,
        split: str,
        leaked_rows: np.ndarray,
    ) -> None:
        """Score the segmenter on `rows`.

        The top-level metrics leave out the `leaked_rows`, and the metrics under `with_leaks` include them.
        """
        self._segmenter, self._dataset, self._masks, self._rows = segmenter, dataset, masks, rows
        self._dices: dict[int, float] = {}
        description = segmenter.description
        self.metrics: Metrics = {"split": split, "training": description.record.model_dump(exclude={"curve"})}
        alarms = []
        if masks:
            truths, rules = GroundTruth(dataset, masks, segmenter.views), description.simple_rules
            scores = score_masks(
                truths, truths.listed(rows), lambda batch, _: segmenter.probabilities(batch), segmenter.threshold, rules
            )
            truths.tell_unusable(len(scores.rows), "images")
            leaked = np.isin(scores.rows, leaked_rows)
            clean = scores.among(~leaked)
            self._rows = clean.rows if len(clean.rows) else scores.rows
            self._dices = dict(zip(clean.rows.tolist(), clean.dices["model"].tolist(), strict=True))
            self.metrics |= _metrics_of(clean, dataset) | {
                "simple_rules": rules.model_dump(),
                "unusable_masks": numbered(truths.unusable, "no usable mask"),
                "leaked_queries": int(leaked.sum()),
            }
            alarms = trivial_masks(self.metrics, self.metrics.get("simple", {}))
            if leaked.any():
                self.metrics["with_leaks"] = _metrics_of(scores, dataset)
                alarms.append(leak_warning(int(leaked.sum()), len(clean.rows), split))
        for alarm in alarms:
            warn(alarm)
        self.metrics["warnings"] = alarms

    def illustrations(self, source: MapSource, views: Views) -> tuple[dict[str, list[Example]], list[float] | None]:
        """Return the examples to show (random and worst), and the mean Dice of the maps at each threshold.

        `views` belongs to the run's model, which makes the maps.
        """
        shuffled = np.random.default_rng(0).permutation(self._rows)
        labels = self._dataset.labels()[shuffled]
        firsts = shuffled[np.sort(np.unique(labels, return_index=True)[1])]
        drawn = list(dict.fromkeys([*firsts.tolist(), *shuffled[:_RANDOM_EXAMPLES].tolist()]))[:_RANDOM_EXAMPLES]
        worst = sorted(self._dices, key=self._dices.__getitem__)[:_WORST_EXAMPLES]
        examples = {"drawn": self._examples(drawn, source, views), "worst": self._examples(worst, source, views)}

        curve = self._segmenter.description.record.curve
        if curve is None and self._masks:
            rows = shuffled[labels != self._segmenter.description.settings.background_class][:_IMAGES_FOR_A_CURVE]
            curve_examples = self._examples(rows.tolist(), source, views)
            curves = [
                dice_by_threshold(example.map, example.truth) for example in curve_examples if example.truth is not None
            ]
            curve = np.mean(curves, axis=0).tolist() if curves else None
        return examples, curve

    def _examples(self, rows: list[int], source: MapSource, views: Views) -> list[Example]:
        segmenter, examples = self._segmenter, []
        settings, record = segmenter.description.settings, segmenter.description.record
        cases = {self._dataset.cases[row].path: (row, self._dataset.cases[row].label) for row in rows}
        for batch in read_pictures(views, list(cases), None):
            images, labels = [picture.reduced for picture in batch], [cases[picture.path][1] for picture in batch]
            results = zip(batch, labels, source(images, labels), segmenter.probabilities(images), strict=True)
            for picture, label, small_map, probability in results:
                size = picture.reduced.size[::-1]
                full_map = resized(small_map[None], size)[0]
                has_object = label != settings.background_class
                proxy = proxy_masks(full_map, record.threshold, settings.uncertain) * has_object
                truth = at_size(self._masks.read(picture.path, picture.size), size) > 0.5 if self._masks else None
                prediction = at_size(probability, size) > segmenter.threshold
                image_dice = self._dices.get(cases[picture.path][0])
                examples.append(
                    Example(label, picture.reduced, full_map.numpy(), proxy.numpy(), prediction, truth, image_dice)
                )
        return examples
