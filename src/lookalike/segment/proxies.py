"""From maps to proxy masks, with the threshold chosen by any true masks."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from lookalike.cache.images import ImageCache
from lookalike.config.segmenter import SegmentSettings
from lookalike.console import progress_bar, warn
from lookalike.data.dataset import Dataset
from lookalike.data.views import Views, read_pictures
from lookalike.errors import LookalikeError, some_of
from lookalike.io.masks import Masks, UnusableMask
from lookalike.io.pictures import Picture
from lookalike.metrics.overlap import THRESHOLDS, dice_by_threshold
from lookalike.segment.simple import otsu
from lookalike.segment.unet import Shape, at_size, resized

# --- From maps to a threshold, and to masks that stand in for true ones.

MapSource = Callable[[Sequence[Image.Image], Sequence[str]], Tensor]
"""From images and their class names to maps (B, h, w) from 0 to 1, each over its whole image."""

BATCH = 16


@dataclass(frozen=True)
class TrueMasks:
    """Images with their true masks at the U-Net's size."""

    rows: list[int]
    truths: list[np.ndarray]

    def images(self, cache: ImageCache) -> Iterator[tuple[list[int], list[Image.Image], list[np.ndarray]]]:
        for start in range(0, len(self.rows), BATCH):
            rows = self.rows[start : start + BATCH]
            yield rows, [cache[row] for row in rows], self.truths[start : start + BATCH]


def dice_curve(source: MapSource, true_masks: TrueMasks, images: ImageCache, labels: np.ndarray) -> np.ndarray:
    """The mean Dice at each of `THRESHOLDS`."""
    curves: list[np.ndarray] = []
    with progress_bar("Choosing the threshold", len(true_masks.rows)) as advance:
        for rows, batch, truths in true_masks.images(images):
            maps = resized(source(batch, labels[rows].tolist()), truths[0].shape).numpy()
            curves += map(dice_by_threshold, maps, truths)
            advance(len(rows))
    return np.mean(curves, axis=0)


def maps_until(deadline: float, source: MapSource, rows: np.ndarray, images: ImageCache, labels: np.ndarray) -> Tensor:
    """The maps of as many of the first rows as there is time for, as float16."""
    maps, started, shown = [], time.monotonic(), 0.0
    with progress_bar("Maps", 1) as advance:
        for start in range(0, len(rows), BATCH):
            batch = rows[start : start + BATCH]
            maps.append(source([images[row] for row in batch], labels[batch].tolist()).half())
            by_time = (time.monotonic() - started) / max(deadline - started, 1e-9)
            reached = min(1, max((start + BATCH) / len(rows), by_time))
            advance(reached - shown)
            if (shown := reached) == 1:
                break
    return torch.cat(maps)


def choose_threshold(
    settings: SegmentSettings, curve: np.ndarray | None, maps: Tensor
) -> tuple[float, Literal["masks", "setting", "halfway", "otsu"]]:
    if settings.threshold:
        return settings.threshold, "setting"
    if curve is not None:
        return float(THRESHOLDS[curve.argmax()]), "masks"
    # Spreading leaves a plateau on either side of the object's edge. A raw map's levels are arbitrary.
    if settings.spread:
        return 0.5, "halfway"
    return (otsu((255 * maps).round().byte().numpy()) + 0.5) / 255, "otsu"


def proxy_masks(maps: Tensor, threshold: float, uncertain: float) -> Tensor:
    """1 well above the threshold, 0 well below it, and in between where the map is in doubt."""
    doubt = min(uncertain, threshold, 1 - threshold)
    return ((maps - threshold) / (2 * doubt) + 0.5).clamp(0, 1) if doubt > 0 else (maps > threshold).float()


# --- The true masks of a data set's images.


class GroundTruth:
    """The images of a data set that have a usable mask. The others are noted, and never scored."""

    def __init__(self, dataset: Dataset, masks: Masks, views: Views) -> None:
        self.dataset, self._masks, self._views = dataset, masks, views
        self.unusable: dict[str, str] = {}
        self._rows = {case.path: row for row, case in enumerate(dataset.cases)}

    def listed(self, rows: np.ndarray) -> list[int]:
        """Those for which a file was found. It opens none."""
        found = []
        for row in rows.tolist():
            try:
                self._masks.files_of(self.dataset.cases[row].path)
                found.append(row)
            except UnusableMask as error:
                self.unusable[str(self.dataset.cases[row].path)] = str(error)
        return found

    def batches(self, rows: Sequence[int]) -> Iterator[list[tuple[int, Picture]]]:
        for batch in read_pictures(self._views, [self.dataset.cases[row].path for row in rows], self.unusable):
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


def read_masks(truths: GroundTruth, rows: np.ndarray, size: Shape, split: str, most: int | None = None) -> TrueMasks:
    """A random choice of those that have masks."""
    chosen, masks = [], []
    for batch in truths.batches(sorted(truths.listed(np.random.default_rng(0).permutation(rows))[:most])):
        for row, picture in batch:
            if (mask := truths.mask(picture)) is not None:
                chosen.append(row)
                masks.append(at_size(mask, size) > 0.5)
    truths.tell_unusable(len(chosen), f"{split} images")
    return TrueMasks(chosen, masks)
