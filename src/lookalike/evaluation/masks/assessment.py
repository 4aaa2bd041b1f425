"""A segmenter's metrics and examples, as training and evaluation both give them."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from lookalike.console import warn
from lookalike.data.batches import read_pictures
from lookalike.data.checks.leaks import leak_warning
from lookalike.data.dataset import Dataset
from lookalike.data.images.masks import Masks
from lookalike.data.views import Views
from lookalike.evaluation.masks.scoring import Scores, score_masks
from lookalike.metrics.intervals import Metrics
from lookalike.metrics.overlap import dice_by_threshold
from lookalike.metrics.trivial import trivial_masks
from lookalike.segment.frames import at_size, resized
from lookalike.segment.ground_truth import GroundTruth
from lookalike.segment.proxies import MapSource, proxy_masks
from lookalike.segment.segmenter import Segmenter
from lookalike.storage.reasons import numbered

_RANDOM_EXAMPLES, _WORST_EXAMPLES, _IMAGES_FOR_A_CURVE = 6, 4, 200


@dataclass(frozen=True)
class Example:
    """The arrays have the image's size."""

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
    """A segmenter's metrics on some images or, without masks, only its record and examples."""

    def __init__(
        self,
        segmenter: Segmenter,
        dataset: Dataset,
        masks: Masks | None,
        rows: np.ndarray,
        split: str,
        leaked_rows: np.ndarray,
    ) -> None:
        """The metrics leave out the `leaked_rows` of the data set, and `with_leaks` has those of all `rows`."""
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
        """Examples, and the maps' Dice at each threshold. `views` is that of the run's model, which makes the maps."""
        shuffled = np.random.default_rng(0).permutation(self._rows)
        labels = self._dataset.labels()[shuffled]
        firsts = shuffled[np.sort(np.unique(labels, return_index=True)[1])]
        drawn = list(dict.fromkeys([*firsts.tolist(), *shuffled[:_RANDOM_EXAMPLES].tolist()]))[:_RANDOM_EXAMPLES]
        worst = sorted(self._dices, key=self._dices.__getitem__)[:_WORST_EXAMPLES]
        examples = {"drawn": self._examples(drawn, source, views), "worst": self._examples(worst, source, views)}

        curve = self._segmenter.description.record.curve
        if curve is None and self._masks:
            rows = shuffled[labels != self._segmenter.description.settings.background_class][:_IMAGES_FOR_A_CURVE]
            seen = self._examples(rows.tolist(), source, views)
            curves = [dice_by_threshold(one.map, one.truth) for one in seen if one.truth is not None]
            curve = np.mean(curves, axis=0).tolist() if curves else None
        return examples, curve

    def _examples(self, rows: list[int], source: MapSource, views: Views) -> list[Example]:
        segmenter, examples = self._segmenter, []
        settings, record = segmenter.description.settings, segmenter.description.record
        cases = {self._dataset.cases[row].path: (row, self._dataset.cases[row].label) for row in rows}
        for batch in read_pictures(views, list(cases), None):
            images, labels = [one.reduced for one in batch], [cases[one.path][1] for one in batch]
            found = zip(batch, labels, source(images, labels), segmenter.probabilities(images), strict=True)
            for picture, label, small_map, probability in found:
                size = picture.reduced.size[::-1]
                own_map = resized(small_map[None], size)[0]
                has_object = label != settings.background_class
                proxy = proxy_masks(own_map, record.threshold, settings.uncertain) * has_object
                truth = at_size(self._masks.read(picture.path, picture.size), size) > 0.5 if self._masks else None
                prediction = at_size(probability, size) > segmenter.threshold
                own_dice = self._dices.get(cases[picture.path][0])
                examples.append(
                    Example(label, picture.reduced, own_map.numpy(), proxy.numpy(), prediction, truth, own_dice)
                )
        return examples
