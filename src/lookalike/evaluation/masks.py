"""Scoring a segmenter's masks against true masks, beside simple rules that need no training."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
from PIL import Image

from lookalike.cache.images import ImageCache
from lookalike.cache.records import evenly_spaced
from lookalike.console import progress_bar, warn
from lookalike.data.dataset import Dataset
from lookalike.data.leaks import leak_warning
from lookalike.errors import LookalikeError
from lookalike.io.masks import at_size
from lookalike.io.reader import UnreadableImage
from lookalike.io.structures import Structure, masks_of
from lookalike.metrics.intervals import Metrics
from lookalike.metrics.overlap import dice_of, mean_over_structures, overlap, overlap_metrics
from lookalike.metrics.trivial import trivial_masks
from lookalike.segment.proxies import MapSource, dice_curve, proxy_masks
from lookalike.segment.segmenter import Segmenter
from lookalike.segment.simple import SIMPLE_RULE_NAMES, SimpleRules
from lookalike.segment.slices import cached_slices, is_blank
from lookalike.segment.truths import BATCH, GroundTruth, Outlined, TrueMasks, read_masks
from lookalike.segment.unet import per_structure, resized
from lookalike.storage.manifest import numbered

RULE_TITLES = SIMPLE_RULE_NAMES | {"empty": "Empty masks"}
Predict = Callable[[Sequence[Image.Image], Sequence[str]], np.ndarray]
"""A function that takes B images and their class names, and returns maps (B, h, w) or (B, K, h, w)."""
ToMasks = Callable[[np.ndarray, Sequence[int]], np.ndarray]
"""A function that turns one image's maps (K, h, w) into boolean masks with the given height and width."""

_RANDOM_EXAMPLES, _WORST_EXAMPLES, _IMAGES_FOR_A_CURVE, _SLICES_FOR_AN_EXAMPLE = 6, 4, 200, 12


@dataclass(frozen=True)
class Scores:
    """The Dice scores of each scored image or volume, with its row in the data set."""

    rows: np.ndarray
    has_structure: np.ndarray
    """Whether each true mask shows each structure, as (N, K)."""
    dices: dict[str, np.ndarray]
    """The Dice scores (N, K), under the key "model" and under the name of each simple rule. A score is NaN if the
    structure is in neither mask."""

    @property
    def has_object(self) -> np.ndarray:
        return np.asarray(self.has_structure.any(axis=1))

    def among(self, chosen: np.ndarray) -> "Scores":
        """Return the scores of the chosen images only."""
        dices = {name: values[chosen] for name, values in self.dices.items()}
        return Scores(self.rows[chosen], self.has_structure[chosen], dices)

    def rule_metrics(self, dataset: Dataset) -> dict[str, Metrics]:
        """Return the metrics of each simple rule.

        Predicting an empty mask counts as a rule only if some true masks are empty, since it would otherwise score 0.
        """
        scores = self
        if not self.has_object.all():
            scores = replace(self, dices=self.dices | {"empty": np.where(self.has_structure, 0, np.nan)})
        return {name: scores.metrics(name, dataset) for name in scores.dices if name != "model"}

    def metrics(self, name: str, dataset: Dataset, structures: Sequence[Structure] = ()) -> Metrics:
        """Return the mean Dice and IoU of the model or rule `name`: overall, and for the images that show an object.

        The model's metrics are also given for each class and each of the `structures`.
        """
        dices, groups, labels = self.dices[name], dataset.groups()[self.rows], dataset.labels()[self.rows]

        def subset_metrics(chosen: np.ndarray, values: np.ndarray = dices) -> Metrics | None:
            return overlap_metrics(values[chosen], groups[chosen]) if chosen.any() else None

        metrics = overlap_metrics(dices, groups) | {"with_object": subset_metrics(self.has_object)}
        if name == "model":
            metrics["per_class"] = {
                label: subset_metrics(labels == label) for label in np.unique(labels).tolist() if label
            }
            if len(without := dices[~self.has_object]):
                metrics["without_object"] = {
                    "images": len(without),
                    "empty": float(np.isnan(without).all(axis=1).mean()),
                }
            if structures:
                metrics["per_structure"] = {
                    structure.name: overlap_metrics(values, groups) | {"with_object": subset_metrics(has, values)}
                    for structure, values, has in zip(structures, dices.T, self.has_structure.T, strict=True)
                }
        return metrics


