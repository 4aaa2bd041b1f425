"""Class-balanced batches."""

import numpy as np
from pydantic import Field

from lookalike.settings import Settings

_SAMPLED_OF_A_CLASS = 5


class BatchSettings(Settings):
    classes: int = Field(16, ge=1)
    """Slots in a batch. A class takes several when there are fewer classes than slots."""
    per_class: int = Field(4, ge=1)
    class_power: float = Field(0.5, ge=0, le=1)
    """A class is drawn in proportion to its size to this power: 0 is uniform, 1 follows the data."""
    images_per_case: int | None = Field(None, ge=1, le=256)
    """How many images a step draws from a case of many."""

    @property
    def size(self) -> int:
        return self.classes * self.per_class

    @property
    def images(self) -> int:
        return self.size * (self.images_per_case or 1)


class BalancedSampler:
    def __init__(self, rows: np.ndarray, labels: np.ndarray, settings: BatchSettings) -> None:
        """Draw from `rows`; `labels` is indexed by row."""
        self.settings = settings
        _, sizes = np.unique(labels[rows], return_counts=True)
        members = np.split(rows[np.argsort(labels[rows], kind="stable")], np.cumsum(sizes)[:-1])
        # An image with no classmate could only be paired with itself.
        self._members = [rows for rows in members if len(rows) > 1] or members
        weights = np.array([len(rows) for rows in self._members]) ** float(settings.class_power)
        self._shares = weights / weights.sum()

    def draw(self, rng: np.random.Generator) -> np.ndarray:
        """The rows of one batch. An image repeats only when its class has too few."""
        # Systematic sampling gives each class its expected number of slots, rounded up or down.
        order = rng.permutation(len(self._members))
        marks = (rng.random() + np.arange(self.settings.classes)) / self.settings.classes
        chosen = order[np.searchsorted(np.cumsum(self._shares[order])[:-1], marks, side="right")]
        batch = []
        for index, slots in zip(*np.unique(chosen, return_counts=True), strict=True):
            members, wanted = self._members[index], slots * self.settings.per_class
            batch.append(np.resize(rng.choice(members, min(wanted, len(members)), replace=False), wanted))
        return np.concatenate(batch)

    def draw_rates(self) -> tuple[np.ndarray, np.ndarray]:
        """The rows that can be drawn, and the share of all draws that each gets."""
        sizes = [len(rows) for rows in self._members]
        return np.concatenate(self._members), np.repeat(self._shares / sizes, sizes)


def at_most(count: int, rows: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """A random choice of the rows that leaves no class out."""
    shuffled = np.random.default_rng(0).permutation(rows)
    return np.union1d(shuffled[:count], shuffled[np.unique(labels[shuffled], return_index=True)[1]])


def with_classmates(count: int, rows: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """About `count` of the rows at random. Of very many classes it takes only some, so that queries keep classmates."""
    if len(rows) <= count:
        return rows
    classes = np.random.default_rng(0).permutation(np.unique(labels[rows]))[: count // _SAMPLED_OF_A_CLASS]
    return at_most(count, rows[np.isin(labels[rows], classes)], labels)
