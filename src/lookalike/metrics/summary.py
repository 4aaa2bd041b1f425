"""Turning each query's metrics into means with intervals, and testing whether two methods really differ."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from scipy.special import ndtri, stdtrit

from lookalike.metrics.embedding import Agreement, kmeans
from lookalike.metrics.intervals import Estimate, Metrics, as_metrics, class_shares, mean_of, share
from lookalike.metrics.predictions import Answers
from lookalike.metrics.retrieval import Embedded, Retrieval, own_group_first, retrieve

_RESAMPLES = 1000
_MOST_WIDENING = 2.5
_PER_CLASS_INTERVALS = ("recall_at_1", "map_at_r")


class Summary:
    """The metrics of one model on one set of queries: their means, their intervals and their values for each class."""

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
        """Return the mean of each metric, with each query counted by its weight. By default all weights are 1."""
        weights = np.ones(len(self.labels)) if weights is None else weights
        counted = weights * self.retrieval.scored
        means = {name: float(counted @ values / counted.sum()) for name, values in self.retrieval.values.items()}
        means["balanced_recall_at_1"] = float(np.nanmean(self._class_means("recall_at_1", weights)))
        if self._own_group_first is not None and (grouped := ~np.isnan(self._own_group_first)).any():
            # If only a few groups have several images, a resample may contain none of them. Use equal weights then.
            grouped_weights = weights[grouped] if weights[grouped].any() else None
            means["same_group_recall_at_1"] = float(np.average(self._own_group_first[grouped], weights=grouped_weights))
        means |= self._agreement(weights) if self._agreement else {}
        return means | (self._answers.means(weights) if self._answers else {})

    def resampled_weights(self, seed: int = 0) -> Iterator[np.ndarray]:
        """Yield for each bootstrap resample of whole groups how often it contains each image (N,).

        The resamples are seeded, so that different models are compared on the same resamples.
        """
        rng, groups = np.random.default_rng(seed), np.unique(self.groups, return_inverse=True)[1]
        count = groups.max() + 1
        for _ in range(_RESAMPLES):
            weights = np.bincount(rng.integers(count, size=count), minlength=count)[groups].astype(float)
            if weights @ self.retrieval.scored:
                yield weights

    def metrics(self, class_names: Sequence[str]) -> Metrics:
        """Return the means, the numbers of queries, the 95% intervals and the metrics of each class, ready for JSON."""
        scored, values = self.retrieval.scored, self.retrieval.values
        of_classes = {name: self._class_estimates(name) for name in _PER_CLASS_INTERVALS}
        estimates = self._search_estimates(of_classes["recall_at_1"])
        if self._own_group_first is not None:
            estimates |= own_group_estimate(self._own_group_first, self.groups)
        means = {name: self._class_means(name, np.ones(len(self.labels))) for name in values}
        counts = np.bincount(self.labels[scored])
        per_class = {
            class_names[label]: {name: float(by_class[label]) for name, by_class in means.items()}
            | {"queries": int(counts[label])}
            | as_metrics({name: by_class[label] for name, by_class in of_classes.items()})
            for label in np.flatnonzero(counts).tolist()
        }
        return as_metrics(estimates | self._cluster_estimates()) | {
            "queries": int(scored.sum()),
            "queries_left_out": int((~scored).sum()),
            "per_class": per_class,
        }

    def estimates(self) -> dict[str, Estimate]:
        """Return the overall metrics of the search and the predictions, with the intervals that a run's report has."""
        answers = self._answers.metrics() if self._answers else {"intervals": {}}
        of_answers = {name: Estimate(answers[name], *ends) for name, ends in answers["intervals"].items()}
        return self._search_estimates(self._class_estimates("recall_at_1")) | of_answers

    def _search_estimates(self, recall_by_class: dict[int, Estimate]) -> dict[str, Estimate]:
        scored, values = self.retrieval.scored, self.retrieval.values
        estimates = {name: share(of_queries[scored], self.groups[scored]) for name, of_queries in values.items()}
        return estimates | {"balanced_recall_at_1": mean_of(list(recall_by_class.values()))}

    def _class_estimates(self, name: str) -> dict[int, Estimate]:
        scored = self.retrieval.scored
        estimates = class_shares(self.retrieval.values[name][scored], self.labels[scored], self.groups[scored])
        if self.retrieval.ignores_images:
            return {
                label: Estimate(estimate.value, estimate.value, estimate.value) for label, estimate in estimates.items()
            }
        return estimates

    def _cluster_estimates(self) -> dict[str, Estimate]:
        """Return NMI and F1 with bootstrap intervals, since neither metric is a mean over the queries."""
        if not self._agreement:
            return {}
        draws, estimates = list(map(self._agreement, self.resampled_weights())), {}
        for name, mean in self._agreement(np.ones(len(self.labels))).items():
            values = np.array([draw[name] for draw in draws])
            # Repeated images always share a cluster, which biases every resample upwards. So the resamples are centred
            # on the observed value, and only their variation is used.
            low, high = np.percentile(values + mean - np.median(values), [2.5, 97.5]).clip(0, 1).tolist()
            estimates[name] = Estimate(mean, low, high)
            if not self.retrieval.ignores_images:
                # Perfect clusters are perfect in every resample, which would give an interval of zero width.
                estimates[name] = estimates[name].widened_to(share(np.full(len(self.groups), mean), self.groups))
        return estimates

    def _class_means(self, name: str, weights: np.ndarray) -> np.ndarray:
        counted = weights * self.retrieval.scored
        with np.errstate(invalid="ignore"):
            return np.bincount(self.labels, counted * self.retrieval.values[name]) / np.bincount(self.labels, counted)


