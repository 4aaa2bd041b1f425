"""Scoring masks against true ones, at each image's own size."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from lookalike.console import progress_bar, warn
from lookalike.data.dataset import Dataset
from lookalike.data.images.mask_values import UnusableMask
from lookalike.data.images.masks import Masks
from lookalike.data.images.pictures import Picture
from lookalike.data.views import Views
from lookalike.errors import LookalikeError, some_of
from lookalike.metrics.overlap import dice, overlap_metrics
from lookalike.metrics.summary import Metrics
from lookalike.models.embedding import read_pictures
from lookalike.segment.frames import at_size
from lookalike.segment.simple import SimpleRules

Predict = Callable[[Sequence[Image.Image], Sequence[str]], np.ndarray]
"""From images and their class names to values (B, h, w)."""


class GroundTruth:
    """The images of a data set that have a usable mask. The others are noted, and never scored."""

    def __init__(self, dataset: Dataset, masks: Masks, views: Views) -> None:
        self.dataset, self._masks, self._views = dataset, masks, views
        self.unusable: dict[str, str] = {}
        self._rows = {sample.path: row for row, sample in enumerate(dataset.samples)}

    def listed(self, rows: np.ndarray) -> list[int]:
        """Those for which a file was found. It opens none."""
        found = []
        for row in rows.tolist():
            try:
                self._masks.files_of(self.dataset.samples[row].path)
                found.append(row)
            except UnusableMask as error:
                self.unusable[str(self.dataset.samples[row].path)] = str(error)
        return found

    def batches(self, rows: Sequence[int]) -> Iterator[list[tuple[int, Picture]]]:
        for batch in read_pictures(self._views, [self.dataset.samples[row].path for row in rows], self.unusable):
            yield [(self._rows[picture.path], picture) for picture in batch]

    def mask(self, picture: Picture) -> np.ndarray | None:
        try:
            return self._masks.read(picture.path, picture.size)
        except UnusableMask as error:
            self.unusable[str(picture.path)] = str(error)
            return None

    def tell_unusable(self, usable: int, what: str) -> None:
        listing = some_of((f"{path} ({reason})" for path, reason in self.unusable.items()), limit=5)
        if not usable:
            raise LookalikeError(
                f"{self._masks.folder} holds no usable mask of the {what}: {listing}. Check --masks. A mask is named "
                "as its image, or with _mask or _segmentation added, and has its size."
            )
        if self.unusable:
            warn(f"{len(self.unusable):,} {what} have no usable mask, and are left out: {listing}.")


@dataclass(frozen=True)
class Scores:
    rows: np.ndarray
    has_object: np.ndarray
    dices: dict[str, np.ndarray]
    """Of the "model", and of each simple rule."""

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
            labels = [truths.dataset.samples[row].label for row, _ in batch]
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
