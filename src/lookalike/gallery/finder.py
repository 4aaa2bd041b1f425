"""Cases by their id, or by their nearness to a vector: from memory while the gallery is small, else from its table."""

import threading
from collections.abc import Callable, Sequence
from functools import cached_property, partial, reduce
from operator import and_

import numpy as np
from lancedb.expr import Expr, col

from lookalike.gallery import nearest
from lookalike.gallery.case import GalleryCase, NoSuchCase
from lookalike.gallery.edited import EditedGallery
from lookalike.gallery.in_memory import Exclusions, InMemory
from lookalike.gallery.store import matrix

MOST_BYTES_HELD, _CASES_FOR_THE_MEAN = 2**28, 5000
Nearest = Callable[[int, Expr | None, int | None], list[tuple[GalleryCase, float]]]
"""From a count, a filter and the index's probes to cases and their similarities, best first."""


class Finder:
    """For one version of the gallery."""

    def __init__(self, gallery: EditedGallery) -> None:
        self._gallery, self.count = gallery, len(gallery)
        is_small = self.count < nearest.FEWEST_CASES_FOR_AN_INDEX and not gallery.notes["index"]
        self._held = InMemory(gallery) if is_small else None
        self._lock = threading.Lock()

    def hold(self, dim: int) -> None:
        """For a caller with many exact searches to make. A single one is quicker in a large gallery's table."""
        with self._lock:
            if self._held is None and 4 * dim * self.count <= MOST_BYTES_HELD:
                self._held = InMemory(self._gallery)

    def cases(self, ids: Sequence[str]) -> list[GalleryCase]:
        """In their order."""
        if len(found := (self._held or self._gallery).cases(ids)) < len(ids):
            raise NoSuchCase
        return found

    def vectors(self, ids: Sequence[str]) -> dict[str, np.ndarray]:
        if self._held:
            found = self._held.vectors_of(ids)
        else:
            rows = self._gallery.select(["id", "vector"], self._gallery.among("id", ids))
            found = dict(zip(rows["id"].to_pylist(), matrix(rows["vector"]), strict=True))
        if not found.keys() >= set(ids):
            raise NoSuchCase
        return found

    @cached_property
    def mean(self) -> np.ndarray:
        vectors = matrix(self._gallery.sample(["vector"], _CASES_FOR_THE_MEAN)["vector"])
        return vectors.sum(axis=0) / max(len(vectors), 1)

    def near(self, vector: np.ndarray, excluded: Exclusions) -> Nearest:
        excluded = [(field, value) for field, value in excluded if value]
        if not (held := self._held):
            return partial(self._in_table, vector, [col(field) != value for field, value in excluded])
        ranking = held.ranking(vector, excluded)
        return lambda count, where, _: held.nearest(ranking, count, where)

    def _in_table(
        self, vector: np.ndarray, terms: list[Expr], count: int, where: Expr | None, probes: int | None
    ) -> list[tuple[GalleryCase, float]]:
        terms = terms if where is None else [where, *terms]
        return nearest.nearest_cases(self._gallery, vector, count, reduce(and_, terms) if terms else None, probes)
