"""Whether a query looks like the gallery's images at all: its Mahalanobis distance from their appearances."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from lookalike.errors import LookalikeError
from lookalike.inference.whitening import whitening_of
from lookalike.storage.atomic import write_bytes

FILE = "familiarity.safetensors"
FEWEST_IMAGES = 8
_SHARE_FLAGGED = 0.05


@dataclass(frozen=True)
class Familiarity:
    mean: np.ndarray
    whitening: np.ndarray
    limit: np.ndarray

    @classmethod
    def fit(cls, appearances: np.ndarray, ordinary: np.ndarray, share: float = _SHARE_FLAGGED) -> "Familiarity":
        """`ordinary` are appearances that are not among the others, of which that `share` is to be flagged."""
        whitening = whitening_of(appearances)
        unlimited = cls(appearances.mean(axis=0), whitening, np.array([np.inf]))
        # This rank gives a new image the wanted chance of lying beyond it.
        rank = min(len(ordinary), math.ceil((1 - share) * (len(ordinary) + 1)))
        return cls(unlimited.mean, whitening, np.sort(unlimited.distances(ordinary))[rank - 1 : rank])

    def distances(self, appearances: np.ndarray) -> np.ndarray:
        return np.linalg.norm((appearances - self.mean) @ self.whitening, axis=1)

    def is_unfamiliar(self, appearances: np.ndarray) -> np.ndarray:
        return self.distances(appearances) > self.limit * (1 + 1e-4)

    def write(self, folder: Path) -> None:
        write_bytes(folder / FILE, save(vars(self)))

    @classmethod
    def read(cls, folder: Path) -> "Familiarity | None":
        try:
            return cls(**load((folder / FILE).read_bytes()))
        except FileNotFoundError:
            return None
        except (OSError, SafetensorError, TypeError) as error:
            raise LookalikeError(f"{folder / FILE} is damaged. Delete it, and run `lookalike index` again.") from error
