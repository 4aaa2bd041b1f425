"""Nearest-neighbour search in the gallery's table.

The search is exact until the gallery is large enough for an approximate index, and that index has been measured to
reach the wanted recall.
"""

import math
from typing import Any

import numpy as np
import pyarrow as pa
from lancedb.expr import Expr
from lancedb.index import IvfSq

from lookalike.console import note
from lookalike.gallery.store import Gallery, GalleryCase, matrix, plain_errors
from lookalike.inference.description import Subspaces

FEWEST_CASES_FOR_AN_INDEX = 50_000
_WANTED_RECALL, _TEST_QUERIES, _TEST_NEIGHBOURS = 0.995, 100, 10
_FEWEST_PROBES = 8
# The index returns this many times the wanted cases, which are then scored exactly. Without an appearance subspace, the
# vectors of one class lie closer together than the index's 8 bits can resolve.
_REFINE_FACTOR = 10
_GROWTH_BEFORE_A_NEW_INDEX = 2
_MEASURED_APPEARANCES = (0, 0.5, 0.75, 1)


def nearest_cases(
    gallery: Gallery, vector: np.ndarray, count: int, where: Expr | None, probes: int | None
) -> list[tuple[GalleryCase, float]]:
    """Return the `count` cases nearest to the vector with their similarities, the most similar first.

    `probes` is the number of index partitions to search. If it is None, the search is exact.
    """
    rows, length = _search(gallery, vector, count, gallery.case_fields(), probes, where), float(np.linalg.norm(vector))
    return [
        (case, length * (1 - distance))
        for case, distance in zip(gallery.as_cases(rows), rows["_distance"].to_pylist(), strict=True)
    ]


def probes_for(gallery: Gallery, appearance: float) -> int | None:
    """Return how many index partitions to search at this appearance share, or None if the search must be exact.

    A share that lies between two measured shares gets the larger of their two numbers.
    """
    if not (index := gallery.notes["index"]):
        return None
    if not (measured := index.get("probes_by_appearance")):
        return index["probes"]
    below = [probes for share, probes in measured if share <= appearance][-1]
    above = next(probes for share, probes in measured if share >= appearance)
    return max(below, above) if below and above else None


def update_index(gallery: Gallery, subspaces: Subspaces) -> None:
    """Build, rebuild or drop the approximate index to suit the gallery's size, and measure how many probes it needs."""
    count, index = len(gallery), gallery.notes["index"]
    if count < FEWEST_CASES_FOR_AN_INDEX:
        drop_index(gallery)
        return
    if not index or count > _GROWTH_BEFORE_A_NEW_INDEX * index["built_for"]:
        note(f"Building a search index of {count:,} cases.")
        gallery.write_notes(index=None)
        index = {"built_for": count, "partitions": round(math.sqrt(count))}
        config = IvfSq("dot", index["partitions"], max_iterations=20, sample_rate=64)
        with plain_errors(gallery.folder):
            gallery.table.create_index("vector", config=config)
    queries, partitions = matrix(gallery.sample(["vector"], _TEST_QUERIES)["vector"]), index["partitions"]
    probes, recall = _enough_probes(gallery, queries, partitions // 4)
    if subspaces.has_appearance:
        # The partitions were fitted at the model's default weights, so other appearance shares need more probes. Even
        # probing all partitions pays, since the index has a quarter of the bytes of the vectors.
        moved = {share: queries * subspaces.scales(subspaces.shares(None, share)) for share in _MEASURED_APPEARANCES}
        by_share = {share: _enough_probes(gallery, reweighted, partitions)[0] for share, reweighted in moved.items()}
        index = index | {"probes_by_appearance": sorted((by_share | {subspaces.weights[-1]: probes}).items())}
    gallery.write_notes(index=index | {"probes": probes, "recall": recall})
    if probes:
        note(f"In about {_TEST_QUERIES} test searches, the search index found {recall:.1%} of the ten nearest cases.")
    else:
        note(f"The search index found only {recall:.1%} of the ten nearest cases, so exact search is used instead.")


def drop_index(gallery: Gallery) -> None:
    gallery.write_notes(index=None)
    with plain_errors(gallery.folder):
        for index in gallery.table.list_indices():
            gallery.table.drop_index(index.name)


def _enough_probes(gallery: Gallery, queries: np.ndarray, most: int) -> tuple[int | None, float]:
    """Return the fewest probes with which the index reaches the wanted recall, and the recall that they reach.

    The number of probes is None if even `most` probes are not enough.
    """
    farthest, probes = _exact_distances(gallery, queries)[:, -1], _FEWEST_PROBES
    allowed = (1 - _WANTED_RECALL) * len(queries) * _TEST_NEIGHBOURS + 1e-9
    while True:
        missed = 0
        for query, limit in zip(queries, farthest, strict=True):
            # The first result is the query itself, which is too easy to find. Distances are compared and not ids, since
            # several cases may be equally near.
            distances = _search(gallery, query, _TEST_NEIGHBOURS + 1, ["id"], probes, None)["_distance"].to_numpy()[1:]
            missed += _TEST_NEIGHBOURS - int((distances <= limit + 1e-5).sum())
            if missed > allowed and probes < most:
                break
        if missed <= allowed or probes >= most:
            return probes if missed <= allowed else None, 1 - missed / (len(queries) * _TEST_NEIGHBOURS)
        probes = min(2 * probes, most)


def _exact_distances(gallery: Gallery, queries: np.ndarray) -> np.ndarray:
    """Return each query's smallest distances to the gallery as a (Q, neighbours + 1) array, with the largest last.

    One pass over the table serves all queries, whereas exact searches would make one pass for each query.
    """
    directions = queries / np.linalg.norm(queries, axis=1, keepdims=True)

    def smallest(distances: np.ndarray) -> np.ndarray:
        padded = np.hstack([distances, np.full((len(queries), _TEST_NEIGHBOURS + 1), np.inf, np.float32)])
        return np.partition(padded, _TEST_NEIGHBOURS)[:, : _TEST_NEIGHBOURS + 1].copy()

    of_batches = gallery.map_batches(["vector"], lambda batch: smallest(1 - directions @ matrix(batch["vector"]).T))
    return smallest(np.hstack(of_batches))


def _search(
    gallery: Gallery, vector: np.ndarray, count: int, fields: list[str], probes: int | None, where: Expr | None
) -> pa.Table:
    """Return the given fields and the distance of the `count` rows that are nearest to the vector.

    The vector is scaled to unit length first, since the index quantises a query within the range of the stored values.
    """
    direction = vector / (np.linalg.norm(vector) or 1)

    def rows() -> pa.Table:
        query: Any = gallery.table.search(direction, vector_column_name="vector").distance_type("dot")
        query = query.nprobes(probes).refine_factor(_REFINE_FACTOR) if probes else query.bypass_vector_index()
        return gallery.filtered(query, where).select([*fields, "_distance"]).limit(count).to_arrow()

    return gallery.read(rows)
