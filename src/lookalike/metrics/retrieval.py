"""Exact retrieval metrics for each query, such as R@1, MAP@R and nDCG@10, and their trivial baselines."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from threadpoolctl import ThreadpoolController

from lookalike.data.labels import Classes, Labels

NDCG_DEPTH = 10
RECALL_RANKS = (1, 2, 4, 10)
_SIMILARITIES_AT_ONCE = 4_000_000
_QUERIES_FOR_CHANCE = 2000
_THREADS = min(4, os.cpu_count() or 1)
_POOLS = ThreadpoolController()
_IGNORED_DISTANCE = np.float32(4)
"""A distance above that of any two unit vectors, which ranks an ignored image after all others."""


@dataclass(frozen=True)
class Embedded:
    """Unit embeddings (N, D) with each image's class number and group number (N,).

    Queries and a gallery can be compared only if they number their classes and groups in the same way.
    """

    vectors: np.ndarray
    labels: np.ndarray
    groups: np.ndarray
    has_groups: bool = True
    """Whether the data have real groups, such as patients. If they do not, only duplicates share a group number."""
    graded: Labels | None = None
    """The full labels if they are findings or grades, whose relevance can lie between 0 and 1, and otherwise None."""

    @classmethod
    def of(cls, vectors: np.ndarray, labels: Labels, groups: np.ndarray, has_groups: bool = True) -> "Embedded":
        return cls(vectors, labels.numbers, groups, has_groups, labels if labels.kind.is_graded else None)

    @property
    def truth(self) -> Labels:
        return self.graded or Classes().from_codes(self.labels, [])

    def __getitem__(self, rows: np.ndarray | slice) -> "Embedded":
        return Embedded.of(self.vectors[rows], self.truth[rows], self.groups[rows], self.has_groups)

    def __len__(self) -> int:
        return len(self.labels)


@dataclass(frozen=True)
class Retrieval:
    """The result of a search: the metrics of each of N queries."""

    scored: np.ndarray
    """Whether each query (N,) had an image of its class to find. A query without such an image counts in no metric."""
    values: dict[str, np.ndarray]
    """The value (N,) of each metric for each query, by the name of the metric."""
    answers: np.ndarray
    """The class number (N,) of the image that is nearest to each query."""
    ignores_images: bool = False
    """Whether the result comes from a baseline that never looks at the query.

    Its metrics are then equal for all queries of a class, and have no sampling error within the class.
    """


def retrieve(queries: Embedded, gallery: Embedded) -> Retrieval:
    """Rank the gallery for each query, and return each query's metrics.

    A query never retrieves its own group, nor an image of unknown relevance. In a tie, the wrong image ranks first.
    """
    names = [*(f"recall_at_{k}" for k in RECALL_RANKS), "map_at_r", "paper_map", "ndcg_at_10"]
    count = len(queries)
    result = Retrieval(np.zeros(count, bool), {name: np.zeros(count) for name in names}, np.zeros(count, np.int64))
    chunk = max(1, _SIMILARITIES_AT_ONCE // len(gallery))
    hit_counts = np.arange(1, len(gallery) + 1)

    def rank(start: int) -> None:
        rows = slice(start, start + chunk)
        part = queries[rows]
        relevance = None if part.graded is None else part.graded.relevance(gallery.truth)
        ignored = part.groups[:, None] == gallery.groups
        distances = _distances(part, gallery, ignored if relevance is None else ignored | np.isnan(relevance))
        graded = None if relevance is None else _ranked_relevance(distances, np.nan_to_num(relevance) * ~ignored)
        hits, classmates, nearest = _ranked_hits(distances, part.truth.matches(gallery.truth) & ~ignored)
        result.answers[rows] = gallery.labels[nearest]
        gains, ideal = graded or (hits[:, :NDCG_DEPTH], np.arange(NDCG_DEPTH) < classmates[:, None])
        result.values["ndcg_at_10"][rows] = _discounted(gains) / np.maximum(_discounted(ideal), 1e-12)
        result.scored[rows] = classmates > 0
        for k in RECALL_RANKS:
            result.values[f"recall_at_{k}"][rows] = hits[:, :k].any(axis=1)
        # Loop over the queries, because each needs only its first R ranks, where R is its number of classmates.
        for row, (query_hits, depth) in enumerate(zip(hits, classmates.tolist(), strict=True), start):
            ranks = query_hits[:depth].nonzero()[0] + 1
            precisions = (hit_counts[: len(ranks)] / ranks).sum()
            result.values["map_at_r"][row] = precisions / max(depth, 1)
            # A-grouping's and DiVA's code count the query among its class of n, so a perfect score is (n - 1) / n.
            further = query_hits[depth : depth + 1].sum() * (len(ranks) + 1) / (depth + 1)
            result.values["paper_map"][row] = (precisions + further) / (depth + 1)

    # BLAS gets one thread, because its idle threads would spin and take the cores away from the sorting.
    with _POOLS.limit(limits=1, user_api="blas"), ThreadPoolExecutor(_THREADS) as threads:
        list(threads.map(rank, range(0, count, chunk)))
    return result


def _distances(queries: Embedded, gallery: Embedded, ignored: np.ndarray) -> np.ndarray:
    distances = (queries.vectors @ gallery.vectors.T).astype(np.float32, copy=False)
    np.maximum(np.subtract(1, distances, out=distances), 0, out=distances)
    distances[ignored] = _IGNORED_DISTANCE
    return distances


def _ranked_relevance(distances: np.ndarray, relevance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the relevance of each query's ten nearest images in order, and that of the best possible ten."""
    depth, keys = min(NDCG_DEPTH, relevance.shape[1]), distances.view(np.uint32).astype(np.uint64) << np.uint64(32)
    keys |= relevance.view(np.uint32)
    ranked, best = (np.sort(np.partition(values, depth - 1)[:, :depth]) for values in (keys, -relevance))
    return ranked.astype(np.uint32).view(np.float32), -best


