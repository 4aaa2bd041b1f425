"""From the cells' embeddings to rows of metrics, with their ranks and differences."""

from collections.abc import Mapping, Sequence

import numpy as np

from lookalike.data.labels import LabelKind
from lookalike.evaluation.compare.outcome import Outcome
from lookalike.evaluation.compare.variants import Variant
from lookalike.metrics.differences import Repeats, difference
from lookalike.metrics.retrieval import chance_metrics
from lookalike.metrics.scoring import summarise
from lookalike.metrics.spectrum import spectral_decay
from lookalike.metrics.trivial import COMMONEST, shortfall
from lookalike.settings import Table


def _judged(repeats: list[Repeats], kind: LabelKind) -> list[str]:
    """The metrics by which the rows are judged. The first ranks the rows."""
    return kind.ranking_metrics(set.intersection(*(set(one.values) for one in repeats)))


def _trivial_results(name: str, repeats: Repeats, folds: list[Outcome]) -> list[str]:
    """A sentence each if the row's search or predictions are no better than their trivial baseline."""
    metrics: Table = {key: float(np.mean(values)) for key, values in repeats.values.items()}
    metrics["intervals"] = {key: np.percentile(draws, [2.5, 97.5]) for key, draws in repeats.draws.items()}
    search, predictions = f"The search of “{name}” is", f"The predictions of “{name}” are"
    if chances := [value for one in folds for value in chance_metrics(one.embedded, one.embedded).values()]:
        found = shortfall(search, "a random ranking", metrics, "ndcg_at_10", float(np.mean(chances)))
        key, baseline = ("kappa", 0.0) if "kappa" in metrics else ("auroc", 0.5)
        return found + shortfall(predictions, "guessing", metrics, key, baseline)
    # Always answering one of K classes has a balanced metric of 1 / K. A class needs two groups to be searched.
    groups = [np.bincount(np.unique(np.c_[one.embedded.labels, one.embedded.groups], axis=0)[:, 0]) for one in folds]
    searched, answered = (float(np.mean([1 / np.sum(own >= least) for own in groups])) for least in (2, 1))
    found = shortfall(search, f"chance or {COMMONEST}", metrics, "balanced_recall_at_1", searched)
    return found + shortfall(predictions, COMMONEST, metrics, "balanced_accuracy", answered)


def compared(variants: Sequence[Variant], outcomes: Mapping[str, list[Outcome]], baseline: str, folds: int) -> Table:
    """A variant's outcomes are the folds of its first seed, then those of the next. One with none has no row."""
    variants = [variant for variant in variants if outcomes[variant.name]]
    repeats = {
        variant.name: Repeats([summarise(one.embedded, one.answers) for one in outcomes[variant.name]], folds)
        for variant in variants
    }
    judged = _judged(list(repeats.values()), outcomes[variants[0].name][0].embedded.truth.kind)
    means = {name: np.mean(one.values[judged[0]]) for name, one in repeats.items()}
    best = max(means, key=means.__getitem__)
    # The best is only known afterwards, so any pair of rows might have been the one to be tested.
    comparisons, pairs = max(1, (len(variants) - 1) * len(judged)), max(1, len(variants) * (len(variants) - 1) // 2)
    rows = []
    for variant in variants:
        name, own = variant.name, outcomes[variant.name]
        to_best = difference(repeats[name], repeats[best], pairs)[judged[0]]
        is_compared = name != baseline and baseline in repeats
        rows.append(
            {
                "name": name,
                "family": variant.family,
                "varied": variant.varied,
                "seeds": [one.seed for one in own if one.seed is not None],
                "values": repeats[name].values
                | {"spectral_decay": [spectral_decay(one.embedded.vectors) for one in own]}
                | {key: [one.costs[key] for one in own] for key in own[0].costs},
                "dimensions": own[0].embedded.vectors.shape[1],
                "rank": 1 + sum(bool(mean > means[name]) for mean in means.values()),
                "tied_with_best": to_best["corrected_verdict"] == "within noise",
                "differences": difference(repeats[name], repeats[baseline], comparisons) if is_compared else {},
                "alarms": _trivial_results(name, repeats[name], own[:folds]),
            }
        )
    queries = sum(len(one.embedded) for one in outcomes[variants[0].name][:folds])
    return {"queries": queries, "judged": judged, "comparisons": comparisons, "rows": rows}
