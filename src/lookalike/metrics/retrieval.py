"""Exact retrieval metrics for each query."""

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
_OUT_OF_REACH = np.float32(4)


@dataclass(frozen=True)
class Embedded:
    """Unit vectors (N, D), with class and group numbers (N,) that agree between the sets being compared."""

    vectors: np.ndarray
    labels: np.ndarray
    groups: np.ndarray
    has_groups: bool = True
    """If not, those numbers join duplicates only."""
    graded: Labels | None = None
    """The labels behind the class numbers, if their relevance can lie between 0 and 1."""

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
    scored: np.ndarray
    """(N,) whether the query had a classmate to find. The others count in no metric."""
    values: dict[str, np.ndarray]
    """Metric → (N,) its value for each query."""
    answers: np.ndarray
    """(N,) the class of the nearest image."""
    ignores_images: bool = False
    """If so, a class's metrics are the same for any of its images, and certain."""


def retrieve(queries: Embedded, gallery: Embedded) -> Retrieval:
    """Rank the gallery for each query, without its own group and images of unknown relevance. Ties count against it."""
    names = [*(f"recall_at_{k}" for k in RECALL_RANKS), "map_at_r", "paper_map", "ndcg_at_10"]
    count = len(queries)
    result = Retrieval(np.zeros(count, bool), {name: np.zeros(count) for name in names}, np.zeros(count, np.int64))
    chunk = max(1, _SIMILARITIES_AT_ONCE // len(gallery))
    found = np.arange(1, len(gallery) + 1)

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
        # Row by row, since only the hits within each query's own depth need any arithmetic.
        for row, (own, depth) in enumerate(zip(hits, classmates.tolist(), strict=True), start):
            ranks = own[:depth].nonzero()[0] + 1
            precisions = (found[: len(ranks)] / ranks).sum()
            result.values["map_at_r"][row] = precisions / max(depth, 1)
            # The papers count the query among its class, so their perfect score is (n - 1) / n.
            further = own[depth : depth + 1].sum() * (len(ranks) + 1) / (depth + 1)
            result.values["paper_map"][row] = (precisions + further) / (depth + 1)

    # Idle threads of the matrix product would spin, and take the cores from the sorting.
    with _POOLS.limit(limits=1, user_api="blas"), ThreadPoolExecutor(_THREADS) as threads:
        list(threads.map(rank, range(0, count, chunk)))
    return result


def _distances(queries: Embedded, gallery: Embedded, ignored: np.ndarray) -> np.ndarray:
    distances = (queries.vectors @ gallery.vectors.T).astype(np.float32, copy=False)
    np.maximum(np.subtract(1, distances, out=distances), 0, out=distances)
    distances[ignored] = _OUT_OF_REACH
    return distances


def _ranked_relevance(distances: np.ndarray, relevance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """That of the nearest images, and the best that there could be."""
    depth, keys = min(NDCG_DEPTH, relevance.shape[1]), distances.view(np.uint32).astype(np.uint64) << np.uint64(32)
    keys |= relevance.view(np.uint32)
    found, best = (np.sort(np.partition(one, depth - 1)[:, :depth]) for one in (keys, -relevance))
    return found.astype(np.uint32).view(np.float32), -best


def _discounted(gains: np.ndarray) -> np.ndarray:
    return (gains / np.log2(np.arange(gains.shape[1]) + 2)).sum(axis=1)


def _ranked_hits(distances: np.ndarray, is_classmate: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Whether each rank holds a classmate (Q, depth), the number of classmates (Q,), and the nearest row (Q,)."""
    classmates = np.array([np.count_nonzero(row) for row in is_classmate])

    # Non-negative floats sort like their bits. With the hit in the last bit, a plain sort replaces a slow argsort.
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
    """(N,) 1 where the nearest other image is of the query's own group, else 0; NaN where its group has no other."""
    rows, firsts = np.flatnonzero(np.bincount(embedded.groups)[embedded.groups] > 1), np.full(len(embedded), np.nan)
    if not embedded.has_groups:
        return firsts
    chunk = max(1, _SIMILARITIES_AT_ONCE // len(embedded))
    for part in (rows[start : start + chunk] for start in range(0, len(rows), chunk)):
        similarities, own = embedded.vectors[part] @ embedded.vectors.T, embedded.groups[part, None] == embedded.groups
        similarities[np.arange(len(part)), part] = -np.inf
        nearest_own, nearest_other = (similarities.max(axis=1, where=side, initial=-np.inf) for side in (own, ~own))
        firsts[part] = nearest_own > nearest_other
    return firsts


def always_commonest(queries: Embedded, gallery: Embedded, real: Retrieval) -> Retrieval:
    """The metrics of a system that only ever returns the gallery's commonest class, on the same queries as `real`."""
    commonest = int(np.bincount(gallery.labels).argmax())
    right, members = queries.truth.have(commonest).astype(float), gallery.groups[gallery.truth.have(commonest)]
    classmates = len(members) - np.bincount(members, minlength=queries.groups.max() + 1)[queries.groups]
    values = dict.fromkeys(real.values, right) | {"paper_map": right * classmates / (classmates + 1)}
    if queries.graded:
        del values["ndcg_at_10"]  # It would depend on which of the class's images were returned.
    return Retrieval(real.scored, values, np.full(len(queries), commonest), ignores_images=True)


def chance_metrics(queries: Embedded, gallery: Embedded) -> dict[str, float]:
    """The nDCG@10 that a random ranking is expected to have. Empty for plain classes, which are judged by R@1."""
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
    """For each query, the gallery rows and similarities of its nearest images outside its own group."""
    found, chunk, count = [], max(1, _SIMILARITIES_AT_ONCE // len(gallery)), min(count, len(gallery))
    for part in (queries[start : start + chunk] for start in range(0, len(queries), chunk)):
        similarities = np.where(part.groups[:, None] == gallery.groups, -np.inf, part.vectors @ gallery.vectors.T)
        for own, rows in zip(similarities, np.argpartition(-similarities, count - 1)[:, :count], strict=True):
            ranked = sorted(rows[own[rows] > -np.inf].tolist(), key=lambda row: (-own[row], row))
            found.append([(row, float(own[row])) for row in ranked])
    return found


def can_search_each_other(embedded: Embedded) -> bool:
    """Whether there are two classes, and some image has a classmate outside its group."""
    classes = len(np.unique(embedded.labels))
    return 1 < classes < len(np.unique(np.c_[embedded.labels, embedded.groups], axis=0))