def own_group_estimate(firsts: np.ndarray, groups: np.ndarray) -> dict[str, Estimate]:
    """Return the same-group R@1 with its interval, given the result of `own_group_first` as `firsts`.

    The result is empty if no group has two images.
    """
    grouped = ~np.isnan(firsts)
    return {"same_group_recall_at_1": share(firsts[grouped], groups[grouped])} if grouped.any() else {}


def summarise_folds(by_fold: Sequence[Embedded], folds: np.ndarray) -> Summary:
    """Return the summary of a cross-validation, in which each fold's model has embedded all images.

    The models' embeddings cannot be mixed, so each image searches all other images with the model that held it out. An
    image that is in no fold is not scored.
    """
    held_out, labels = np.flatnonzero(folds >= 0), by_fold[0].labels

    def from_own_fold(values: Sequence[np.ndarray]) -> np.ndarray:
        return np.stack(values)[folds[held_out], held_out]

    searches = [retrieve(embedded, embedded) for embedded in by_fold]
    values = {name: from_own_fold([search.values[name] for search in searches]) for name in searches[0].values}
    retrieval = Retrieval(
        from_own_fold([search.scored for search in searches]),
        values,
        from_own_fold([search.answers for search in searches]),
    )
    clusters = [
        _named_clusters(embedded, folds != fold, len(np.unique(labels))) for fold, embedded in enumerate(by_fold)
    ]
    return Summary(
        by_fold[0][held_out], retrieval, from_own_fold(clusters), from_own_fold(list(map(own_group_first, by_fold)))
    )


def _named_clusters(embedded: Embedded, is_trained: np.ndarray, count: int) -> np.ndarray:
    """Cluster the images, and return for each image the commonest class among its cluster's training images.

    Naming the clusters by class makes the clusters of different folds comparable.
    """
    clusters, classes = kmeans(embedded.vectors, count), embedded.labels.max() + 1
    votes = np.zeros((count, classes + 1))
    # The last column is an extra class, which wins only in a cluster without training images.
    votes[:, -1] = 0.5
    np.add.at(votes, (clusters[is_trained], embedded.labels[is_trained]), 1)
    return votes.argmax(axis=1)[clusters]


