"""The metrics of each subgroup of the columns that `--by` names, and each subgroup's gap to all other images."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from lookalike.console import muted, note
from lookalike.data.dataset import Case, Dataset
from lookalike.data.labels.text import folded
from lookalike.data.quantities import as_ranges, band_names, is_missing
from lookalike.data.reading import read_dataset
from lookalike.data.settings import DataSettings
from lookalike.errors import LookalikeError, some_of
from lookalike.evaluation.class_mix import Side, gaps_at_same_mix
from lookalike.evaluation.run_evaluation import Evaluation
from lookalike.io.tables import column_key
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
from lookalike.metrics.predictions import Answers, joined
from lookalike.metrics.probes import predictability
from lookalike.metrics.retrieval import Embedded, Retrieval
from lookalike.settings import updated

NOT_GIVEN, _OTHER = "not given", "other"
_REQUEST = re.compile(r"(?P<name>.+?)(?P<bands>(?::-?\d+(?:\.\d+)?)+|:each)?")
_TITLE_OF_IDS = re.compile(
    r"(patient|subject|participant|person|lesion|accession|mrn)(id|uid|name|number|no)?"
    r"|(study|series|case|image|file)(instance)?(id|uid|name|number|no)|id|uid|(first|last|full|sur)?name"
)
_MOST_NUMBERS_WITHOUT_BANDS, _MOST_SUBGROUPS = 6, 50
# In a column of numbers these cells are missing values, but beside "+" or "mild" they mean a negative finding.
_NEGATIVE = ("-", "none")

Estimates = tuple[dict[str, Estimate], dict[int, Estimate]]
"""The overall estimates by the name of the metric, and each class's sensitivity or R@1 by the number of the class."""


@dataclass(frozen=True)
class Partition:
    """A division of the images into named subgroups."""

    names: list[str]
    members: np.ndarray
    """For each image (N,), the index of its subgroup in `names`."""

    def among(self, chosen: np.ndarray) -> "Partition":
        """Return the partition of the chosen images only, without subgroups that become empty."""
        present, members = np.unique(self.members[chosen], return_inverse=True)
        return Partition([self.names[place] for place in present], members)


