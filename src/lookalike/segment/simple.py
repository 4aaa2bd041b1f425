"""Three rules that need no learning. A learned mask must beat them to be worth anything."""

from collections.abc import Sequence
from itertools import product

import numpy as np
from PIL import Image

from lookalike.metrics.overlap import dice
from lookalike.segment.unet import at_size
from lookalike.settings import Settings

SIMPLE_RULE_NAMES = {"all_foreground": "All foreground", "ellipse": "Centred ellipse", "otsu": "Otsu"}
CHANNELS = ("grey", "red", "green", "blue")
_ELLIPSES = [step / 20 for step in range(2, 21)]


class SimpleRules(Settings):
    ellipse: float = 0.6
    """Its axes, as a share of the image's sides."""
    channel: str = "grey"
    dark: bool = True

    def masks(self, image: Image.Image, size: tuple[int, ...]) -> dict[str, np.ndarray]:
        return {
            "all_foreground": np.ones(size, bool),
            "ellipse": _ellipse(size, self.ellipse),
            "otsu": at_size(_darker_part(image, self.channel) == self.dark, size) > 0.5,
        }


def best_rules(images: Sequence[Image.Image], truths: Sequence[np.ndarray]) -> SimpleRules:
    """Tuned like the threshold, so that they are fair baselines. Each mask has its image's size."""
    pairs = list(zip(images, truths, strict=True))
    ellipse = max(_ELLIPSES, key=lambda axes: sum(dice(_ellipse(truth.shape, axes), truth) for truth in truths))
    channel, dark = max(
        product(CHANNELS, (True, False)),
        key=lambda rule: sum(dice(_darker_part(image, rule[0]) == rule[1], truth) for image, truth in pairs),
    )
    return SimpleRules(ellipse=ellipse, channel=channel, dark=dark)


def otsu(values: np.ndarray) -> int:
    """Of uint8 values, the level t at which those ≤ t and those > t have the largest variance between them."""
    counts = np.bincount(values.ravel(), minlength=256) / values.size
    below, mass = counts.cumsum(), (counts * np.arange(256)).cumsum()
    return int(((mass[-1] * below - mass) ** 2 / np.maximum(below * (1 - below), 1e-12)).argmax())


def _darker_part(image: Image.Image, channel: str) -> np.ndarray:
    values = np.asarray(image.convert("L") if channel == "grey" else image.getchannel(CHANNELS.index(channel) - 1))
    return values <= otsu(values)


def _ellipse(size: tuple[int, ...], axes: float) -> np.ndarray:
    y, x = (((2 * np.arange(side, dtype=np.float32) + 1) / side - 1) ** 2 for side in size)
    return y[:, None] + x <= axes**2
