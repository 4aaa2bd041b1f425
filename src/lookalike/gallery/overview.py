"""A gallery as a whole: its cases on shelves and on a plane, and how similar they usually are."""

import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from lancedb.expr import Expr

from lookalike.data.labels import LabelKind
from lookalike.data.labels.text import folded
from lookalike.gallery.filters import Filters
from lookalike.gallery.maintenance import Memo
from lookalike.gallery.store import Gallery, as_unicode, matrix
from lookalike.io.slides import box_of
from lookalike.metrics.embedding import MOST_POINTS, kmeans, placed_among, plane_layout

T = TypeVar("T")
MOST_PLACED = 200_000
_CASES_FOR_CENTRES, _CASES_FOR_THE_SCALE = 3000, 100


class Overview:
    def __init__(self, gallery: Gallery, filters: Filters, kind: LabelKind, shown_id: Callable[[str], str]) -> None:
        """Cases come in the order of their `shown_id`. That of the stored ones would give away hidden names."""
        self._gallery, self._filters, self._kind, self._shown_id = gallery, filters, kind, shown_id
        self._memo = Memo()

    def shelves(
        self, where: Sequence[str], name: str, by: str | None, clusters: int | None, ids: Sequence[str] = ()
    ) -> tuple[pa.ChunkedArray, dict[str, np.ndarray]]:
        """The ids of the cases that pass, and each shelf's places among them.

        A cluster starts with its most typical cases. All else is in the order of the ids, which is a random one.
        """
        stored, passing = self._filters.columns()[by] if by else "label", self._filters.expression(where)
        if ids:
            passing = _both(passing, self._gallery.among("id", ids))
        rows = self._gallery.select(["id", stored], passing)
        if name:
            names = self._cached("names", self._names)
            named = names["id"].filter(pc.match_substring(names["name"], folded(name)))
            rows = rows.filter(pc.is_in(rows["id"], named.combine_chunks()))
        if clusters and len(rows):
            found = self._cached("clusters", lambda: self._clusters(clusters), clusters)
            found = found.filter(pc.is_in(found["id"], rows["id"].combine_chunks()))
            return found["id"], {str(key): own for key, own in sorted(_places_by(found["cluster"]).items())}
        rows = rows.take(pc.index_in(self._cached("order", self._order), rows["id"].combine_chunks()).drop_null())
        if not by:
            return rows["id"], {"": np.arange(len(rows))} if len(rows) else {}
        shelves = defaultdict(list)
        for cell, own in _places_by(rows[stored]).items():
            for key in self._kind.parts(cell) if by == "label" else [cell]:
                shelves[key].append(own)
        keys = sorted((key for key in self._filters.choices(by) if key in shelves), key=lambda key: not key)
        return rows["id"], {key: np.sort(np.concatenate(shelves[key])) for key in keys}

    def landmarks(self) -> tuple[pa.Table, np.ndarray]:
        """The id and vector of a sample, and its places by t-SNE."""

        def laid_out() -> tuple[pa.Table, np.ndarray]:
            rows = self._gallery.sample(["id", "vector"], MOST_POINTS).sort_by("id")
            return rows, plane_layout(matrix(rows["vector"]))

        return self._cached("landmarks", laid_out)

    def plane(self) -> tuple[pa.Array, np.ndarray]:
        """Ids, and their places from 0 to 1. The time of t-SNE stays the same, since it lays out only the landmarks."""

        def placed() -> tuple[pa.Array, np.ndarray]:
            (landmarks, places), bound = self.landmarks(), self._gallery.sample(["id"], MOST_PLACED)["id"]
            vectors, ids, found = matrix(landmarks["vector"]), [landmarks["id"].combine_chunks()], [places]

            def place(batch: pa.Table) -> tuple[pa.Array, np.ndarray]:
                batch = batch.filter(pc.invert(pc.is_in(batch["id"], ids[0])))
                batch = batch.filter(pc.less_equal(batch["id"], last))
                return batch["id"].combine_chunks(), placed_among(matrix(batch["vector"]), vectors, places)

            last = pc.max(bound)
            for own, at in self._gallery.map_batches(["id", "vector"], place) if len(landmarks) else ():
                ids.append(own)
                found.append(at)
            return pa.concat_arrays(ids), np.concatenate(found)

        return self._cached("plane", placed)

    def scale(self) -> tuple[float, float] | None:
        """The median similarity of two cases of different groups, and that of a case and its nearest such."""

        def measured() -> tuple[float, float] | None:
            fields = ["id", "group", "vector"]
            sample = self._gallery.sample(fields, _CASES_FOR_THE_SCALE)
            known, vectors = _groups_of(sample), matrix(sample["vector"])

            def against(batch: pa.Table) -> np.ndarray:
                own, theirs = (pc.index_in(_groups_of(one), known).fill_null(-1).to_numpy() for one in (sample, batch))
                return np.where(own[:, None] == theirs, -np.inf, vectors @ matrix(batch["vector"]).T)

            if not np.isfinite(pairs := against(sample)).any():
                return None
            nearest = np.max(self._gallery.map_batches(fields, lambda batch: against(batch).max(axis=1)), axis=0)
            return float(np.median(pairs[np.isfinite(pairs)])), float(np.median(nearest))

        return self._cached("scale", measured)

    def _order(self) -> pa.Array:
        ids = self._gallery.select(["id"])["id"].combine_chunks()
        return ids.take(pc.sort_indices(pa.array(map(self._shown_id, ids.to_pylist()), pa.string())))

    def _names(self) -> pa.Table:
        rows = self._gallery.select(["id", "path"])
        names = (folded(name_of(Path(os.fsdecode(path)))) for path in rows["path"].to_pylist())
        return pa.table({"id": rows["id"], "name": pa.array(names, pa.string())})

    def _clusters(self, count: int) -> pa.Table:
        """Each case's id and cluster, from 1 for the largest. The nearest to their centres come first."""
        sample = matrix(self._gallery.sample(["id", "vector"], _CASES_FOR_CENTRES).sort_by("id")["vector"])
        found = kmeans(sample, count, most_restarts=3)
        centres = np.stack([sample[found == one].mean(axis=0) for one in np.unique(found)])
        centres /= np.linalg.norm(centres, axis=1, keepdims=True).clip(1e-9)

        def assign(batch: pa.Table) -> pa.Table:
            nearness = matrix(batch["vector"]) @ centres.T
            return pa.table({"id": batch["id"], "centre": nearness.argmax(axis=1), "nearness": nearness.max(axis=1)})

        rows = pa.concat_tables(self._gallery.map_batches(["id", "vector"], assign))
        numbers = 1 + np.argsort(-np.bincount(centre := rows["centre"].to_numpy()), kind="stable").argsort()
        rows = rows.append_column("cluster", pa.array(numbers[centre]))
        return rows.sort_by([("nearness", "descending"), ("id", "ascending")]).select(["id", "cluster"])

    def _cached(self, name: str, make: Callable[[], T], key: Hashable = None) -> T:
        """Until the key or the table changes. A label's edit moves no vector."""
        return self._memo.get(name, (self._gallery.version, key), make)


def name_of(path: Path) -> str:
    """As a page shows a case."""
    return as_unicode(f"{path.parent.name} at {box[0]}, {box[1]}" if (box := box_of(path)) else path.name)


def _both(first: Expr | None, second: Expr) -> Expr:
    return second if first is None else first & second


def _groups_of(rows: pa.Table) -> pa.Array:
    """A case without one is a group of its own."""
    return pc.if_else(pc.equal(rows["group"], ""), rows["id"], rows["group"]).combine_chunks()


def _places_by(column: pa.ChunkedArray) -> dict[Any, np.ndarray]:
    coded = column.combine_chunks().dictionary_encode()
    codes = coded.indices.to_numpy()
    places = np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])
    return dict(zip(coded.dictionary.to_pylist(), places, strict=False))
