"""The parts of a finished embedding, and how much each counts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lookalike.errors import LookalikeError, Message


@dataclass(frozen=True)
class Subspaces:
    sizes: list[int]
    weights: list[float]
    """Each one's share of the similarity."""
    has_appearance: bool = False
    """If so, that is the last, and the others are trained."""
    knows_classes: bool = True

    @property
    def dim(self) -> int:
        return sum(self.sizes)

    @property
    def trained(self) -> int:
        return len(self.sizes) - self.has_appearance

    @property
    def names(self) -> list[str]:
        numbered = [f"subspace {number + 1}" for number in range(self.trained)]
        only = "diagnosis" if self.knows_classes else "content"
        return ([only] if self.trained == 1 else numbered) + ["appearance"] * self.has_appearance

    def shares(self, weights: Sequence[float] | None = None, appearance: float | None = None) -> list[float]:
        """The weights that a user asked for, with a sum of 1. `weights` may leave out appearance's."""
        weights, trained = weights or self.weights[: self.trained], self.trained
        if len(weights) not in (trained, len(self.sizes)) or min(weights) < 0 or not 0 < sum(weights) < math.inf:
            problem = f"The weights must be {len(self.sizes)} numbers, one for each subspace"
            raise LookalikeError(Message(f"{problem}, none negative and not all 0."))
        if appearance is not None:
            self._check_appearance(appearance, len(weights))
        shares = [weight / sum(weights) for weight in weights]
        if len(shares) == len(self.sizes):
            return shares
        share = self.weights[-1] if appearance is None else appearance
        return [*((1 - share) * own for own in shares), share]

    def scales(self, shares: Sequence[float]) -> np.ndarray:
        """(D,): multiplying the terms of a dot product by these gives the subspaces those shares."""
        ratios = [share / weight if weight else 0 for share, weight in zip(shares, self.weights, strict=True)]
        return np.repeat(ratios, self.sizes).astype(np.float32)

    def sums(self, values: np.ndarray) -> np.ndarray:
        """Sum the last axis within each subspace, from D values to K."""
        return np.add.reduceat(values, np.cumsum([0, *self.sizes[:-1]]), axis=-1)

    def normalising_scales(self, vectors: np.ndarray, shares: Sequence[float]) -> np.ndarray:
        """(..., D): the factors that bring the squared length of each subspace of `vectors` to its share."""
        squares = np.maximum(self.sums(vectors**2), 1e-24)
        return np.repeat(np.sqrt(np.array(shares) / squares), self.sizes, axis=-1)

    def _check_appearance(self, appearance: float, weights: int) -> None:
        if not 0 <= appearance <= 1:
            raise LookalikeError(Message(f"The appearance is a share from 0 to 1, such as 0.5, not {appearance:g}."))
        if appearance and not self.has_appearance:
            raise LookalikeError(
                Message(
                    "This model has no appearance subspace. Train one with the default method and without "
                    "--subspaces, or with --set embedding.appearance=0.25."
                )
            )
        if weights > self.trained:
            raise LookalikeError(Message("The last weight is the appearance's too. Give only one of the two."))
