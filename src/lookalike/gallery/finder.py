"""Finding a gallery's cases by id or by nearness: in memory while the gallery is small, and otherwise in its table."""

import threading
from collections.abc import Callable, Sequence
from functools import cached_property, partial, reduce
from operator import and_

import numpy as np
import pyarrow.compute as pc
from lancedb.expr import Expr, col

from lookalike.gallery import nearest
from lookalike.gallery.edited import EditedGallery
from lookalike.gallery.store import GalleryCase, NoSuchCase, matrix

# --- One version of a small gallery, held in memory. A search of the table takes milliseconds, and a page makes many.

MOST_FILTERS = 64
Exclusions = Sequence[tuple[str, str]]
"""Pairs of a field and a value that no case may have."""


class InMemory:
    def __init__(self, gallery: EditedGallery) -> None:
        rows = gallery.stored(["id", "vector", *gallery.case_fields()])
        self._gallery, self.vectors = gallery, matrix(rows["vector"])
        self._rows = rows.drop_columns("vector").combine_chunks()
        self._passing: dict[int, tuple[Expr, np.ndarray]] = {}

    def cases(self, ids: Sequence[str]) -> list[GalleryCase]:
        return self._cases([self._places[one] for one in ids if one in self._places])

    def vectors_of(self, ids: Sequence[str]) -> dict[str, np.ndarray]:
        return {one: self.vectors[self._places[one]] for one in ids if one in self._places}

    def ranking(self, vector: np.ndarray, excluded: Exclusions) -> tuple[np.ndarray, np.ndarray]:
        """The rows that are not excluded, and all rows' similarities."""
        allowed = np.ones(len(self.vectors), bool)
        for field in {field for field, _ in excluded}:
            values = pc.cast([value for own, value in excluded if own == field], "string")
            allowed &= ~pc.is_in(self._rows[field], values).to_numpy()
        return np.flatnonzero(allowed), self.vectors @ vector.astype(np.float32)

    def nearest(
        self, ranking: tuple[np.ndarray, np.ndarray], count: int, where: Expr | None
    ) -> list[tuple[GalleryCase, float]]:
        rows, similarities = ranking
        if where is not None:
            rows = rows[self._passes(where)[rows]]
        if count < len(rows):
            rows = np.sort(rows[np.argpartition(-similarities[rows], count)[:count]])
        rows = rows[np.argsort(-similarities[rows], kind="stable")]
        return list(zip(self._cases(rows.tolist()), similarities[rows].tolist(), strict=True))

    @cached_property
    def _places(self) -> dict[str, int]:
        return {one: place for place, one in enumerate(self._rows["id"].to_pylist())}

    def _cases(self, rows: list[int]) -> list[GalleryCase]:
        return self._gallery.as_cases(self._rows.take(rows)) if rows else []

    def _passes(self, where: Expr) -> np.ndarray:
        """The table decides, so that a filter means the same for a gallery of any size."""
        if (known := self._passing.get(id(where))) is None:
            ids = self._gallery.stored(["id"], where)["id"].combine_chunks()
            # The filter is kept too, so that no other gets its address.
            known = where, pc.is_in(self._rows["id"], ids).to_numpy()
            self._passing = dict(list(self._passing.items())[-MOST_FILTERS:]) | {id(where): known}
        return known[1]


# --- Cases by their id, or by their nearness to a vector: from memory while the gallery is small, else from its table.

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
