"""The labels of some images as numbers, and the relevance between two of them."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

UNKNOWN = -1
# A grade's neighbours each get a tenth of its target, and the others next to nothing.
_FALL_OF_A_TARGET = 2.0


@dataclass(frozen=True)
class Labels:
    """One class for each image. Two images are alike if it is the same, and else not at all."""

    numbers: np.ndarray
    """(N,) each image's class. Batches, folds and per-class metrics go by it."""
    names: list[str]
    """By number. A model's classes come first."""
    is_graded: ClassVar[bool] = False
    """Whether a relevance can lie between 0 and 1."""

    def __getitem__(self, rows: np.ndarray | slice) -> Self:
        arrays: dict[str, Any] = {name: own[rows] for name, own in vars(self).items() if isinstance(own, np.ndarray)}
        return replace(self, **arrays)

    def matches(self, other: Self) -> np.ndarray:
        """(N, M) whether one image is a right neighbour for the other."""
        return self.numbers[:, None] == other.numbers

    def relevance(self, other: Self) -> np.ndarray:
        """(N, M) from 0 to 1, and NaN where the labels cannot tell."""
        return self.matches(other).astype(np.float32)

    def have(self, number: int) -> np.ndarray:
        return self.numbers == number

    def truths(self, classes: int) -> np.ndarray:
        """What a model of so many classes should answer, as `questions` takes it."""
        return self.numbers

    def targets(self, classes: int) -> np.ndarray:
        """What its training aims at: class numbers (N,), or probabilities (N, C)."""
        return self.truths(classes)


@dataclass(frozen=True)
class Grades(Labels):
    """Relevance falls evenly from 1 for the same grade to 0 between the lowest and the highest."""

    places: tuple[int, ...]
    """By number, each grade's place in the order."""
    span: int
    is_graded: ClassVar[bool] = True

    def relevance(self, other: Self) -> np.ndarray:
        ours, theirs = (np.array(one.places, np.float32)[one.numbers] for one in (self, other))
        return 1 - np.abs(ours[:, None] - theirs) / self.span

    def targets(self, classes: int) -> np.ndarray:
        places = np.array(self.places, np.float32)
        weights = np.exp(-_FALL_OF_A_TARGET * (places[self.numbers, None] - places[:classes]) ** 2) + 1e-30
        return weights / weights.sum(axis=1, keepdims=True)


@dataclass(frozen=True)
class Findings(Labels):
    """Relevance is the overlap (Jaccard) of the findings known for both. `numbers` name each image's rarest."""

    marks: np.ndarray
    """(N, names): 1 for present, 0 for absent and `UNKNOWN`. One of the names stands for having none."""
    none: int
    is_graded: ClassVar[bool] = True

    def matches(self, other: Self) -> np.ndarray:
        return self._marked(1) @ other._marked(1).T > 0

    def relevance(self, other: Self) -> np.ndarray:
        both = self._marked(1) @ other._marked(1).T
        either = both + self._marked(1, with_none=False) @ other._marked(0, with_none=False).T
        either += self._marked(0, with_none=False) @ other._marked(1, with_none=False).T
        return np.divide(both, either, out=np.full_like(both, np.nan), where=either > 0)

    def have(self, number: int) -> np.ndarray:
        return self.marks[:, number] == 1

    def truths(self, classes: int) -> np.ndarray:
        return self.marks[:, :classes]

    def _marked(self, mark: int, with_none: bool = True) -> np.ndarray:
        marked = (self.marks == mark).astype(np.float32)
        return marked if with_none else np.delete(marked, self.none, axis=1)


def questions(truths: np.ndarray) -> list[np.ndarray]:
    """One among all classes, or one of two answers for each finding. Each has every image's answer, or `UNKNOWN`."""
    return [truths] if truths.ndim == 1 else list(truths.T.astype(np.int64))
