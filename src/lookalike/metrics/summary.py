"""From the metrics of each query to means with intervals, over folds, and to differences between systems."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from scipy import stats

from lookalike.metrics.embedding import Agreement, kmeans
from lookalike.metrics.intervals import Estimate, Metrics, as_metrics, class_shares, mean_of, share
from lookalike.metrics.predictions import Answers
from lookalike.metrics.retrieval import Embedded, Retrieval, own_group_first, retrieve

# --- From per-query values to means, per-class means and their intervals.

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


# --- Retrieval metrics of a cross-validation, in which each fold's model embeds all images in a space of its own.


def summarise_folds(by_fold: Sequence[Embedded], folds: np.ndarray) -> Summary:
    """Each image is searched against all others by the model that held it out. One in no fold is not scored."""
    held_out, labels = np.flatnonzero(folds >= 0), by_fold[0].labels

    def own(values: Sequence[np.ndarray]) -> np.ndarray:
        return np.stack(values)[folds[held_out], held_out]

    found = [retrieve(one, one) for one in by_fold]
    values = {name: own([one.values[name] for one in found]) for name in found[0].values}
    retrieval = Retrieval(own([one.scored for one in found]), values, own([one.answers for one in found]))
    clusters = [_named_clusters(one, folds != fold, len(np.unique(labels))) for fold, one in enumerate(by_fold)]
    return Summary(by_fold[0][held_out], retrieval, own(clusters), own(list(map(own_group_first, by_fold))))


def _named_clusters(embedded: Embedded, is_trained: np.ndarray, count: int) -> np.ndarray:
    """Each cluster takes the commonest class of its training images, so that those of different folds compare."""
    clusters, classes = kmeans(embedded.vectors, count), embedded.labels.max() + 1
    votes = np.zeros((count, classes + 1))
    votes[:, -1] = 0.5  # For a cluster with no training image.
    np.add.at(votes, (clusters[is_trained], embedded.labels[is_trained]), 1)
    return votes.argmax(axis=1)[clusters]


# --- Whether two systems, each trained with one or more seeds and folds, really differ on the same queries.


class Repeats:
    def __init__(self, summaries: list[Summary], folds: int = 1) -> None:
        """The folds of the first seed come first."""
        means, self.folds = [summary.means() for summary in summaries], folds
        names = [name for name in means[0] if all(name in one for one in means)]
        self.values = {name: [one[name] for one in means] for name in names}
        """Metric → its value for each seed and fold."""
        draws = [list(map(one.means, one.resampled_weights(place % folds))) for place, one in enumerate(summaries)]
        self.draws = {
            name: np.array([[one[name] for one in own] for own in zip(*draws, strict=False)]).mean(axis=1)
            for name in names
        }
        """Metric → its mean over those in each resample, which all systems on these queries share."""

    def by_seed_and_fold(self, name: str) -> np.ndarray:
        return np.reshape(self.values[name], (-1, self.folds))


def difference(system: Repeats, baseline: Repeats, comparisons: int = 1) -> dict[str, dict[str, Any]]:
    """For each metric the difference of the means, its 95% interval and a verdict: alone, and among `comparisons`."""
    result: dict[str, dict[str, Any]] = {}
    for name in system.values:
        mean = float(np.mean(system.values[name]) - np.mean(baseline.values[name]))
        result[name] = {"mean": mean}
        for prefix, count in (("", 1), ("corrected_", comparisons)):
            reach = _reach(system, baseline, name, 1 - 0.025 / count)
            is_better = (mean > 0) != (name == "mean_error")
            verdict = "within noise" if abs(mean) <= reach else "better" if is_better else "worse"
            result[name] |= {f"{prefix}interval": [mean - reach, mean + reach], f"{prefix}verdict": verdict}
    return result


def _reach(system: Repeats, baseline: Repeats, name: str, quantile: float) -> float:
    """The variance is that of the paired bootstrap plus that of each side's mean over seeds. The degrees of freedom
    are Welch and Satterthwaite's, so that few seeds widen the interval.
    """
    sides = system.by_seed_and_fold(name), baseline.by_seed_and_fold(name)
    of_seeds = [(np.var(side.mean(axis=1), ddof=1) / len(side), len(side) - 1) for side in sides if len(side) > 1]
    variance = np.var(system.draws[name] - baseline.draws[name], ddof=1) + sum(part for part, _ in of_seeds)
    doubt = sum(part**2 / freedom for part, freedom in of_seeds)
    reach = stats.t.ppf(quantile, variance**2 / doubt if doubt else np.inf) * np.sqrt(variance)
    if (folds := system.folds) == 1:
        return float(reach)
    # The folds also show the luck of the training images. They share most of those, hence Nadeau and Bengio's factor.
    of_folds = np.var(sides[0].mean(axis=0) - sides[1].mean(axis=0), ddof=1) * (1 / folds + 1 / (folds - 1))
    return float(max(reach, stats.t.ppf(quantile, folds - 1) * np.sqrt(of_folds)))