@dataclass(frozen=True)
class Column:
    """A column of the user's table by which the metrics are broken down, with each image's cell."""

    title: str
    cells: dict[Path, str]
    bands: str
    """How to divide numbers, as the user wrote it: bounds such as `:40:60`, `:each` for no bands, or "" to decide here.
    """
    gives_names_away: bool = False
    """Whether the cells hold ids or the names of files or folders. If so, results number the subgroups to hide those.
    """
    is_personal: bool = False
    """Whether most patients (groups) have a value that no other patient has, as with ids or precise measurements."""
    single_values: frozenset[str] = frozenset()
    """The text values that only one patient (group) has. They could identify that patient, so are pooled as "other"."""

    def partition(self, cases: Sequence[Case]) -> Partition:
        """Divide the cases into subgroups by their cells, and refuse a column that could identify patients."""
        cells = [self.cells.get(case.path, "") for case in cases]
        if not self.bands and not self.is_personal:
            cells = [_OTHER if cell in self.single_values else cell for cell in cells]
        given = Counter(cell for cell in cells if not (is_missing(cell) or folded(cell) == NOT_GIVEN))
        ranges, findings = as_ranges(list(given)), Counter(cell for cell in cells if folded(cell) in _NEGATIVE)
        if not given and not findings:
            raise LookalikeError(f"The column {self.title} is blank for all of these images. Check --by.")
        has_edges = self.bands not in ("", ":each")
        is_banded = has_edges or (not self.bands and len(ranges) > max(_MOST_NUMBERS_WITHOUT_BANDS, len(given) / 2))
        if self.is_personal and (self.gives_names_away or not is_banded):
            raise LookalikeError(
                f"Most patients have their own value of {self.title}, so these may be ids. Names are hidden in "
                "all results. Give --by a column such as sex or site, or put numbers in bands, as in age:40:60."
            )
        if is_banded:
            names, places = self._banded(given, ranges)
        else:
            names, places = _categories(given + findings, ranges)
        if len(names) > _MOST_SUBGROUPS:
            raise LookalikeError(
                f"--by takes up to {_MOST_SUBGROUPS} subgroups, and the column {self.title} has {len(names):,} "
                "values. Give a column that sorts them into fewer."
            )
        if self.gives_names_away:
            numbers = [f"number {place}" for place in range(1, len(names) + 1)]
            key = ", ".join(f"{number} is {name}" for number, name in zip(numbers, names, strict=True))
            note(
                f"The column {self.title} holds names, which results never show, so its subgroups are numbered: {key}."
            )
            names = numbers
        present, members = np.unique([places.get(cell, len(names)) for cell in cells], return_inverse=True)
        return Partition([[*names, NOT_GIVEN][place] for place in present], members)

    def _banded(self, given: Counter[str], ranges: dict[str, tuple[float, float]]) -> tuple[list[str], dict[str, int]]:
        """Return the names of the numeric bands and the index of each cell's band. The default bounds are quartiles."""
        if unread := [repr(cell) for cell in given if cell not in ranges]:
            raise LookalikeError(
                f"The column {self.title} has cells that are not clearly numbers of one unit: "
                f"{some_of(unread, 4)}. Correct them or leave them blank, or pass --by {self.title}:each to make "
                "each value a subgroup."
            )

        def cut_by(edge: float) -> list[str]:
            return [cell for cell, (low, high) in ranges.items() if low < edge <= high]

        if self.bands:
            edges = sorted({float(text) for text in self.bands.split(":")[1:]})
            if cut := [repr(cell) for edge in edges for cell in cut_by(edge)]:
                raise LookalikeError(
                    f"A bound of --by {self.title}{self.bands} cuts through {some_of(cut, 4)}. Move the bound, so "
                    "that each of these ranges lies in one band."
                )
        else:
            lows = np.repeat([ranges[cell][0] for cell in given], list(given.values()))
            quartiles = np.quantile(lows, [0.25, 0.5, 0.75], method="higher").tolist()
            edges = sorted({edge for edge in quartiles if edge > lows.min() and not cut_by(edge)})
        return band_names(edges), {cell: int(np.searchsorted(edges, low, "right")) for cell, (low, _) in ranges.items()}


def read_columns(requests: Sequence[str], settings: DataSettings, like: DataSettings | None) -> list[Column]:
    """Read the columns that `--by` names from the data's table. A request looks like `sex` or `age:40:60`."""
    asked = [match for request in requests if (match := _REQUEST.fullmatch(request.strip()))]
    if not asked:
        return []
    # These are imported late, since LanceDB is slow to load.
    from lookalike.gallery.naming import naming_columns
    from lookalike.gallery.updating import cases_of

    try:
        with muted():
            dataset = read_dataset(updated(settings, keep_columns=[request["name"] for request in asked]), like=like)
    except LookalikeError as error:
        raise LookalikeError(str(error).replace("--keep-columns", "--by")) from error
    naming = naming_columns(cases_of(dataset, Path()))
    return [_column(dataset, request["name"], request["bands"] or "", naming) for request in asked]


def with_subgroups(evaluation: Evaluation, columns: Sequence[Column]) -> Evaluation:
    """Return the evaluation with the metrics of each subgroup of these columns added."""
    if not columns:
        return evaluation
    whole = evaluation.with_leaks or evaluation
    if not (whole.answers or whole.retrieval):
        raise LookalikeError(
            "--by needs scored images, and this run has no labelled split to score. Give labelled images as DATA."
        )
    cases = [whole.dataset.cases[row] for row in whole.rows]
    repeats = Counter(column.title for column in columns)
    partitions = {
        column.title + column.bands * (repeats[column.title] > 1): column.partition(cases) for column in columns
    }
    requests = dict(zip(partitions, dict.fromkeys(column.title + column.bands for column in columns), strict=True))
    if not evaluation.with_leaks:
        return _with_partitions(evaluation, partitions, requests)
    if evaluation.answers or evaluation.retrieval:
        is_clean = np.isin(whole.rows, evaluation.rows)
        evaluation = _with_partitions(
            evaluation, {title: partition.among(is_clean) for title, partition in partitions.items()}, requests
        )
    return replace(evaluation, with_leaks=_with_partitions(whole, partitions, requests))


