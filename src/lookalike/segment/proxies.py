"""Turn maps of where an object lies into proxy masks, and choose their threshold.

A proxy mask is a thresholded map that stands in for a true mask when the U-Net is trained.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Literal

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from lookalike.cache.images import ImageCache
from lookalike.config.segmenter import SegmentSettings
from lookalike.console import progress_bar
from lookalike.metrics.overlap import THRESHOLDS
from lookalike.segment.simple import otsu
from lookalike.segment.truths import TrueMasks
from lookalike.segment.unet import per_structure, resized

MapSource = Callable[[Sequence[Image.Image], Sequence[str]], Tensor]
"""A function that takes images and their class names, and returns a map (B, h, w) of where each image's object lies,
or maps (B, K, h, w) of several structures.

The values run from 0 to 1, and each map covers its whole image. In a run of volumes, a call gets slices of one volume.
"""


def maps_of(source: MapSource, true_masks: TrueMasks, images: ImageCache, labels: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the source's maps (K, H, W) of each image that has one of the true masks, at the size of those masks."""
    with progress_bar("Choosing the threshold", len(true_masks)) as advance:
        for rows, batch in true_masks.batches(images):
            yield from resized(per_structure(source(batch, labels[rows].tolist())), true_masks.regions[0].shape).numpy()
            advance(len(rows))


def dice_curve(source: MapSource, true_masks: TrueMasks, images: ImageCache, labels: np.ndarray) -> np.ndarray:
    """Return the mean Dice of the source's thresholded maps against the true masks, at each of `THRESHOLDS`."""
    return true_masks.dice_curves(maps_of(source, true_masks, images, labels))[0].mean(axis=(0, 1))


def until(deadline: float, title: str, steps: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
    """Yield the steps of some work in order until the deadline passes, and at least the first."""
    started, shown = time.monotonic(), 0.0
    with progress_bar(title, 1) as advance:
        for done, step in enumerate(steps, 1):
            yield step
            by_time = (time.monotonic() - started) / max(deadline - started, 1e-9)
            reached = min(1, max(done / len(steps), by_time))
            advance(reached - shown)
            if (shown := reached) == 1:
                break


def maps_until(
    deadline: float, source: MapSource, batches: Sequence[np.ndarray], images: ImageCache, labels: np.ndarray
) -> Tensor:
    """Compute maps for batches of image numbers until the deadline passes, and return them as float16 (N, K, h, w)."""
    maps = []
    for numbers in until(deadline, "Maps", batches):
        rows = images.starts.searchsorted(numbers, "right") - 1
        maps.append(per_structure(source(images.read_several(numbers.tolist()), labels[rows].tolist())).half())
    return torch.cat(maps)


def choose_threshold(
    settings: SegmentSettings, curve: np.ndarray | None, maps: Tensor, probe_threshold: float | None, has_drawings: bool
) -> tuple[float, Literal["masks", "drawings", "attention", "setting", "halfway", "otsu"]]:
    """Return the threshold that turns maps into proxy masks, and the name of the rule that chose it."""
    if settings.threshold:
        return settings.threshold, "setting"
    if curve is not None:
        return float(THRESHOLDS[curve.argmax()]), "masks"
    if probe_threshold:
        return probe_threshold, "drawings" if has_drawings else "attention"
    # A map that was spread is flat inside and outside the object, so 0.5 finds the edge. The levels of a raw map are
    # arbitrary, so it needs Otsu's threshold.
    if settings.spread or not len(maps):
        return 0.5, "halfway"
    return (otsu((255 * maps).round().byte().numpy()) + 0.5) / 255, "otsu"


def proxy_masks(maps: Tensor, threshold: float, uncertain: float) -> Tensor:
    """Return soft masks that are 0 well below the threshold and 1 well above it.

    They rise linearly where the map is within `uncertain` of the threshold.
    """
    margin = min(uncertain, threshold, 1 - threshold)
    return ((maps - threshold) / (2 * margin) + 0.5).clamp(0, 1) if margin > 0 else (maps > threshold).float()
