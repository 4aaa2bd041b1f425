"""Whether two systems, each trained with one or more seeds and folds, really differ on the same queries."""

from typing import Any

import numpy as np
from scipy import stats

from lookalike.metrics.summary import Summary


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
