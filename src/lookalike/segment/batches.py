"""Make the most of the U-Net's training steps when the object is small or rare.

Most pixels of such images are plain background, from which the U-Net learns little. So the images with an object are
drawn more often, and a step sees only a window of each image, which lets more steps fit into the same time.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lookalike.segment.unet import Shape

_SHARE_WITH_AN_OBJECT = 0.6
# A window's side is this many times the usual object's, so that the window also holds the object's surroundings.
_SIDES_OF_AN_OBJECT = 2.5
_LEAST_SIDE, _LEAST_SHARE_OF_A_SIDE, _MULTIPLE = 64, 0.5, 16
_JITTER = 0.35
"""How far a window's centre may lie from its pixel of the object, as a share of the window's side."""


def favouring_objects(chances: np.ndarray, has_object: np.ndarray) -> np.ndarray:
    """Return each image's chance of being drawn, raised for the images with an object if these are too rare."""
    share = chances[has_object].sum()
    if not 0 < share < _SHARE_WITH_AN_OBJECT:
        return chances
    return chances * np.where(has_object, _SHARE_WITH_AN_OBJECT / share, (1 - _SHARE_WITH_AN_OBJECT) / (1 - share))


@dataclass(frozen=True)
class Windows:
    """The parts of the images that the U-Net trains on."""

    size: Shape
    share_on_the_object: float
    """The share of the images with an object whose window lies on that object. All other windows lie anywhere, so that
    the U-Net also learns the background far from the object."""

    @classmethod
    def for_masks(cls, masks: Tensor) -> "Windows | None":
        """Choose windows for a sample of target masks (N, H, W), or return None if whole images suit them better."""
        height, width = masks.shape[1:]
        places = [found for mask in masks if len(found := (mask > 0.5).nonzero())]
        if not places:
            return None
        extent = np.median([int((found.amax(dim=0) - found.amin(dim=0)).max()) + 1 for found in places])
        wanted = max(_SIDES_OF_AN_OBJECT * extent, _LEAST_SIDE, _LEAST_SHARE_OF_A_SIDE * math.sqrt(height * width))
        if (side := _MULTIPLE * round(wanted / _MULTIPLE)) >= min(height, width):
            return None
        return cls((side, side), min(1, _SHARE_WITH_AN_OBJECT * len(masks) / len(places)))

    def cut(self, pixels: Tensor, masks: Tensor, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        """Cut a window from each of the images (B, H, W, 3), and the same window from its masks (B, 1, H, W)."""
        size, parts = np.array(self.size), []
        last = np.array(masks.shape[2:]) - size
        for image, mask, inside in zip(pixels, masks, (masks[:, 0] > 0.5).cpu().numpy(), strict=True):
            corner = rng.integers(last + 1)
            if inside.any() and rng.random() < self.share_on_the_object:
                centre = rng.choice(np.argwhere(inside)) + rng.uniform(-_JITTER, _JITTER, 2) * size
                corner = (centre - size / 2).round().astype(int).clip(0, last)
            rows, columns = map(slice, corner, corner + size)
            parts.append((image[rows, columns], mask[:, rows, columns]))
        images, targets = zip(*parts, strict=True)
        return torch.stack(images), torch.stack(targets)