def _discounted(gains: np.ndarray) -> np.ndarray:
    return (gains / np.log2(np.arange(gains.shape[1]) + 2)).sum(axis=1)


def _ranked_hits(distances: np.ndarray, is_classmate: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return where each of Q queries finds its classmates, which are the gallery images of its class.

    The three arrays are: whether each rank holds a classmate (Q, depth), the number of classmates (Q,), and the gallery
    row of the nearest image (Q,). `distances` is overwritten.
    """
    classmates = np.array([np.count_nonzero(row) for row in is_classmate])

    # Non-negative floats sort in the same order as their bits. Storing `is_classmate` in the lowest bit lets a plain
    # sort replace a slow argsort.
    keys = distances.view(np.uint32)
    keys &= ~np.uint32(1)
    keys |= is_classmate
    nearest = keys.argmin(axis=1)
    depth = max(classmates.max() + 1, *RECALL_RANKS)
    if depth < keys.shape[1] // 2:
        keys.partition(depth, axis=1)
        keys = keys[:, :depth]
    keys.sort(axis=1)
    return (keys[:, :depth] & 1).astype(bool), classmates, nearest


def own_group_first(embedded: Embedded) -> np.ndarray:
    """Return for each image (N,) 1 if its nearest other image is from its own group, and 0 if it is not.

    The value is NaN for an image that is alone in its group, and for all images if the data have no groups.
    """
    rows, firsts = np.flatnonzero(np.bincount(embedded.groups)[embedded.groups] > 1), np.full(len(embedded), np.nan)
    if not embedded.has_groups:
        return firsts
    chunk = max(1, _SIMILARITIES_AT_ONCE // len(embedded))
    for part in (rows[start : start + chunk] for start in range(0, len(rows), chunk)):
        similarities, same_group = (
            embedded.vectors[part] @ embedded.vectors.T,
            embedded.groups[part, None] == embedded.groups,
        )
        similarities[np.arange(len(part)), part] = -np.inf
        nearest_own, nearest_other = (
            similarities.max(axis=1, where=side, initial=-np.inf) for side in (same_group, ~same_group)
        )
        firsts[part] = nearest_own > nearest_other
    return firsts


def always_commonest(queries: Embedded, gallery: Embedded, real: Retrieval) -> Retrieval:
    """Return the metrics of a baseline that always retrieves images of the gallery's commonest class.

    The baseline is scored on the same queries as the `real` search.
    """
    commonest = int(np.bincount(gallery.labels).argmax())
    right, members = queries.truth.have(commonest).astype(float), gallery.groups[gallery.truth.have(commonest)]
    classmates = len(members) - np.bincount(members, minlength=queries.groups.max() + 1)[queries.groups]
    values = dict.fromkeys(real.values, right) | {"paper_map": right * classmates / (classmates + 1)}
    if queries.graded:
        # nDCG would depend on which images of that class were returned, so the baseline has none.
        del values["ndcg_at_10"]
    return Retrieval(real.scored, values, np.full(len(queries), commonest), ignores_images=True)


def chance_metrics(queries: Embedded, gallery: Embedded) -> dict[str, float]:
    """Return the expected nDCG@10 of a random ranking.

    The result is empty for plain classes, whose search is judged by R@1.
    """
    if queries.graded is None:
        return {}
    step, chunk = max(1, len(queries) // _QUERIES_FOR_CHANCE), max(1, _SIMILARITIES_AT_ONCE // len(gallery))
    sample, values = queries[::step], []
    for part in (sample[start : start + chunk] for start in range(0, len(sample), chunk)):
        relevance = part.truth.relevance(gallery.truth)
        is_ranked = (part.groups[:, None] != gallery.groups) & ~np.isnan(relevance)
        relevance, counts = np.where(is_ranked, relevance, 0), is_ranked.sum(axis=1, keepdims=True)
        expected = (np.arange(NDCG_DEPTH) < counts) * relevance.sum(axis=1, keepdims=True) / counts.clip(1)
        ideal = -np.sort(-relevance, axis=1)[:, :NDCG_DEPTH]
        is_scored = (part.truth.matches(gallery.truth) & is_ranked).any(axis=1)
        values += (_discounted(expected)[is_scored] / _discounted(ideal)[is_scored].clip(1e-12)).tolist()
    return {"chance_ndcg_at_10": float(np.mean(values))} if values else {}


def nearest(queries: Embedded, gallery: Embedded, count: int) -> list[list[tuple[int, float]]]:
    """Return for each query the gallery row and similarity of its `count` nearest images outside its own group."""
    neighbours, chunk, count = [], max(1, _SIMILARITIES_AT_ONCE // len(gallery)), min(count, len(gallery))
    for part in (queries[start : start + chunk] for start in range(0, len(queries), chunk)):
        similarities = np.where(part.groups[:, None] == gallery.groups, -np.inf, part.vectors @ gallery.vectors.T)
        for of_query, rows in zip(similarities, np.argpartition(-similarities, count - 1)[:, :count], strict=True):
            ranked = sorted(rows[of_query[rows] > -np.inf].tolist(), key=lambda row: (-of_query[row], row))
            neighbours.append([(row, float(of_query[row])) for row in ranked])
    return neighbours


def can_search_each_other(embedded: Embedded) -> bool:
    """Return whether the images can be scored by searching each other.

    That takes at least two classes, and some class with images from two different groups.
    """
    classes = len(np.unique(embedded.labels))
    return 1 < classes < len(np.unique(np.c_[embedded.labels, embedded.groups], axis=0))