def cut_at(threshold: float) -> ToMasks:
    return lambda maps, size: np.stack([at_size(values, size) > threshold for values in maps])


def score_masks(
    truths: GroundTruth,
    rows: Sequence[int],
    predict: Predict,
    to_masks: ToMasks,
    rules: SimpleRules | None = None,
    as_files: bool = False,
) -> Scores:
    """Score the masks from `predict`, and any simple `rules`, against the true masks of these rows.

    Each image is scored at the size of its true mask, and a volume gets one score from the voxels of all its slices. A
    case without a usable true mask is skipped.
    """
    counts: dict[int, np.ndarray] = defaultdict(lambda: np.zeros(1, int))
    names, stream = ["model", *(SIMPLE_RULE_NAMES if rules else ())], truths.each(rows, as_files)
    with progress_bar("Scoring masks", len(rows)) as advance:
        while outlined := list(islice(stream, BATCH)):
            known, batch = len(counts), [(one, image) for one in outlined if (image := _image_of(one, truths))]
            labels = [truths.dataset.cases[one.row].label for one, _ in batch]
            for (one, image), maps in zip(
                batch, predict([image for _, image in batch], labels) if batch else (), strict=True
            ):
                truth = masks_of(one.regions, truths.structures or ())
                masks = [to_masks(maps.reshape(-1, *maps.shape[-2:]), truth.shape[1:])]
                masks += [
                    np.broadcast_to(mask, truth.shape)
                    for mask in (rules.masks(image, truth.shape[1:]).values() if rules else ())
                ]
                if truths.dataset.cases[one.row].images and is_blank(image):  # `segment predict` skips a blank slice.
                    masks[0] = np.zeros_like(truth)
                counts[one.row] = counts[one.row] + np.array([list(map(overlap, mask, truth)) for mask in masks])
            advance(len(counts) - known)
    scored = truths.usable(counts)
    totals = np.reshape(
        [counts[row] for row in scored], (len(scored), len(names), len(truths.structures or ()) or 1, 3)
    )
    dices = np.where(totals.any(axis=3), dice_of(totals), np.nan)
    return Scores(np.array(scored, int), totals[:, 0, :, 2] > 0, dict(zip(names, dices.swapaxes(0, 1), strict=True)))


def _image_of(outlined: Outlined, truths: GroundTruth) -> Image.Image | None:
    try:
        return outlined.read()
    except UnreadableImage as error:
        truths.refuse(outlined.row, error)
        return None


@dataclass(frozen=True)
class Example:
    """One image to show in the report, with its map and its masks. All arrays have the size of the image."""

    label: str
    image: Image.Image
    map: np.ndarray | None
    proxy: np.ndarray | None
    prediction: np.ndarray
    """The mask of each structure, as (K, H, W)."""
    truth: np.ndarray | None
    dice: float | None
    structures: Sequence[str]


def _metrics_of(scores: Scores, dataset: Dataset, structures: Sequence[Structure]) -> Metrics:
    if not len(scores.rows):
        return {"images": 0}
    return scores.metrics("model", dataset, structures) | {"simple": scores.rule_metrics(dataset)}


