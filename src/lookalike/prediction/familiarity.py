"""The test of whether a single image is unlike a set of known images."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from lookalike.errors import LookalikeError
from lookalike.inference.encoded import Encoded
from lookalike.inference.whitening import whitening_of
from lookalike.storage.atomic import write_bytes

FAMILIARITY_FILE = "familiarity.safetensors"
FEWEST_IMAGES = 8
CANNOT_FLAG = "The run has too few images to recognise an image that is unlike them, so none is flagged."
_SHARE_FLAGGED = 0.05
# The share of ordinary images that a prediction flags as unfamiliar. It is lower than the share that a search flags
# (`_SHARE_FLAGGED`), since a flagged image gets no prediction.
SHARE_UNFAMILIAR = 0.01


@dataclass(frozen=True)
class Familiarity:
    """A test of whether an image is unlike a set of known images.

    An image is unfamiliar if the Mahalanobis distance of its appearance (its mean frozen features) from the known
    images' appearances exceeds `limit`.
    """

    mean: np.ndarray
    whitening: np.ndarray
    limit: np.ndarray

    @classmethod
    def fit(cls, appearances: np.ndarray, ordinary: np.ndarray, share: float = _SHARE_FLAGGED) -> "Familiarity":
        """Fit the test to the known images' `appearances`, and set its limit to flag `share` of the `ordinary` images.

        `ordinary` holds the appearances of images of the same kind that are not among the known images.
        """
        whitening = whitening_of(appearances)
        unlimited = cls(appearances.mean(axis=0), whitening, np.array([np.inf]))
        return replace(unlimited, limit=unlimited.limit_for(ordinary, share))

    def limit_for(self, ordinary: np.ndarray, share: float) -> np.ndarray:
        """Return the distance (1,) that about `share` of new images exceed, if they are like the `ordinary` images."""
        rank = min(len(ordinary), math.ceil((1 - share) * (len(ordinary) + 1)))
        return np.sort(self.distances(ordinary))[rank - 1 : rank]

    @classmethod
    def for_predictions(cls, known: Encoded, new: Encoded) -> "Familiarity | None":
        """Fit the test that withholds a prediction, or return None if the images are too few."""
        can_tell = min(len(known.vectors), len(new.vectors)) >= FEWEST_IMAGES
        return cls.fit(known.appearances, new.appearances, SHARE_UNFAMILIAR) if can_tell else None

    def distances(self, appearances: np.ndarray) -> np.ndarray:
        return np.linalg.norm((appearances - self.mean) @ self.whitening, axis=1)

    def is_unfamiliar(self, appearances: np.ndarray) -> np.ndarray:
        # The limit is the distance of one ordinary image, which rounding must not push beyond it.
        return self.distances(appearances) > self.limit * (1 + 1e-4)

    def write(self, folder: Path) -> None:
        write_bytes(folder / FAMILIARITY_FILE, save(vars(self)))

    @classmethod
    def read(cls, folder: Path) -> "Familiarity | None":
        try:
            return cls(**load((folder / FAMILIARITY_FILE).read_bytes()))
        except FileNotFoundError:
            return None
        except (OSError, SafetensorError, TypeError) as error:
            raise LookalikeError(
                f"{folder / FAMILIARITY_FILE} is damaged. Delete it, and run `lookalike index` again."
            ) from error
