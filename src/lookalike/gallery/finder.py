"""Finding a gallery's cases by id or by similarity: in memory if the gallery is small, and otherwise in its table."""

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

MOST_FILTERS = 64
"""The number of recent filters whose results are cached."""
Exclusions = Sequence[tuple[str, str]]
"""Pairs of a field and a value. A case that has any of these values is left out of the search."""


MOST_BYTES_HELD, _CASES_FOR_THE_MEAN = 2**28, 5000
Nearest = Callable[[int, Expr | None, int | None], list[tuple[GalleryCase, float]]]
"""A search function that takes a count, a filter and the number of index partitions to probe.

The function returns the nearest cases with their similarities, the most similar first.
"""


class Finder:
    """Looks up the cases of one version of a gallery, by id or by similarity. Make a new finder after a change."""

    def __init__(self, gallery: EditedGallery) -> None:
        self._gallery, self.count = gallery, len(gallery)
        is_small = self.count < nearest.FEWEST_CASES_FOR_AN_INDEX and not gallery.notes["index"]
        self._in_memory = _InMemory(gallery) if is_small else None
        self._lock = threading.Lock()

    def hold(self, dim: int) -> None:
        """Load the gallery's `dim`-dimensional vectors into memory, unless they exceed `MOST_BYTES_HELD`.

        This pays off before many exact searches. A single search of a large gallery is quicker in its table.
        """
        with self._lock:
            if self._in_memory is None and 4 * dim * self.count <= MOST_BYTES_HELD:
                self._in_memory = _InMemory(self._gallery)

    def cases(self, ids: Sequence[str]) -> list[GalleryCase]:
        """Return the cases with these ids in the same order, and raise `NoSuchCase` if any is missing."""
        if len(cases := (self._in_memory or self._gallery).cases(ids)) < len(ids):
            raise NoSuchCase
        return cases

    def vectors(self, ids: Sequence[str]) -> dict[str, np.ndarray]:
        if self._in_memory:
            by_id = self._in_memory.vectors_of(ids)
        else:
            rows = self._gallery.select(["id", "vector"], self._gallery.among("id", ids))
            by_id = dict(zip(rows["id"].to_pylist(), matrix(rows["vector"]), strict=True))
        if not by_id.keys() >= set(ids):
            raise NoSuchCase
        return by_id

    @cached_property
    def mean(self) -> np.ndarray:
        """The mean of the gallery's vectors, estimated from a sample of the cases."""
        vectors = matrix(self._gallery.sample(["vector"], _CASES_FOR_THE_MEAN)["vector"])
        return vectors.sum(axis=0) / max(len(vectors), 1)

    def near(self, vectors: np.ndarray, exclusions: Sequence[Exclusions]) -> list[Nearest]:
        """For each of the vectors (Q, D), return a function that finds the nearest cases that are not excluded."""
        exclusions = [[(field, value) for field, value in excluded if value] for excluded in exclusions]
        if not (held := self._in_memory):
            return [
                partial(self._in_table, vector, [col(field) != value for field, value in excluded])
                for vector, excluded in zip(vectors, exclusions, strict=True)
            ]
        return [
            partial(held.nearest, held.other_than(excluded), similarities)
            for similarities, excluded in zip(vectors.astype(np.float32) @ held.vectors.T, exclusions, strict=True)
        ]

    def _in_table(
        self, vector: np.ndarray, terms: list[Expr], count: int, where: Expr | None, probes: int | None
    ) -> list[tuple[GalleryCase, float]]:
        terms = terms if where is None else [where, *terms]
        return nearest.nearest_cases(self._gallery, vector, count, reduce(and_, terms) if terms else None, probes)


class _InMemory:
    """One version of a gallery, held in memory.

    A search of the table takes milliseconds, which adds up because the web page makes many searches for one query.
    """

    def __init__(self, gallery: EditedGallery) -> None:
        rows = gallery.stored(["id", "vector", *gallery.case_fields()])
        self._gallery, self.vectors = gallery, matrix(rows["vector"])
        self._rows = rows.drop_columns("vector").combine_chunks()
        self._passing: dict[int, tuple[Expr, np.ndarray]] = {}
        self._found: dict[int, GalleryCase] = {}
        """The cases that earlier searches found, by row. Making a case from its row takes longer than finding it."""

    def cases(self, ids: Sequence[str]) -> list[GalleryCase]:
        return self._cases([self._places[case_id] for case_id in ids if case_id in self._places])

    def vectors_of(self, ids: Sequence[str]) -> dict[str, np.ndarray]:
        return {case_id: self.vectors[self._places[case_id]] for case_id in ids if case_id in self._places}

    def other_than(self, excluded: Exclusions) -> np.ndarray:
        """Return the numbers of the rows that are not excluded."""
        allowed = np.ones(len(self.vectors), bool)
        for field in {field for field, _ in excluded}:
            values = pc.cast([value for name, value in excluded if name == field], "string")
            allowed &= ~pc.is_in(self._rows[field], values).to_numpy()
        return np.flatnonzero(allowed)

    def nearest(
        self, rows: np.ndarray, similarities: np.ndarray, count: int, where: Expr | None, probes: int | None
    ) -> list[tuple[GalleryCase, float]]:
        """Return the `count` most similar of these `rows`. The search is exact, so `probes` has no effect."""
        if where is not None:
            rows = rows[self._passes(where)[rows]]
        if count < len(rows):
            rows = np.sort(rows[np.argpartition(-similarities[rows], count)[:count]])
        rows = rows[np.argsort(-similarities[rows], kind="stable")]
        return list(zip(self._cases(rows.tolist()), similarities[rows].tolist(), strict=True))

    @cached_property
    def _places(self) -> dict[str, int]:
        return {case_id: place for place, case_id in enumerate(self._rows["id"].to_pylist())}

    def _cases(self, rows: list[int]) -> list[GalleryCase]:
        if new := [row for row in rows if row not in self._found]:
            self._found.update(zip(new, self._gallery.as_stored_cases(self._rows.take(new)), strict=True))
        return self._gallery.with_edits([self._found[row] for row in rows])

    def _passes(self, where: Expr) -> np.ndarray:
        """Return a boolean array that says which rows pass the filter.

        LanceDB evaluates the filter, so that it means the same here as in a gallery that is too large for memory.
        """
        if (known := self._passing.get(id(where))) is None:
            ids = self._gallery.stored(["id"], where)["id"].combine_chunks()
            # The entry holds a reference to the filter, so that Python cannot reuse its `id` for another filter.
            known = where, pc.is_in(self._rows["id"], ids).to_numpy()
            self._passing = dict(list(self._passing.items())[-MOST_FILTERS:]) | {id(where): known}
        return known[1]
