"""Whether two systems, each trained with one or more seeds, really differ on the same queries."""

from typing import Any

import numpy as np
from scipy import stats

from lookalike.metrics.summary import Summary


class Repeats:
    def __init__(self, summaries: list[Summary]) -> None:
        means = [summary.means() for summary in summaries]
        self.values = {name: [one[name] for one in means] for name in means[0]}
        """Metric → its value for each seed."""
        draws = [[summary.means(weights) for weights in summary.resampled_weights()] for summary in summaries]
        self.draws = {name: np.mean([[one[name] for one in own] for own in draws], axis=0) for name in self.values}
        """Metric → its mean over the seeds in each resample, which all systems on these queries share."""


def difference(system: Repeats, baseline: Repeats) -> dict[str, dict[str, Any]]:
    """For each metric the difference of the means, its 95% interval, and a verdict.

    The variance is that of the paired bootstrap plus that of each side's mean over seeds. The degrees of freedom
    are Welch and Satterthwaite's, so that few seeds widen the interval.
    """
    result = {}
    for name in system.values:
        sides = system.values[name], baseline.values[name]
        of_seeds = [(np.var(side, ddof=1) / len(side), len(side) - 1) for side in sides if len(side) > 1]
        variance = np.var(system.draws[name] - baseline.draws[name], ddof=1) + sum(part for part, _ in of_seeds)
        doubt = sum(part**2 / freedom for part, freedom in of_seeds)
        reach = stats.t.ppf(0.975, variance**2 / doubt if doubt else np.inf) * np.sqrt(variance)
        mean = float(np.mean(sides[0]) - np.mean(sides[1]))
        verdict = "within noise" if abs(mean) <= reach else "better" if mean > 0 else "worse"
        result[name] = {"mean": mean, "interval": [float(mean - reach), float(mean + reach)], "verdict": verdict}
    return result
