"""Ranking the rows of a comparison, and testing their differences from the baseline and from trivial rules."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from lookalike.errors import in_words
from lookalike.evaluation.compare.cells import Outcome
from lookalike.evaluation.compare.setup import Variant
from lookalike.metrics.embedding import spectral_decay
from lookalike.metrics.retrieval import chance_metrics
from lookalike.metrics.scoring import summarise
from lookalike.metrics.summary import Repeats, difference, merit
from lookalike.metrics.trivial import COMMONEST, METRIC_TITLES, shortfall
from lookalike.settings import Table

# Graded predictions are tested by the first of these metrics that they have, or else by their AUROC.
_PREDICTION_BASELINES = {"error_reduction": ("always answering the median", 0.0), "kappa": ("guessing", 0.0)}


@dataclass(frozen=True)
class _Trivial:
    """A rule that ignores the image, with the value that it reaches in a metric of the search or the predictions."""

    task: str
    verb: str
    rule: str
    metric: str
    value: float


def compared(
    variants: Sequence[Variant],
    outcomes: Mapping[str, list[Outcome]],
    baseline: str,
    folds: int,
    by_predictions: bool = False,
) -> Table:
    """Return the comparison's table: each variant's metrics, its rank, and its differences from the `baseline` row.

    A variant's `outcomes` are ordered by seed, and by fold within each seed. A variant without outcomes gets no row.
    The rows are ranked by the first of their kind's `comparison_metrics`, or with `by_predictions` by the first of them
    that measures the predictions.
    """
    variants = [variant for variant in variants if outcomes[variant.name]]
    repeats = {
        variant.name: Repeats(
            [summarise(outcome.embedded, outcome.answers) for outcome in outcomes[variant.name]], folds
        )
        for variant in variants
    }
    first_folds = outcomes[variants[0].name][:folds]
    kind, answers = first_folds[0].embedded.truth.kind, first_folds[0].answers
    judged = [name for name in kind.comparison_metrics if all(name in row.values for row in repeats.values())]
    if by_predictions and answers:
        of_predictions = answers.means(np.ones(len(answers)))
        judged.sort(key=lambda name: name not in of_predictions)
    merits = {name: merit(judged[0], float(np.mean(row.values[judged[0]]))) for name, row in repeats.items()}
    best = max(merits, key=merits.__getitem__)
    # The best row is known only after the fact, so the test for a tie with it is corrected for all pairs of rows. It is
    # never more lenient than the table of differences, which would otherwise contradict it.
    comparisons, pairs = max(1, (len(variants) - 1) * len(judged)), len(variants) * (len(variants) - 1) // 2
    trivial = _trivial_rules(first_folds, repeats[best])
    shortfalls = {name: _shortfalls(name, row, trivial) for name, row in repeats.items()}
    rows = []
    for variant in variants:
        name, of_variant = variant.name, outcomes[variant.name]
        to_best = difference(repeats[name], repeats[best], max(pairs, comparisons))[judged[0]]
        is_compared = name != baseline and baseline in repeats
        rows.append(
            {
                "name": name,
                "family": variant.family,
                "method": variant.overrides.get("method"),
                "varied": variant.varied,
                "seeds": [outcome.seed for outcome in of_variant if outcome.seed is not None],
                "values": repeats[name].values
                | {"spectral_decay": [spectral_decay(outcome.embedded.vectors) for outcome in of_variant]}
                | {key: [outcome.costs[key] for outcome in of_variant] for key in of_variant[0].costs},
                "dimensions": of_variant[0].embedded.vectors.shape[1],
                "rank": 1 + sum(other > merits[name] for other in merits.values()),
                "tied_with_best": to_best["corrected_verdict"] == "within noise",
                "too_few": None if name == best else to_best["too_few"],
                "differences": difference(repeats[name], repeats[baseline], comparisons) if is_compared else {},
                "alarms": list(shortfalls[name].values()),
            }
        )
    return {
        "queries": sum(len(outcome.embedded) for outcome in first_folds),
        "groups": sum(len(np.unique(outcome.embedded.groups)) for outcome in first_folds),
        "label_kind": kind.name,
        "judged": judged,
        "comparisons": comparisons,
        "rows": rows,
        "alarms": _joint_alarms(shortfalls),
    }


def _trivial_rules(folds: list[Outcome], measured: Repeats) -> list[_Trivial]:
    """Return the trivial baseline of the search, and that of the predictions, on the queries of these folds."""
    if chances := [value for fold in folds for value in chance_metrics(fold.embedded, fold.embedded).values()]:
        key = next((key for key in _PREDICTION_BASELINES if key in measured.values), "auroc")
        rule, value = _PREDICTION_BASELINES.get(key, ("guessing", 0.5))
        return [
            _Trivial("search", "is", "a random ranking", "ndcg_at_10", float(np.mean(chances))),
            _Trivial("predictions", "are", rule, key, value),
        ]
    # Always predicting one of K classes gives a balanced metric of 1 / K. A search scores only classes with two groups.
    groups = [np.bincount(np.unique(np.c_[fold.embedded.labels, fold.embedded.groups], axis=0)[:, 0]) for fold in folds]
    searched, answered = (float(np.mean([1 / np.sum(counts >= least) for counts in groups])) for least in (2, 1))
    return [
        _Trivial("search", "is", f"chance or {COMMONEST}", "balanced_recall_at_1", searched),
        _Trivial("predictions", "are", COMMONEST, "balanced_accuracy", answered),
    ]


def _shortfalls(name: str, repeats: Repeats, rules: list[_Trivial]) -> dict[_Trivial, str]:
    """Return a warning for each trivial rule that this row is not shown to beat."""
    metrics: Table = {key: float(np.mean(values)) for key, values in repeats.values.items()}
    metrics["intervals"] = repeats.intervals()
    return {
        rule: warning
        for rule in rules
        for warning in shortfall(
            f"The {rule.task} of “{name}” {rule.verb}", rule.rule, metrics, rule.metric, rule.value
        )
    }


def _joint_alarms(shortfalls: Mapping[str, Mapping[_Trivial, str]]) -> list[str]:
    """Return one warning for each trivial rule, which names all the rows that are not shown to beat it."""
    names: dict[_Trivial, list[str]] = defaultdict(list)
    for name, of_row in shortfalls.items():
        for rule in of_row:
            names[rule].append(name)
    return [
        f"The {rule.task} of {in_words(f'“{row}”' for row in rows)} {rule.verb} not shown to be better than "
        f"{rule.rule}, whose {METRIC_TITLES[rule.metric]} is {rule.value:.1%}."
        if rows[1:]
        else shortfalls[rows[0]][rule]
        for rule, rows in names.items()
    ]
