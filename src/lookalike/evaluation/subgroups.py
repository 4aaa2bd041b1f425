"""The metrics of each subgroup of patients, and their gaps to all the others."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lookalike.errors import LookalikeError
from lookalike.evaluation.run_evaluation import Evaluation
from lookalike.evaluation.subgroup_columns import NOT_GIVEN, Column, Partition
from lookalike.metrics.answers import Answers, joined
from lookalike.metrics.intervals import (
    Estimate,
    Metrics,
    Z,
    as_gap,
    as_metrics,
    class_shares,
    critical_value,
    mean_of,
    share,
)
from lookalike.metrics.predictability import predictability
from lookalike.metrics.retrieval import Embedded, Retrieval

Estimates = tuple[dict[str, Estimate], dict[int, Estimate]]
"""Overall by name, and for each class."""


def _of_retrieval(queries: Embedded, retrieval: Retrieval, among: np.ndarray, z: float = Z) -> Estimates:
    if not (rows := among & retrieval.scored).any():
        return {}, {}
    names = ("recall_at_1", *queries.truth.kind.relevance_metrics)
    each = class_shares(retrieval.values["recall_at_1"][rows], queries.labels[rows], queries.groups[rows], z)
    overall = {name: share(retrieval.values[name][rows], queries.groups[rows], z) for name in names}
    return overall | {"balanced_recall_at_1": mean_of(list(each.values()))}, each


def _of_answers(answers: Answers, among: np.ndarray, z: float = Z) -> Estimates:
    own = answers[among & answers.is_known]
    return (own.headlines(z), own.sensitivities(z)) if len(own) else ({}, {})


def _gaps(ours: Estimates, theirs: Estimates, balanced: str | None) -> tuple[Metrics, dict[int, Metrics]]:
    """Overall, and in each class that both sides have. The `balanced` metric is the mean of those classes alone."""
    gaps = {
        name: as_gap(own, theirs[0][name]) for name, own in ours[0].items() if name in theirs[0] and name != balanced
    }
    shared = [label for label in ours[1] if label in theirs[1]]
    if balanced and shared:
        gaps[balanced] = as_gap(*(mean_of([side[label] for label in shared]) for _, side in (ours, theirs)))
    return gaps, {label: as_gap(ours[1][label], theirs[1][label]) for label in shared}


def with_subgroups(evaluation: Evaluation, columns: Sequence[Column]) -> Evaluation:
    if not columns:
        return evaluation
    whole = evaluation.with_leaks or evaluation
    if not (whole.answers or whole.retrieval):
        raise LookalikeError("--by needs scored images. This run has no labelled split to score, so give some as DATA.")
    cases = [whole.dataset.cases[row] for row in whole.rows]
    repeats = Counter(column.title for column in columns)
    partitions = {one.title + one.bands * (repeats[one.title] > 1): one.partition(cases) for one in columns}
    if not evaluation.with_leaks:
        return _with_partitions(evaluation, partitions)
    if evaluation.answers or evaluation.retrieval:
        is_clean = np.isin(whole.rows, evaluation.rows)
        evaluation = _with_partitions(evaluation, {title: own.among(is_clean) for title, own in partitions.items()})
    return replace(evaluation, with_leaks=_with_partitions(whole, partitions))


def _with_partitions(evaluation: Evaluation, partitions: dict[str, Partition]) -> Evaluation:
    protocol = "against_each_other" if evaluation.searched is evaluation.queries.model else "against_training"
    subgroups = {
        title: _of_column(evaluation, partition) | {"protocol": protocol} for title, partition in partitions.items()
    }
    members = {title: [own.names[place] for place in own.members] for title, own in partitions.items()}
    return replace(evaluation, metrics=evaluation.metrics | {"subgroups": subgroups}, subgroups=members)


def _of_column(evaluation: Evaluation, partition: Partition) -> Metrics:
    queries, answers, retrieval = evaluation.queries.model, evaluation.answers, evaluation.retrieval
    members = partition.members
    everyone = np.ones(len(members), bool)
    count = len(_of_retrieval(queries, retrieval, everyone)[0]) if retrieval else 0
    count += sum(len(own) for own in _of_answers(answers, everyone)) if answers else 0
    # Of two subgroups, each one's gap is the other's.
    comparisons = (len(partition.names) if len(partition.names) > 2 else 1) * count
    values, z = {}, critical_value(max(1, comparisons))
    for place, name in enumerate(partition.names):
        among = members == place
        own: Metrics = {"images": int(among.sum()), "intervals": {}, "gaps": {}}
        if retrieval:
            own = joined(own, as_metrics(_of_retrieval(queries, retrieval, among)[0]))
            ours, theirs = (_of_retrieval(queries, retrieval, side, z) for side in (among, ~among))
            own["gaps"] |= _gaps(ours, theirs, "balanced_recall_at_1")[0]
        if answers:
            own = joined(own, answers[among].metrics())
            ours, theirs = (_of_answers(answers, side, z) for side in (among, ~among))
            gaps, of_classes = _gaps(ours, theirs, answers.kind.mean_sensitivity)
            own["gaps"] |= gaps | {"sensitivity": {answers.names[label]: gap for label, gap in of_classes.items()}}
        values[name] = own
    is_given = np.array(partition.names)[members] != NOT_GIVEN
    told = predictability(queries[is_given], members[is_given])
    return {"values": values, "comparisons": comparisons} | as_metrics({"auroc_within_class": told} if told else {})
