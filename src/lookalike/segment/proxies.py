"""Turn attention maps into proxy masks, and read the true masks that help to choose the threshold.

A proxy mask is a thresholded map that stands in for a true mask when the U-Net is trained.
"""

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
from lookalike.io.masks import Masks, UnusableMask, at_size
from lookalike.io.pictures import Picture
from lookalike.metrics.overlap import THRESHOLDS, dice_by_threshold
from lookalike.segment.simple import otsu
from lookalike.segment.unet import Shape, resized

MapSource = Callable[[Sequence[Image.Image], Sequence[str]], Tensor]
"""A function that takes images and their class names, and returns a map (B, h, w) of where each image's object lies.

The values run from 0 to 1, and each map covers its whole image.
"""

BATCH = 16


@dataclass(frozen=True)
class TrueMasks:
    """The data set rows of some images, and their true masks as boolean arrays at the U-Net's image size."""

    rows: list[int]
    truths: list[np.ndarray]

    def images(self, cache: ImageCache) -> Iterator[tuple[list[int], list[Image.Image], list[np.ndarray]]]:
        """Yield batches of data set rows, their images and their true masks."""
        for start in range(0, len(self.rows), BATCH):
            rows = self.rows[start : start + BATCH]
            yield rows, [cache[row] for row in rows], self.truths[start : start + BATCH]


def dice_curve(source: MapSource, true_masks: TrueMasks, images: ImageCache, labels: np.ndarray) -> np.ndarray:
    """Return the mean Dice of the source's thresholded maps against the true masks, at each of `THRESHOLDS`."""
    curves: list[np.ndarray] = []
    with progress_bar("Choosing the threshold", len(true_masks.rows)) as advance:
        for rows, batch, truths in true_masks.images(images):
            maps = resized(source(batch, labels[rows].tolist()), truths[0].shape).numpy()
            curves += map(dice_by_threshold, maps, truths)
            advance(len(rows))
    return np.mean(curves, axis=0)


def maps_until(deadline: float, source: MapSource, rows: np.ndarray, images: ImageCache, labels: np.ndarray) -> Tensor:
    """Compute maps for the rows in order until the deadline passes, and return them as float16 (N, h, w)."""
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
    """Return the threshold that turns maps into proxy masks, and the name of the rule that chose it."""
    if settings.threshold:
        return settings.threshold, "setting"
    if curve is not None:
        return float(THRESHOLDS[curve.argmax()]), "masks"
    # A map that was spread is flat inside and outside the object, so 0.5 finds the edge. The levels of a raw map are
    # arbitrary, so it needs Otsu's threshold.
    if settings.spread:
        return 0.5, "halfway"
    return (otsu((255 * maps).round().byte().numpy()) + 0.5) / 255, "otsu"


def proxy_masks(maps: Tensor, threshold: float, uncertain: float) -> Tensor:
    """Return soft masks that are 0 well below the threshold and 1 well above it.

    They rise linearly where the map is within `uncertain` of the threshold.
    """
    margin = min(uncertain, threshold, 1 - threshold)
    return ((maps - threshold) / (2 * margin) + 0.5).clamp(0, 1) if margin > 0 else (maps > threshold).float()


class GroundTruth:
    """Reads the true masks of a data set's images, and records in `unusable` why an image has no usable mask."""

    def __init__(self, dataset: Dataset, masks: Masks, views: Views) -> None:
        self.dataset, self._masks, self._views = dataset, masks, views
        self.unusable: dict[str, str] = {}
        self._rows = {case.path: row for row, case in enumerate(dataset.cases)}

    def listed(self, rows: np.ndarray) -> list[int]:
        """Return the rows whose image has a mask file, without opening any file."""
        with_files = []
        for row in rows.tolist():
            try:
                self._masks.files_of(self.dataset.cases[row].path)
                with_files.append(row)
            except UnusableMask as error:
                self.unusable[str(self.dataset.cases[row].path)] = str(error)
        return with_files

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
        """Warn about the images that have no usable mask, or raise an error if no image has one."""
        listing = some_of((f"{path} ({reason})" for path, reason in self.unusable.items()), limit=5)
        if not usable:
            raise LookalikeError(
                f"{self._masks.folder} holds no usable mask of the {what}: {listing}. Check --masks. A mask must "
                "have the size of its image and the same file name, to which _mask or _segmentation may be added."
            )
        if self.unusable:
            warn(f"{len(self.unusable):,} {what} have no usable mask, and are left out: {listing}.")


def read_masks(truths: GroundTruth, rows: np.ndarray, size: Shape, split: str, most: int | None = None) -> TrueMasks:
    """Read the true masks of these rows and resize them to `size`. With `most`, read a random sample of that size."""
    chosen, masks = [], []
    for batch in truths.batches(sorted(truths.listed(np.random.default_rng(0).permutation(rows))[:most])):
        for row, picture in batch:
            if (mask := truths.mask(picture)) is not None:
                chosen.append(row)
                masks.append(at_size(mask, size) > 0.5)
    truths.tell_unusable(len(chosen), f"{split} images")
    return TrueMasks(chosen, masks)