class Assessment:
    """A segmenter's metrics and example images on some rows of a data set.

    Without true masks nothing is scored, and the metrics only describe the segmenter's training.
    """

    def __init__(
        self,
        segmenter: Segmenter,
        dataset: Dataset,
        truths: GroundTruth | None,
        rows: np.ndarray,
        split: str,
        leaked_rows: np.ndarray,
    ) -> None:
        """Score the segmenter on `rows`.

        The top-level metrics leave out the `leaked_rows`, and the metrics under `with_leaks` include them.
        """
        self._segmenter, self._dataset, self._truths, self._rows = segmenter, dataset, truths, rows
        self._dices: dict[int, float] = {}
        description = segmenter.description
        self.metrics: Metrics = {"split": split, "training": description.record.model_dump(exclude={"curve"})}
        self.metrics["unit"] = "case" if dataset.has_cases else "image"
        alarms = []
        if truths:
            truths, rules, structures = truths.again(segmenter.views), description.simple_rules, description.structures
            scores = score_masks(
                truths,
                truths.listed(rows),
                lambda batch, _: segmenter.per_structure(batch),
                segmenter.masks,
                rules,
                as_files=not description.cases.whole,
            )
            truths.tell_unusable(len(scores.rows), f"{self.metrics['unit']}s")
            if truths.unassigned and not scores.has_object.any():
                raise LookalikeError(
                    "No true mask shows any of the segmenter's structures. Give their values with --structures."
                )
            leaked = np.isin(scores.rows, leaked_rows)
            clean = scores.among(~leaked)
            self._rows = clean.rows if len(clean.rows) else scores.rows
            self._dices = dict(
                zip(clean.rows.tolist(), mean_over_structures(clean.dices["model"]).tolist(), strict=True)
            )
            self.metrics |= _metrics_of(clean, dataset, structures) | {
                "simple_rules": rules.model_dump(),
                "unusable_masks": numbered(truths.unusable, "no usable mask"),
                "leaked_queries": int(leaked.sum()),
            }
            alarms = trivial_masks(self.metrics, self.metrics.get("simple", {}))
            if leaked.any():
                self.metrics["with_leaks"] = _metrics_of(scores, dataset, structures)
                alarms.append(leak_warning(int(leaked.sum()), len(clean.rows), split))
        for alarm in alarms:
            warn(alarm)
        self.metrics["warnings"] = alarms

    def illustrations(
        self, source: MapSource | None, images: ImageCache
    ) -> tuple[dict[str, list[Example]], list[float] | None]:
        """Return the examples to show (random and worst), and the mean Dice of the maps at each threshold."""
        shuffled = np.random.default_rng(0).permutation(self._rows)
        labels = self._dataset.labels()[shuffled]
        firsts = shuffled[np.sort(np.unique(labels, return_index=True)[1])]
        description = self._segmenter.description
        # One image of the background class is enough, however common that class is.
        rows = shuffled[labels != description.settings.background_class]
        drawn = list(dict.fromkeys([*firsts.tolist(), *rows[:_RANDOM_EXAMPLES].tolist()]))[:_RANDOM_EXAMPLES]
        worst = sorted(self._dices, key=self._dices.__getitem__)[:_WORST_EXAMPLES]
        examples = {"drawn": self._examples(drawn, source, images), "worst": self._examples(worst, source, images)}

        curve = description.record.curve
        if curve is None and self._truths and source:
            most = _IMAGES_FOR_A_CURVE // (2 * _SLICES_FOR_AN_EXAMPLE if images.has_cases else 1)
            masks = self._true_masks(rows[: most // (4 if description.record.probe else 1)].tolist(), images)
            curve = dice_curve(source, masks, images, self._dataset.labels()).tolist() if masks else None
        return examples, curve

    def _true_masks(self, rows: list[int], images: ImageCache) -> TrueMasks:
        size = self._segmenter.views.height, self._segmenter.views.width
        return (
            read_masks(self._truths.again(), rows, images, size).thinned(_SLICES_FOR_AN_EXAMPLE)
            if self._truths
            else TrueMasks()
        )

    def _examples(self, rows: list[int], source: MapSource | None, images: ImageCache) -> list[Example]:
        """Return an example for each case. Of a volume it shows the slice with the largest true or predicted mask."""
        segmenter, examples, true_masks = self._segmenter, [], self._true_masks(rows, images)
        settings, record = segmenter.description.settings, segmenter.description.record
        names = [structure.name for structure in segmenter.structures]
        for row in rows:
            truths, label = true_masks.of_cases([row]), self._dataset.cases[row].label
            cached = np.array([*cached_slices(images, row, settings.sequence).values()], int)
            if not (
                pictures := images.read_several(
                    truths.numbers or evenly_spaced(cached, _SLICES_FOR_AN_EXAMPLE).tolist()
                )
            ):
                continue
            probabilities = segmenter.per_structure([segmenter.views.reduce(picture) for picture in pictures])
            areas = truths.stacked() if truths.present.any() else probabilities
            image = pictures[shown := int(areas.sum(axis=(1, 2, 3)).argmax())]
            size, full_map, proxy = image.size[::-1], None, None
            if source:
                strongest = resized(per_structure(source(pictures, [label] * len(pictures)))[shown], size).amax(dim=0)
                has_object = label != settings.background_class
                full_map = strongest.numpy()
                proxy = (proxy_masks(strongest, record.threshold, settings.uncertain) * has_object).numpy()
            truth = cut_at(0.5)(truths.truth(shown), size) if truths else None
            prediction = segmenter.masks(probabilities[shown], size)
            examples.append(Example(label, image, full_map, proxy, prediction, truth, self._dices.get(row), names))
        return examples
