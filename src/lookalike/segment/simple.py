"""Three baseline masks that need no learning: the whole image, a centred ellipse, and Otsu's threshold."""

from collections.abc import Sequence
from itertools import product

import numpy as np
from PIL import Image

from lookalike.io.masks import at_size
from lookalike.metrics.overlap import dice
from lookalike.settings import Settings

SIMPLE_RULE_NAMES = {"all_foreground": "All foreground", "ellipse": "Centred ellipse", "otsu": "Otsu"}
CHANNELS = ("grey", "red", "green", "blue")
_ELLIPSES = [step / 20 for step in range(2, 21)]


class SimpleRules(Settings):
    """The parameters of the baseline masks, which a learned mask must beat to be useful."""

    ellipse: float = 0.6
    """The lengths of the ellipse's axes, as a share of the image's sides."""
    channel: str = "grey"
    dark: bool = True
    """Whether the Otsu baseline takes the darker part of the image as the object, and not the brighter part."""

    def masks(self, image: Image.Image, size: tuple[int, ...]) -> dict[str, np.ndarray]:
        return {
            "all_foreground": np.ones(size, bool),
            "ellipse": _ellipse(size, self.ellipse),
            "otsu": at_size(_darker_part(image, self.channel) == self.dark, size) > 0.5,
        }


def best_rules(images: Sequence[Image.Image], truths: Sequence[np.ndarray]) -> SimpleRules:
    """Return the baseline parameters with the highest Dice on these images, whose masks must have the same size.

    The maps' threshold is tuned on true masks too, so this keeps the comparison fair.
    """
    pairs = list(zip(images, truths, strict=True))
    ellipse = max(_ELLIPSES, key=lambda axes: sum(dice(_ellipse(truth.shape, axes), truth) for truth in truths))
    channel, dark = max(
        product(CHANNELS, (True, False)),
        key=lambda rule: sum(dice(_darker_part(image, rule[0]) == rule[1], truth) for image, truth in pairs),
    )
    return SimpleRules(ellipse=ellipse, channel=channel, dark=dark)


def otsu(values: np.ndarray) -> int:
    """Return Otsu's threshold of uint8 values: the level t that best separates the values ≤ t from the values > t."""
    counts = np.bincount(values.ravel(), minlength=256) / values.size
    below, mass = counts.cumsum(), (counts * np.arange(256)).cumsum()
    return int(((mass[-1] * below - mass) ** 2 / np.maximum(below * (1 - below), 1e-12)).argmax())


def _darker_part(image: Image.Image, channel: str) -> np.ndarray:
    values = np.asarray(image.convert("L") if channel == "grey" else image.getchannel(CHANNELS.index(channel) - 1))
    return values <= otsu(values)


def _ellipse(size: tuple[int, ...], axes: float) -> np.ndarray:
    y, x = (((2 * np.arange(side, dtype=np.float32) + 1) / side - 1) ** 2 for side in size)
    return y[:, None] + x <= axes**2
