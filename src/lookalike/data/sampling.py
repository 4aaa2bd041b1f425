"""Drawing class-balanced batches, and random subsets that keep the classes."""

import numpy as np
from pydantic import Field

from lookalike.settings import Settings

_SAMPLED_OF_A_CLASS = 5


class BatchSettings(Settings):
    """The size of a training batch, and how its cases are drawn from the classes."""

    classes: int = Field(16, ge=1)
    """The number of class slots in a batch. If there are fewer classes than slots, a class fills several."""
    per_class: int = Field(4, ge=1)
    """The number of cases that are drawn for each class slot."""
    shuffled: bool = False
    """Whether a batch is in random order, and not class by class. A head with BatchNorm needs this if the batch is
    divided among GPUs or passes, since it would otherwise subtract a class's own mean."""
    class_power: float = Field(0.5, ge=0, le=1)
    """A class is drawn in proportion to its size raised to this power.

    With 0 all classes are equally likely, and with 1 batches follow the data.
    """
    images_per_case: int | None = Field(None, ge=1, le=256)
    """The number of images that a training step draws from each case of many images."""

    @property
    def size(self) -> int:
        return self.classes * self.per_class

    @property
    def images(self) -> int:
        return self.size * (self.images_per_case or 1)


class BalancedSampler:
    """Draws batches that hold several cases of each chosen class, and favour rare classes."""

    def __init__(self, rows: np.ndarray, labels: np.ndarray, settings: BatchSettings) -> None:
        """Prepare to draw from the data set's `rows`. `labels` holds the class number of every row of the data set."""
        self.settings = settings
        _, sizes = np.unique(labels[rows], return_counts=True)
        members = np.split(rows[np.argsort(labels[rows], kind="stable")], np.cumsum(sizes)[:-1])
        # Classes of one image are left out, since that image could only be paired with itself.
        self._members = [rows for rows in members if len(rows) > 1] or members
        weights = np.array([len(rows) for rows in self._members]) ** float(settings.class_power)
        self._shares = weights / weights.sum()

    def draw(self, rng: np.random.Generator) -> np.ndarray:
        """Return the row indices of one batch. A case is repeated only if its class has too few to fill its slots."""
        # Systematic sampling gives each class its expected number of slots, rounded up or down.
        order = rng.permutation(len(self._members))
        points = (rng.random() + np.arange(self.settings.classes)) / self.settings.classes
        chosen = order[np.searchsorted(np.cumsum(self._shares[order])[:-1], points, side="right")]
        batch = []
        for index, slots in zip(*np.unique(chosen, return_counts=True), strict=True):
            members, wanted = self._members[index], slots * self.settings.per_class
            batch.append(np.resize(rng.choice(members, min(wanted, len(members)), replace=False), wanted))
        return rng.permutation(np.concatenate(batch)) if self.settings.shuffled else np.concatenate(batch)

    def draw_rates(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows that can be drawn, and each row's expected share of all draws."""
        sizes = [len(rows) for rows in self._members]
        return np.concatenate(self._members), np.repeat(self._shares / sizes, sizes)


def at_most(count: int, rows: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return `count` of the rows at random, plus one row of each class that would otherwise be missing."""
    shuffled = np.random.default_rng(0).permutation(rows)
    return np.union1d(shuffled[:count], shuffled[np.unique(labels[shuffled], return_index=True)[1]])


def evenly_over_classes(count: int, rows: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return `count` of the rows at random, with the classes taking turns for as long as they have rows left."""
    shuffled = np.random.default_rng(0).permutation(rows)
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    turns = np.arange(len(rows)) - np.searchsorted(labels[by_class], labels[by_class])
    return np.sort(by_class[np.argsort(turns, kind="stable")[:count]])


def with_classmates(count: int, rows: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return about `count` of the rows at random.

    If there are very many classes, only some classes are used, so that a chosen case still has others of its class.
    """
    if len(rows) <= count:
        return rows
    classes = np.random.default_rng(0).permutation(np.unique(labels[rows]))[: count // _SAMPLED_OF_A_CLASS]
    return at_most(count, rows[np.isin(labels[rows], classes)], labels)
