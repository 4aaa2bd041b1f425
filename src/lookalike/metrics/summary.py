"""From per-query values to means, per-class means and their intervals."""

from collections.abc import Iterator, Sequence

import numpy as np

from lookalike.metrics.answers import Answers
from lookalike.metrics.clustering import Agreement
from lookalike.metrics.intervals import Estimate, Metrics, as_metrics, class_shares, mean_of, share
from lookalike.metrics.retrieval import Embedded, Retrieval

RESAMPLES = 1000
_PER_CLASS_INTERVALS = ("recall_at_1", "map_at_r")


class Summary:
    """The metrics of one system on one set of queries, under any weighting of the queries."""

    def __init__(
        self,
        queries: Embedded,
        retrieval: Retrieval,
        clusters: np.ndarray | None = None,
        own_group_first: np.ndarray | None = None,
        answers: Answers | None = None,
    ) -> None:
        self.labels, self.groups, self.kind = queries.labels, queries.groups, queries.truth.kind
        self.retrieval, self._own_group_first, self._answers = retrieval, own_group_first, answers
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
        means |= self._agreement(weights) if self._agreement else {}
        return means | (self._answers.means(weights) if self._answers else {})

    def resampled_weights(self, seed: int = 0) -> Iterator[np.ndarray]:
        """How often each image occurs in each resample of whole groups. Seeded, so that systems can be paired."""
        rng, groups = np.random.default_rng(seed), np.unique(self.groups, return_inverse=True)[1]
        count = groups.max() + 1
        for _ in range(RESAMPLES):
            weights = np.bincount(rng.integers(count, size=count), minlength=count)[groups].astype(float)
            if weights @ self.retrieval.scored:
                yield weights

    def metrics(self, class_names: Sequence[str]) -> Metrics:
        """Means, counts, 95% intervals and per-class metrics, ready for JSON."""
        scored, values = self.retrieval.scored, self.retrieval.values
        of_classes = {name: self._class_estimates(name) for name in _PER_CLASS_INTERVALS}
        estimates = {name: share(own[scored], self.groups[scored]) for name, own in values.items()}
        estimates["balanced_recall_at_1"] = mean_of(list(of_classes["recall_at_1"].values()))
        if self._own_group_first is not None:
            estimates |= own_group_estimate(self._own_group_first, self.groups)
        means = {name: self._class_means(name, np.ones(len(self.labels))) for name in values}
        counts = np.bincount(self.labels[scored])
        per_class = {
            class_names[label]: {name: float(own[label]) for name, own in means.items()}
            | {"queries": int(counts[label])}
            | as_metrics({name: own[label] for name, own in of_classes.items()})
            for label in np.flatnonzero(counts).tolist()
        }
        return as_metrics(estimates | self._cluster_estimates()) | {
            "queries": int(scored.sum()),
            "queries_left_out": int((~scored).sum()),
            "per_class": per_class,
        }

    def _class_estimates(self, name: str) -> dict[int, Estimate]:
        scored = self.retrieval.scored
        found = class_shares(self.retrieval.values[name][scored], self.labels[scored], self.groups[scored])
        if self.retrieval.ignores_images:
            return {label: Estimate(one.value, one.value, one.value) for label, one in found.items()}
        return found

    def _cluster_estimates(self) -> dict[str, Estimate]:
        """These are no means of the queries' own values, so they need a bootstrap."""
        if not self._agreement:
            return {}
        draws, estimates = list(map(self._agreement, self.resampled_weights())), {}
        for name, mean in self._agreement(np.ones(len(self.labels))).items():
            values = np.array([draw[name] for draw in draws])
            # Repeated images always share a cluster, which lifts every resample. Keep only the spread.
            low, high = np.percentile(values + mean - np.median(values), [2.5, 97.5]).clip(0, 1).tolist()
            estimates[name] = Estimate(mean, low, high)
            if not self.retrieval.ignores_images:
                # Perfect clusters are perfect in every resample.
                estimates[name] = estimates[name].widened_to(share(np.full(len(self.groups), mean), self.groups))
        return estimates

    def _class_means(self, name: str, weights: np.ndarray) -> np.ndarray:
        counted = weights * self.retrieval.scored
        with np.errstate(invalid="ignore"):
            return np.bincount(self.labels, counted * self.retrieval.values[name]) / np.bincount(self.labels, counted)


def own_group_estimate(firsts: np.ndarray, groups: np.ndarray) -> dict[str, Estimate]:
    """`firsts` are those of `own_group_first`. Empty if no group has two images."""
    grouped = ~np.isnan(firsts)
    return {"same_group_recall_at_1": share(firsts[grouped], groups[grouped])} if grouped.any() else {}
