"""The nearest cases to a vector: exact, until an index pays and its recall has been measured."""

import math
from typing import Any

import numpy as np
import pyarrow as pa
from lancedb.expr import Expr
from lancedb.index import IvfSq

from lookalike.console import note
from lookalike.gallery.case import Case
from lookalike.gallery.store import Gallery, matrix, plain_errors

FEWEST_CASES_FOR_AN_INDEX = 50_000
_WANTED_RECALL, _TEST_QUERIES, _TEST_NEIGHBOURS = 0.995, 100, 10
_FEWEST_PROBES, _REFINE_FACTOR = 8, 3
_GROWTH_BEFORE_A_NEW_INDEX = 2


def nearest_cases(
    gallery: Gallery, vector: np.ndarray, count: int, where: Expr | None, exact: bool
) -> list[tuple[Case, float]]:
    index = None if exact else gallery.notes["index"]
    rows = _search(gallery, vector, count, gallery.case_fields(), index and index["probes"], where)
    return [
        (case, 1 - distance)
        for case, distance in zip(gallery.as_cases(rows), rows["_distance"].to_pylist(), strict=True)
    ]


def update_index(gallery: Gallery) -> None:
    count, index = len(gallery), gallery.notes["index"]
    if count < FEWEST_CASES_FOR_AN_INDEX:
        drop_index(gallery)
        return
    if not index or count > _GROWTH_BEFORE_A_NEW_INDEX * index["built_for"]:
        note(f"Building an index of {count:,} cases.")
        gallery.write_notes(index=None)
        index = {"built_for": count, "partitions": round(math.sqrt(count))}
        config = IvfSq("dot", index["partitions"], max_iterations=20, sample_rate=64)
        with plain_errors(gallery.folder):
            gallery.table.create_index("vector", config=config)
    probes, recall = _enough_probes(gallery, index["partitions"])
    gallery.write_notes(index=index | {"probes": probes, "recall": recall})
    if probes:
        note(f"The index finds {recall:.1%} of the ten nearest cases for about {_TEST_QUERIES} of its own.")
    else:
        note(f"The index finds only {recall:.1%} of the ten nearest cases in time, so search stays exact.")


def drop_index(gallery: Gallery) -> None:
    gallery.write_notes(index=None)
    with plain_errors(gallery.folder):
        for index in gallery.table.list_indices():
            gallery.table.drop_index(index.name)


def _enough_probes(gallery: Gallery, partitions: int) -> tuple[int | None, float]:
    """The fewest probes that reach the wanted recall; None if so many are needed that the index does not pay."""
    queries = matrix(gallery.sample(["vector"], _TEST_QUERIES)["vector"])

    def distances(probes: int | None) -> np.ndarray:
        # The first is the query itself, which is too easy to find. Distances are compared, since ids may tie.
        found = (
            _search(gallery, query, _TEST_NEIGHBOURS + 1, ["id"], probes, None)["_distance"].to_pylist()
            for query in queries
        )
        return np.array([[*own, *[math.inf] * _TEST_NEIGHBOURS][1 : _TEST_NEIGHBOURS + 1] for own in found])

    farthest, probes = distances(None)[:, -1:], _FEWEST_PROBES
    while (recall := float((distances(probes) <= farthest + 1e-6).mean())) < _WANTED_RECALL:
        probes *= 2
        if probes > partitions / 4:
            return None, recall
    return probes, recall


def _search(
    gallery: Gallery, vector: np.ndarray, count: int, fields: list[str], probes: int | None, where: Expr | None
) -> pa.Table:
    def rows() -> pa.Table:
        query: Any = gallery.table.search(vector, vector_column_name="vector").distance_type("dot")
        query = query.nprobes(probes).refine_factor(_REFINE_FACTOR) if probes else query.bypass_vector_index()
        if where is not None:
            query = query.where(where, prefilter=True)
        return query.select([*fields, "_distance"]).limit(count).to_arrow()

    return gallery.read(rows)
