"""Choosing the few images of each case that a training step sees.

Evenly spaced images would seldom include a finding that shows in three slices of two hundred. So only some of a step's
images are spread evenly. Others are images that the gate scored highly when it last saw them. In a long scan, the rest
are images that differ most from the images before and after them, which leads the gate to a small finding in the first
place. Neither choice costs a pass through the network.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image
from scipy.special import softmax
from torch import Tensor

from lookalike.cache.images import ImageCache

# The shares of the draws that follow the gate, and the change between images. The other draws are spread evenly.
_GATE_SHARE, _CHANGE_SHARE = 2 / 8, 3 / 8
# A stack is long if it has more than this many images for each image that a step draws.
_LONG_STACK = 4
# An image is compared with the images this many places before and after it, at this side in pixels.
_NEIGHBOUR_DISTANCE, _COMPARED_SIDE = 3, 32
# Among the images that differ most from their neighbours, each is drawn this much less often than the one above it.
_FALL_BY_RANK = 0.8
# The shares of the rounds between which the correction for the uneven draws grows from none to all of their bias.
_CORRECTION_GROWS = 0.375, 0.75


@dataclass(frozen=True)
class DrawnImages:
    """The M images that a step sees of each of its B cases."""

    numbers: np.ndarray
    """(B, M): the images' numbers in the image cache."""
    log_weights: np.ndarray
    """(B, M): what to add to the gate's scores, so that pooling these images estimates pooling all of a case's."""


class CaseSampler:
    """Draws the images of cases for training steps, and remembers the gate's scores for later draws.

    The scores take effect at the start of the next round. A draw therefore depends only on its step, even if it is
    made ahead of time in another thread.
    """

    def __init__(self, images: ImageCache, per_case: int) -> None:
        self.per_case, self._images = per_case if images.has_cases else 1, images
        count = int(images.starts[-1]) * images.has_cases
        self._scores = np.full(count, -np.inf, np.float32)
        """The gate's latest score of each image when this round began, or minus infinity if it had not seen the image.
        """
        self._latest, self._correction = self._scores.copy(), 0.0
        self._pending: list[tuple[np.ndarray, Tensor]] = []
        self._chances_by_change: dict[int, np.ndarray] = {}

    def start_round(self, index: int, rounds: int) -> None:
        """Let the remembered scores take effect, and set how far the bias of the uneven draws is corrected.

        At first it is not corrected, so that a finding weighs enough in its case to be learned. Later the gate must
        learn to give it that weight, because a search pools all images.
        """
        self._scores = self._updated().copy()
        self._correction = float(np.interp(index / rounds, _CORRECTION_GROWS, (0, 1)))

    def draw(self, rows: np.ndarray, rng: np.random.Generator) -> DrawnImages:
        """Choose `per_case` images of each case. An image may repeat, and single images use no random numbers."""
        if not self._images.has_cases:
            return DrawnImages(rows[:, None], np.zeros((len(rows), 1), np.float32))
        numbers, log_weights = [], []
        for row, offset in zip(rows.tolist(), rng.random(len(rows)), strict=True):
            priors = softmax(self._images.log_priors(np.array([row])))
            chances = self._chances(row, priors)
            # Systematic sampling gives each image its expected number of draws, rounded up or down.
            places = np.cumsum(chances)[:-1].searchsorted((np.arange(self.per_case) + offset) / self.per_case, "right")
            numbers.append(self._images.starts[row] + places)
            log_weights.append(self._correction * np.log(priors[places] / chances[places]))
        return DrawnImages(np.array(numbers), np.array(log_weights, np.float32))

    def remember(self, drawn: DrawnImages, scores: Tensor) -> None:
        """Note the gate's scores (B, M) of the drawn images. They stay on their device, so that no step waits."""
        self._pending.append((drawn.numbers, scores))

    def state_dict(self) -> dict[str, Any]:
        return {"scores": self._scores, "latest": self._updated(), "correction": self._correction}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._scores, self._latest, self._correction = state["scores"], state["latest"], state["correction"]

    def _updated(self) -> np.ndarray:
        for numbers, scores in self._pending:
            self._latest[numbers] = scores.cpu().numpy()
        self._pending.clear()
        return self._latest

    def _chances(self, row: int, priors: np.ndarray) -> np.ndarray:
        """Return each image's share of the draws from a case. `priors` are the images' weights without a gate."""
        if len(priors) <= self.per_case:
            return priors
        scores = self._scores[self._images.starts[row] : self._images.starts[row + 1]]
        by_gate = softmax(scores + np.log(priors)) if np.isfinite(scores).any() else priors
        if row not in self._chances_by_change:
            self._chances_by_change[row] = self._by_change(row, priors)
        even_share = 1 - _GATE_SHARE - _CHANGE_SHARE
        return even_share * priors + _GATE_SHARE * by_gate + _CHANGE_SHARE * self._chances_by_change[row]

    def _by_change(self, row: int, priors: np.ndarray) -> np.ndarray:
        """Return chances that favour the images of a case that stand out most from their neighbours in their stack.

        Only long stacks get any. Sections do not, since they lie so far apart that all differ from their neighbours. A
        case with no long stack keeps its `priors`.
        """
        listing, size = self._images.listing(row), (_COMPARED_SIDE, _COMPARED_SIDE)
        assert listing
        numbers, stacks = self._images.numbers(np.array([row])), listing.stacks.indices(listing.used)
        log_chances = np.full(len(numbers), -np.inf)
        lengths = np.bincount(stacks, ~listing.stacks.are_sections(listing.used))
        for stack in np.flatnonzero(lengths > _LONG_STACK * self.per_case):
            images = map(self._images.image, numbers[stacks == stack].tolist())
            changes = local_changes(np.array([image.resize(size, Image.Resampling.BOX) for image in images], np.int16))
            log_chances[stacks == stack] = np.log(_FALL_BY_RANK) * np.argsort(np.argsort(-changes, kind="stable"))
        return softmax(log_chances) if np.isfinite(log_chances).any() else priors


def local_changes(pixels: np.ndarray) -> np.ndarray:
    """Return for each image (N, H, W, 3) how much brighter or darker it is than both neighbours, in summed squares.

    An edge that moves steadily through the images lies between its neighbours' values, and so does not count.
    """
    places = np.arange(len(pixels))
    before, after = (pixels[np.clip(places + side * _NEIGHBOUR_DISTANCE, 0, len(pixels) - 1)] for side in (-1, 1))
    beyond = np.maximum(pixels - np.maximum(before, after), np.minimum(before, after) - pixels).clip(0)
    return np.square(beyond, dtype=np.float32).sum(axis=(1, 2, 3))