def _column(dataset: Dataset, name: str, bands: str, naming: set[str]) -> Column:
    titles = next(iter(dataset.kept.values()), {})
    if not (title := next((title for title in titles if column_key(title) == column_key(name)), None)):
        raise LookalikeError(
            f"The column {name} holds the classes, groups or splits. Give --by another column, such as sex."
        )
    cells = {path: row[title] for path, row in dataset.kept.items()}
    gives_names_away = title in naming or bool(_TITLE_OF_IDS.fullmatch(re.sub(r"[\W_]", "", title.casefold())))
    pairs = set(zip((cells.get(case.path, "") for case in dataset.cases), dataset.groups().tolist(), strict=True))
    groups_per_value = Counter(cell for cell, _ in pairs)
    singled_out = {group for cell, group in pairs if groups_per_value[cell] == 1}
    is_personal = 2 * len(singled_out) > len({group for _, group in pairs})
    spellings = Counter(cell for cell, _ in {(folded(cell), group) for cell, group in pairs})
    single = {cell for cell in groups_per_value if spellings[folded(cell)] == 1 and not is_missing(cell)}
    return Column(
        title, cells, bands, gives_names_away, is_personal, frozenset(single - as_ranges(list(single)).keys())
    )


def _categories(given: Counter[str], ranges: dict[str, tuple[float, float]]) -> tuple[list[str], dict[str, int]]:
    """Return the names of the subgroups, with numbers in ascending order, and the index of each cell's subgroup.

    `Male` and `male` are one subgroup, and so are `1` and `1.0`. A subgroup is named by its commonest spelling.
    """
    keys = {cell: (0, *ranges[cell], "") if cell in ranges else (1, 0, 0, folded(cell)) for cell in given}
    spellings = {keys[cell]: cell for cell, _ in reversed(given.most_common())}
    places = {key: place for place, key in enumerate(sorted(spellings))}
    return [spellings[key] for key in places], {cell: places[key] for cell, key in keys.items()}


def _retrieval_estimates(queries: Embedded, retrieval: Retrieval, among: np.ndarray, z: float = Z) -> Estimates:
    if not (rows := among & retrieval.scored).any():
        return {}, {}
    names = ("recall_at_1", *queries.truth.kind.relevance_metrics)
    each = class_shares(retrieval.values["recall_at_1"][rows], queries.labels[rows], queries.groups[rows], z)
    overall = {name: share(retrieval.values[name][rows], queries.groups[rows], z) for name in names}
    return overall | {"balanced_recall_at_1": mean_of(list(each.values()))}, each


def _prediction_estimates(answers: Answers, among: np.ndarray, z: float = Z) -> Estimates:
    chosen = answers[among & answers.is_known]
    return (chosen.headlines(z) | chosen.rates_at_threshold(z), chosen.sensitivities(z)) if len(chosen) else ({}, {})


def _gaps(subgroup: Estimates, others: Estimates, balanced: str | None) -> tuple[Metrics, dict[int, Metrics]]:
    """Return the gaps between a subgroup and the other images: overall, and for each class that both sides have.

    The metric named by `balanced` is averaged over those shared classes only.
    """
    gaps = {
        name: as_gap(estimate, others[0][name])
        for name, estimate in subgroup[0].items()
        if name in others[0] and name != balanced
    }
    shared = [label for label in subgroup[1] if label in others[1]]
    if balanced and shared:
        gaps[balanced] = as_gap(*(mean_of([side[label] for label in shared]) for _, side in (subgroup, others)))
    return gaps, {label: as_gap(subgroup[1][label], others[1][label]) for label in shared}


