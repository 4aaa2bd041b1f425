"""One version of a small gallery, held in memory. A search of the table takes milliseconds, and a page makes many."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pyarrow.compute as pc
from lancedb.expr import Expr

from lookalike.gallery.case import GalleryCase
from lookalike.gallery.edited import EditedGallery
from lookalike.gallery.store import matrix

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