class Repeats:
    """One method's metrics over its seeds and folds, with the bootstrap resamples needed to compare it with another."""

    def __init__(self, summaries: list[Summary], folds: int = 1) -> None:
        """`summaries` has one entry for each trained model, ordered by seed, and by fold within each seed."""
        means, self.folds = [summary.means() for summary in summaries], folds
        names = [name for name in means[0] if all(name in of_model for of_model in means)]
        self.values = {name: [of_model[name] for of_model in means] for name in names}
        """For each metric, its value for each seed and fold."""
        draws = [
            list(map(summary.means, summary.resampled_weights(place % folds)))
            for place, summary in enumerate(summaries)
        ]
        self.draws = {
            name: np.array([[of_model[name] for of_model in resample] for resample in zip(*draws, strict=False)]).mean(
                axis=1
            )
            for name in names
        }
        """For each metric, its mean over the seeds and folds in each bootstrap resample.

        All methods share the resamples.
        """
        self._summaries = summaries

    def intervals(self) -> dict[str, list[float]]:
        """Return each metric's 95% interval, which for a single model is the one in its own report.

        Folds hold different cases, so their intervals are combined as independent ones. Seeds share their cases, so
        their bounds are averaged.
        """
        models, intervals = [summary.estimates() for summary in self._summaries], {}
        for name in (name for name in models[0] if all(name in model for model in models)):
            estimates = [model[name] for model in models]
            seeds = [mean_of(estimates[first : first + self.folds]) for first in range(0, len(models), self.folds)]
            intervals[name] = np.mean([(seed.low, seed.high) for seed in seeds], axis=0).tolist()
        return intervals

    def by_seed_and_fold(self, name: str) -> np.ndarray:
        return np.reshape(self.values[name], (-1, self.folds))


def merit(name: str, value: float) -> float:
    """Return a metric's value, or a difference in it, with the sign for which higher is better."""
    return -value if name == "mean_error" else value


def difference(system: Repeats, baseline: Repeats, comparisons: int = 1) -> dict[str, dict[str, Any]]:
    """Return for each metric the mean of `system` minus that of `baseline`, with a 95% interval and a verdict.

    The keys that begin with `corrected_` are Bonferroni-corrected for this number of `comparisons`. `too_few` is
    "seeds" or "folds" if the corrected verdict is "within noise" and their variance is too poorly known to tell.
    """
    result: dict[str, dict[str, Any]] = {}
    for name in system.values:
        mean = float(np.mean(system.values[name]) - np.mean(baseline.values[name]))
        result[name] = {"mean": mean}
        for prefix, count in (("", 1), ("corrected_", comparisons)):
            half_width, too_few = _half_width(system, baseline, name, 1 - 0.025 / count)
            is_noise = abs(mean) <= half_width
            result[name] |= {
                f"{prefix}interval": [mean - half_width, mean + half_width],
                f"{prefix}verdict": "within noise" if is_noise else "better" if merit(name, mean) > 0 else "worse",
                "too_few": too_few if is_noise else None,
            }
    return result


def _half_width(system: Repeats, baseline: Repeats, name: str, quantile: float) -> tuple[float, str | None]:
    """Return half the width of the confidence interval for the difference in the metric `name`.

    The variance is that of the paired bootstrap plus that of each method's mean over its seeds. The degrees of freedom
    follow Welch and Satterthwaite, so that having few seeds widens the interval. If few degrees of freedom widen it by
    more than `_MOST_WIDENING`, the second result is "seeds" or "folds", and otherwise it is None.
    """
    sides = system.by_seed_and_fold(name), baseline.by_seed_and_fold(name)
    of_seeds = [(np.var(side.mean(axis=1), ddof=1) / len(side), len(side) - 1) for side in sides if len(side) > 1]
    variance = np.var(system.draws[name] - baseline.draws[name], ddof=1) + sum(part for part, _ in of_seeds)
    denominator = sum(part**2 / freedom for part, freedom in of_seeds)
    estimates = [(variance, variance**2 / denominator if denominator else np.inf, "seeds")]
    if (folds := system.folds) > 1:
        # The folds also show how much the result depends on the choice of training images. They share most of their
        # training images, so the variance gets Nadeau and Bengio's correction.
        of_folds = np.var(sides[0].mean(axis=0) - sides[1].mean(axis=0), ddof=1) * (1 / folds + 1 / (folds - 1))
        estimates.append((of_folds, folds - 1, "folds"))
    half_width, factor, source = max(
        ((factor := stdtrit(freedom, quantile)) * np.sqrt(part), factor, source) for part, freedom, source in estimates
    )
    return float(half_width), source if factor > _MOST_WIDENING * ndtri(quantile) else None
