"""Views of a whole gallery: its cases by facet, a two-dimensional map, and typical similarities between cases."""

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
from lookalike.io.video import frame_title
from lookalike.metrics.embedding import MOST_LAYOUT_POINTS, kmeans, placed_among, plane_layout

T = TypeVar("T")
MOST_PLACED = 200_000
_CASES_FOR_CENTRES, _CASES_FOR_THE_SCALE = 3000, 100


class Overview:
    """Computes the views of a whole gallery that the web page shows, and caches them until the gallery changes."""

    def __init__(self, gallery: Gallery, filters: Filters, kind: LabelKind, shown_id: Callable[[str], str]) -> None:
        """`shown_id` turns a stored id into the id that the web page shows, by which the cases are ordered.

        Ordering by the stored ids, which are hashes of the paths, could reveal hidden file names.
        """
        self._gallery, self._filters, self._kind, self._shown_id = gallery, filters, kind, shown_id
        self._memo = Memo()

    def shelves(
        self, where: Sequence[str], name: str, by: str | None, clusters: int | None, ids: Sequence[str] = ()
    ) -> tuple[pa.ChunkedArray, dict[str, np.ndarray]]:
        """Return the ids of the cases that pass the filters, and the positions of each facet's cases among them.

        A facet is one value of the column `by`, or one of `clusters` clusters. A cluster starts with its most typical
        cases. Other facets are in the order of the shown ids, which is effectively random.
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
            clustered = self._cached("clusters", lambda: self._clusters(clusters), clusters)
            clustered = clustered.filter(pc.is_in(clustered["id"], rows["id"].combine_chunks()))
            return clustered["id"], {
                str(key): positions for key, positions in sorted(_places_by(clustered["cluster"]).items())
            }
        rows = rows.take(pc.index_in(self._cached("order", self._order), rows["id"].combine_chunks()).drop_null())
        if not by:
            return rows["id"], {"": np.arange(len(rows))} if len(rows) else {}
        facets = defaultdict(list)
        for cell, positions in _places_by(rows[stored]).items():
            for key in self._kind.parts(cell) if by == "label" else [cell]:
                facets[key].append(positions)
        keys = sorted((key for key in self._filters.choices(by) if key in facets), key=lambda key: not key)
        return rows["id"], {key: np.sort(np.concatenate(facets[key])) for key in keys}

    def landmarks(self) -> tuple[pa.Table, np.ndarray]:
        """Return the ids and vectors of a sample of the cases, and their two-dimensional positions from t-SNE."""

        def laid_out() -> tuple[pa.Table, np.ndarray]:
            rows = self._gallery.sample(["id", "vector"], MOST_LAYOUT_POINTS).sort_by("id")
            return rows, plane_layout(matrix(rows["vector"]))

        return self._cached("landmarks", laid_out)

    def plane(self) -> tuple[pa.Array, np.ndarray]:
        """Return the ids of the cases on the map, and their two-dimensional positions between 0 and 1.

        t-SNE lays out only a sample (the landmarks), so its time does not grow with the gallery. The other cases are
        placed among their nearest landmarks.
        """

        def placed() -> tuple[pa.Array, np.ndarray]:
            (landmarks, places), bound = self.landmarks(), self._gallery.sample(["id"], MOST_PLACED)["id"]
            vectors, ids, positions = matrix(landmarks["vector"]), [landmarks["id"].combine_chunks()], [places]

            def place(batch: pa.Table) -> tuple[pa.Array, np.ndarray]:
                batch = batch.filter(pc.invert(pc.is_in(batch["id"], ids[0])))
                batch = batch.filter(pc.less_equal(batch["id"], last))
                return batch["id"].combine_chunks(), placed_among(matrix(batch["vector"]), vectors, places)

            last = pc.max(bound)
            for batch_ids, batch_positions in (
                self._gallery.map_batches(["id", "vector"], place) if len(landmarks) else ()
            ):
                ids.append(batch_ids)
                positions.append(batch_positions)
            return pa.concat_arrays(ids), np.concatenate(positions)

        return self._cached("plane", placed)

    def scale(self) -> tuple[float, float] | None:
        """Return two reference similarities that help a user to judge a score, or None if there is only one group.

        The first is the median similarity of two cases from different groups. The second is the median similarity of a
        case to its nearest case from another group.
        """

        def measured() -> tuple[float, float] | None:
            fields = ["id", "group", "vector"]
            sample = self._gallery.sample(fields, _CASES_FOR_THE_SCALE)
            known, vectors = _groups_of(sample), matrix(sample["vector"])

            def against(batch: pa.Table) -> np.ndarray:
                sample_groups, batch_groups = (
                    pc.index_in(_groups_of(rows), known).fill_null(-1).to_numpy() for rows in (sample, batch)
                )
                return np.where(sample_groups[:, None] == batch_groups, -np.inf, vectors @ matrix(batch["vector"]).T)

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
        """Return each case's id and k-means cluster, with the cases that are nearest to their centres first.

        The clusters are numbered from 1 in order of decreasing size.
        """
        sample = matrix(self._gallery.sample(["id", "vector"], _CASES_FOR_CENTRES).sort_by("id")["vector"])
        assigned = kmeans(sample, count, most_restarts=3)
        centres = np.stack([sample[assigned == cluster].mean(axis=0) for cluster in np.unique(assigned)])
        centres /= np.linalg.norm(centres, axis=1, keepdims=True).clip(1e-9)

        def assign(batch: pa.Table) -> pa.Table:
            nearness = matrix(batch["vector"]) @ centres.T
            return pa.table({"id": batch["id"], "centre": nearness.argmax(axis=1), "nearness": nearness.max(axis=1)})

        rows = pa.concat_tables(self._gallery.map_batches(["id", "vector"], assign))
        numbers = 1 + np.argsort(-np.bincount(centre := rows["centre"].to_numpy()), kind="stable").argsort()
        rows = rows.append_column("cluster", pa.array(numbers[centre]))
        return rows.sort_by([("nearness", "descending"), ("id", "ascending")]).select(["id", "cluster"])

    def _cached(self, name: str, make: Callable[[], T], key: Hashable = None) -> T:
        """Return the cached value, calling `make` again if `key` or the gallery's table has changed.

        Label edits do not invalidate the value, since they change no vector.
        """
        return self._memo.get(name, (self._gallery.version, key), make)


def name_of(path: Path) -> str:
    """Return the name under which the web page shows a case: its file name, or a tile's or frame's file and place."""
    if title := frame_title(path):
        return as_unicode(f"{path.parent.name}, {title}")
    return as_unicode(f"{path.parent.name} at {box[0]}, {box[1]}" if (box := box_of(path)) else path.name)


def _both(first: Expr | None, second: Expr) -> Expr:
    return second if first is None else first & second


def _groups_of(rows: pa.Table) -> pa.Array:
    """Return each row's group. A case without a group gets its id, and so forms a group by itself."""
    return pc.if_else(pc.equal(rows["group"], ""), rows["id"], rows["group"]).combine_chunks()


def _places_by(column: pa.ChunkedArray) -> dict[Any, np.ndarray]:
    """Return, for each distinct value of the column, the positions of the rows that have it."""
    coded = column.combine_chunks().dictionary_encode()
    codes = coded.indices.to_numpy()
    places = np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])
    return dict(zip(coded.dictionary.to_pylist(), places, strict=False))
