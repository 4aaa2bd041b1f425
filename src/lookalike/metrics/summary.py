"""From per-query values to means, per-class means and bootstrap intervals."""

import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from lookalike.metrics.clustering import Agreement
from lookalike.metrics.retrieval import Embedded, Retrieval

Metrics = dict[str, Any]

RESAMPLES = 1000
_PER_CLASS_INTERVALS = ("recall_at_1", "map_at_r")


def resampled_weights(groups: np.ndarray) -> Iterator[np.ndarray]:
    """How often each image occurs in each resample of whole groups. Seeded, so that systems can be paired."""
    rng = np.random.default_rng(0)
    groups = np.unique(groups, return_inverse=True)[1]
    count = groups.max() + 1
    for _ in range(RESAMPLES):
        yield np.bincount(rng.integers(count, size=count), minlength=count)[groups].astype(float)


class Summary:
    """The metrics of one system on one set of queries, under any weighting of the queries."""

    def __init__(
        self,
        queries: Embedded,
        retrieval: Retrieval,
        clusters: np.ndarray | None = None,
        own_group_first: np.ndarray | None = None,
    ) -> None:
        self.labels, self.groups = queries.labels, queries.groups
        self.retrieval, self._own_group_first = retrieval, own_group_first
        self._agreement = None if clusters is None else Agreement(queries.labels, clusters)

    def means(self, weights: np.ndarray | None = None) -> dict[str, float]:
        weights = np.ones(len(self.labels)) if weights is None else weights
        counted = weights * self.retrieval.scored
        means = {name: float(counted @ values / counted.sum()) for name, values in self.retrieval.values.items()}
        means["balanced_recall_at_1"] = float(np.nanmean(self._class_means("recall_at_1", weights)))
        if self._own_group_first is not None and (grouped := ~np.isnan(self._own_group_first)).any():
            # A resample may hold none of a few groups.
            own_weights = weights[grouped] if weights[grouped].any() else None
            means["same_group_recall_at_1"] = float(np.average(self._own_group_first[grouped], weights=own_weights))
        return means | (self._agreement(weights) if self._agreement else {})

    def resampled_weights(self) -> Iterator[np.ndarray]:
        return (weights for weights in resampled_weights(self.groups) if weights @ self.retrieval.scored)

    def metrics(self, class_names: Sequence[str]) -> Metrics:
        """Means, counts, 95% intervals and per-class metrics, ready for JSON."""
        means = self.means()
        draws = []
        class_draws: dict[str, list[np.ndarray]] = {name: [] for name in _PER_CLASS_INTERVALS}
        for weights in self.resampled_weights():
            draws.append(self.means(weights))
            for name, collected in class_draws.items():
                collected.append(self._class_means(name, weights).astype(np.float32))

        intervals = {}
        for name, mean in means.items():
            values = np.array([draw[name] for draw in draws])
            if name in ("nmi", "f1"):
                # Repeated images always share a cluster, which lifts every resample. Keep only the spread.
                values += mean - np.median(values)
            intervals[name] = np.percentile(values, [2.5, 97.5]).clip(0, 1).tolist()

        scored = int(self.retrieval.scored.sum())
        counts = {"queries": scored, "queries_left_out": len(self.labels) - scored}
        return means | counts | {"intervals": intervals, "per_class": self._per_class(class_names, class_draws)}

    def _per_class(self, class_names: Sequence[str], draws: dict[str, list[np.ndarray]]) -> Metrics:
        means = {name: self._class_means(name, np.ones(len(self.labels))) for name in self.retrieval.values}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)  # A class with no scored query is all NaN.
            bounds = {name: np.nanpercentile(values, [2.5, 97.5], axis=0) for name, values in draws.items()}
        counts = np.bincount(self.labels[self.retrieval.scored])
        return {
            class_names[label]: {name: float(values[label]) for name, values in means.items()}
            | {"queries": int(counts[label]), "intervals": {name: bounds[name][:, label].tolist() for name in bounds}}
            for label in np.flatnonzero(counts).tolist()
        }

    def _class_means(self, name: str, weights: np.ndarray) -> np.ndarray:
        counted = weights * self.retrieval.scored
        with np.errstate(invalid="ignore"):
            return np.bincount(self.labels, counted * self.retrieval.values[name]) / np.bincount(self.labels, counted)
