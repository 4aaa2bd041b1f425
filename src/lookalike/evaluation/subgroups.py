"""The metrics of each subgroup of patients, and their gaps to all the others."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from lookalike.data.dataset import rows_by
from lookalike.errors import LookalikeError
from lookalike.evaluation.findings import Findings
from lookalike.evaluation.subgroup_columns import NOT_GIVEN, Column, Partition
from lookalike.metrics.answers import joined
from lookalike.metrics.intervals import Metrics, as_gap, as_metrics, class_shares, critical_value, mean_of, share
from lookalike.metrics.predictability import predictability


@dataclass(frozen=True)
class _Hits:
    """Whether each image got a right answer of one kind, and the metrics that follow from that."""

    name: str
    right: np.ndarray
    counts: np.ndarray
    """(N,) whether the image is scored."""
    labels: np.ndarray
    groups: np.ndarray

    def metrics(self, among: np.ndarray) -> Metrics:
        if not (rows := among & self.counts).any():
            return {"intervals": {}}
        each = class_shares(self.right[rows], self.labels[rows], self.groups[rows])
        overall = share(self.right[rows], self.groups[rows])
        return as_metrics({self.name: overall, f"balanced_{self.name}": mean_of(list(each.values()))})

    def gaps(self, among: np.ndarray, z: float) -> tuple[Metrics, dict[int, Metrics]]:
        """To the other images: overall, in the mean of the classes that both sides have, and in each of those."""
        sides = among & self.counts, ~among & self.counts
        if not all(side.any() for side in sides):
            return {}, {}
        gaps = {self.name: as_gap(*(share(self.right[side], self.groups[side], z) for side in sides))}
        ours, theirs = (class_shares(self.right[side], self.labels[side], self.groups[side], z) for side in sides)
        if shared := [label for label in ours if label in theirs]:
            means = (mean_of([side[label] for label in shared]) for side in (ours, theirs))
            gaps[f"balanced_{self.name}"] = as_gap(*means)
        return gaps, {label: as_gap(ours[label], theirs[label]) for label in shared}


def with_subgroups(findings: Findings, columns: Sequence[Column]) -> Findings:
    if not columns:
        return findings
    if not (findings.answers or findings.retrieval):
        raise LookalikeError("--by needs scored images. This run has no labelled split to score, so give some as DATA.")
    samples = [findings.dataset.samples[row] for row in findings.rows]
    repeats = Counter(column.title for column in columns)
    partitions = {one.title + one.bands * (repeats[one.title] > 1): one.partition(samples) for one in columns}
    protocol = "against_each_other" if findings.searched is findings.queries.model else "against_training"
    subgroups = {
        title: _of_column(findings, title, partition) | {"protocol": protocol}
        for title, partition in partitions.items()
    }
    members = {title: [own.names[place] for place in own.members] for title, own in partitions.items()}
    return replace(findings, metrics=findings.metrics | {"subgroups": subgroups}, subgroups=members)


def _of_column(findings: Findings, title: str, partition: Partition) -> Metrics:
    queries, answers, retrieval, members = (
        findings.queries.model,
        findings.answers,
        findings.retrieval,
        partition.members,
    )
    if len(partition.names) > 1 and all(len(np.unique(queries.groups[rows])) == 1 for _, rows in rows_by(members)):
        raise LookalikeError(f"Each value of {title} is a single patient's. Give --by a column such as sex or site.")
    kinds, classes = [], 0
    if retrieval:
        hits = retrieval.values["recall_at_1"]
        kinds.append(_Hits("recall_at_1", hits, retrieval.scored, queries.labels, queries.groups))
    if answers:
        kinds.append(_Hits("accuracy", answers.right, answers.is_known, answers.labels, answers.groups))
        classes = len(np.unique(answers.labels[answers.is_known]))
    # Of two subgroups, each one's gap is the other's.
    comparisons = (len(partition.names) if len(partition.names) > 2 else 1) * (2 * len(kinds) + classes)
    values = {}
    for place, name in enumerate(partition.names):
        among = members == place
        own: Metrics = {"images": int(among.sum()), "intervals": {}, "gaps": {}}
        for kind in kinds:
            gaps, of_classes = kind.gaps(among, critical_value(comparisons))
            own = joined(own, kind.metrics(among)) | {"gaps": own["gaps"] | gaps}
        if answers:
            own = joined(own, answers[among].metrics())
            own["gaps"]["sensitivity"] = {answers.names[label]: gap for label, gap in of_classes.items()}
        values[name] = own
    is_given = np.array(partition.names)[members] != NOT_GIVEN
    told = predictability(queries[is_given], members[is_given])
    return {"values": values, "comparisons": comparisons} | as_metrics({"auroc_within_class": told} if told else {})
