"""From maps to a threshold, and to masks that stand in for true ones."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from lookalike.console import progress_bar
from lookalike.data.cache.images import ImageCache
from lookalike.metrics.overlap import THRESHOLDS, dice_by_threshold
from lookalike.planning.segmenter import SegmentSettings
from lookalike.segment.frames import resized
from lookalike.segment.simple import otsu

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