def _check_class_mix(
    gaps: Metrics, balanced: str | None, side_of: Callable[[np.ndarray], Side], among: np.ndarray, z: float
) -> None:
    """Add to each significant gap whether the mix of classes may explain it, and the gap at the subgroup's own mix.

    The metric named by `balanced` needs no check, since it counts every class equally.
    """
    if not (names := [name for name, gap in gaps.items() if name != balanced and gap["verdict"] != "within noise"]):
        return
    same_mix = gaps_at_same_mix(side_of(among), side_of(~among), z)
    for name in names:
        if name in same_mix:
            explains = same_mix[name]["verdict"] != gaps[name]["verdict"]
            gaps[name] |= {"mix_may_explain": explains, "same_mix": same_mix[name]}
        elif not same_mix:
            gaps[name]["mix_may_explain"] = True


def _retrieval_side(queries: Embedded, retrieval: Retrieval, among: np.ndarray) -> Side:
    rows = among & retrieval.scored
    values = {name: of_queries[rows] for name, of_queries in retrieval.values.items()}

    def means(weights: np.ndarray) -> dict[str, float]:
        return {name: float(np.average(of_queries, weights=weights)) for name, of_queries in values.items()}

    return Side(queries.labels[rows], queries.groups[rows], means)


def _prediction_side(answers: Answers, among: np.ndarray) -> Side:
    chosen = answers[among & answers.is_known]
    return Side(chosen.labels, chosen.groups, chosen.subgroup_means)


def _with_partitions(evaluation: Evaluation, partitions: dict[str, Partition], requests: dict[str, str]) -> Evaluation:
    """`requests` holds, for each partition, the value of `--by` that gives it."""
    protocol = "against_each_other" if evaluation.searched is evaluation.queries.model else "against_training"
    subgroups = {
        title: _of_column(evaluation, partition) | {"protocol": protocol, "request": requests[title]}
        for title, partition in partitions.items()
    }
    members = {
        title: [partition.names[place] for place in partition.members] for title, partition in partitions.items()
    }
    return replace(evaluation, metrics=evaluation.metrics | {"subgroups": subgroups}, subgroups=members)


def _of_column(evaluation: Evaluation, partition: Partition) -> Metrics:
    """Return the metrics and gaps of each subgroup, and how well the embedding predicts the subgroup."""
    queries, answers, retrieval = evaluation.queries.model, evaluation.answers, evaluation.retrieval
    members = partition.members
    everyone = np.ones(len(members), bool)
    count = len(_retrieval_estimates(queries, retrieval, everyone)[0]) if retrieval else 0
    count += sum(len(estimates) for estimates in _prediction_estimates(answers, everyone)) if answers else 0
    # Two subgroups have the same gap with opposite signs, so they count as one comparison.
    comparisons = (len(partition.names) if len(partition.names) > 2 else 1) * count
    values, z = {}, critical_value(max(1, comparisons))
    for place, name in enumerate(partition.names):
        among = members == place
        metrics: Metrics = {"images": int(among.sum()), "intervals": {}, "gaps": {}}
        if retrieval:
            metrics = joined(metrics, as_metrics(_retrieval_estimates(queries, retrieval, among)[0]))
            inside, outside = (_retrieval_estimates(queries, retrieval, side, z) for side in (among, ~among))
            gaps = _gaps(inside, outside, "balanced_recall_at_1")[0]
            _check_class_mix(gaps, "balanced_recall_at_1", partial(_retrieval_side, queries, retrieval), among, z)
            metrics["gaps"] |= gaps
        if answers:
            metrics = joined(metrics, answers[among].metrics())
            inside, outside = (_prediction_estimates(answers, side, z) for side in (among, ~among))
            gaps, of_classes = _gaps(inside, outside, answers.kind.mean_sensitivity)
            _check_class_mix(gaps, answers.kind.mean_sensitivity, partial(_prediction_side, answers), among, z)
            metrics["gaps"] |= gaps | {"sensitivity": {answers.names[label]: gap for label, gap in of_classes.items()}}
        values[name] = metrics
    is_given = np.array(partition.names)[members] != NOT_GIVEN
    auroc = predictability(queries[is_given], members[is_given])
    return {"values": values, "comparisons": comparisons} | as_metrics({"auroc_within_class": auroc} if auroc else {})
