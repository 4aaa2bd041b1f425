"""The metrics of each subgroup that `--by` names, and its gap to all other images."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

import numpy as np

from lookalike.console import muted, note
from lookalike.data.dataset import Case, Dataset
from lookalike.data.labels.text import folded
from lookalike.data.reading import read_dataset
from lookalike.data.settings import DataSettings
from lookalike.errors import LookalikeError, some_of
from lookalike.evaluation.run_evaluation import Evaluation
from lookalike.gallery.filters import as_ranges, is_missing
from lookalike.gallery.naming import naming_columns
from lookalike.gallery.updating import cases_of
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

# --- Which subgroup each image is in, by the columns that `--by` names.

NOT_GIVEN, _OTHER = "not given", "other"
_REQUEST = re.compile(r"(?P<name>.+?)(?P<bands>(?::-?\d+(?:\.\d+)?)+|:each)?")
_TITLE_OF_IDS = re.compile(
    r"(patient|subject|participant|person|lesion|accession|mrn)(id|uid|name|number|no)?"
    r"|(study|series|case|image|file)(instance)?(id|uid|name|number|no)|id|uid|(first|last|full|sur)?name"
)
_MOST_NUMBERS_APART, _MOST_SUBGROUPS = 6, 50
# Among measurements these are missing values, but beside "+" or "mild" they are findings.
_NEGATIVE = ("-", "none")


@dataclass(frozen=True)
class Partition:
    names: list[str]
    members: np.ndarray
    """(N,) each image's place in `names`."""

    def among(self, chosen: np.ndarray) -> "Partition":
        present, members = np.unique(self.members[chosen], return_inverse=True)
        return Partition([self.names[place] for place in present], members)


@dataclass(frozen=True)
class Column:
    title: str
    cells: dict[Path, str]
    bands: str
    """As the user wrote them: `:40:60`, `:each` or nothing."""
    gives_names_away: bool = False
    """Whether its cells hold ids, or the names of files or folders. Its subgroups then get numbers."""
    is_personal: bool = False
    """Whether most groups have a value that no other group has, as with ids, and also with fine measurements."""
    single_values: frozenset[str] = frozenset()
    """The words that only one group has. They may name a patient, so they are pooled."""

    def partition(self, cases: Sequence[Case]) -> Partition:
        cells = [self.cells.get(one.path, "") for one in cases]
        if not self.bands and not self.is_personal:
            cells = [_OTHER if cell in self.single_values else cell for cell in cells]
        given = Counter(cell for cell in cells if not (is_missing(cell) or folded(cell) == NOT_GIVEN))
        ranges, findings = as_ranges(list(given)), Counter(cell for cell in cells if folded(cell) in _NEGATIVE)
        if not given and not findings:
            raise LookalikeError(f"The column {self.title} is blank for all of these images. Check --by.")
        has_edges = self.bands not in ("", ":each")
        is_banded = has_edges or (not self.bands and len(ranges) > max(_MOST_NUMBERS_APART, len(given) / 2))
        if self.is_personal and (self.gives_names_away or not is_banded):
            raise LookalikeError(
                f"Most patients have their own value of {self.title}, so these may be ids. Names are hidden in all "
                "results. Give --by a column such as sex or site, or put numbers in bands, as in age:40:60."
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
            note(f"The column {self.title} holds names, which results never show. In that column, {key}.")
            names = numbers
        present, members = np.unique([places.get(cell, len(names)) for cell in cells], return_inverse=True)
        return Partition([[*names, NOT_GIVEN][place] for place in present], members)

    def _banded(self, given: Counter[str], ranges: dict[str, tuple[float, float]]) -> tuple[list[str], dict[str, int]]:
        if unread := [repr(cell) for cell in given if cell not in ranges]:
            raise LookalikeError(
                f"The column {self.title} has cells that are not clearly numbers of one unit: {some_of(unread, 4)}. "
                f"Correct them or leave them blank, or pass --by {self.title}:each."
            )

        def cut_by(edge: float) -> list[str]:
            return [cell for cell, (low, high) in ranges.items() if low < edge <= high]

        if self.bands:
            edges = sorted({float(text) for text in self.bands.split(":")[1:]})
            if cut := [repr(cell) for edge in edges for cell in cut_by(edge)]:
                raise LookalikeError(f"--by {self.title}{self.bands} cuts through {some_of(cut, 4)}. Move the bound.")
        else:
            lows = np.repeat([ranges[cell][0] for cell in given], list(given.values()))
            quartiles = np.quantile(lows, [0.25, 0.5, 0.75], method="higher").tolist()
            edges = sorted({edge for edge in quartiles if edge > lows.min() and not cut_by(edge)})
        bounds = [np.format_float_positional(edge, trim="-") for edge in edges]
        inner = (f"{low} to under {high}" for low, high in pairwise(bounds))
        names = [f"under {bounds[0]}", *inner, f"{bounds[-1]} and over"] if bounds else ["given"]
        return names, {cell: int(np.searchsorted(edges, low, "right")) for cell, (low, _) in ranges.items()}


def read_columns(requests: Sequence[str], settings: DataSettings, like: DataSettings | None) -> list[Column]:
    """A request is a column's name, perhaps with its bands."""
    asked = [found for request in requests if (found := _REQUEST.fullmatch(request.strip()))]
    if not asked:
        return []
    try:
        with muted():
            dataset = read_dataset(updated(settings, keep_columns=[one["name"] for one in asked]), like=like)
    except LookalikeError as error:
        raise LookalikeError(str(error).replace("--keep-columns", "--by")) from error
    naming = naming_columns(cases_of(dataset, Path()))
    return [_column(dataset, one["name"], one["bands"] or "", naming) for one in asked]


def _column(dataset: Dataset, name: str, bands: str, naming: set[str]) -> Column:
    titles = next(iter(dataset.kept.values()), {})
    if not (title := next((one for one in titles if column_key(one) == column_key(name)), None)):
        raise LookalikeError(f"The column {name} holds the classes, groups or splits. Give --by another, such as sex.")
    cells = {path: own[title] for path, own in dataset.kept.items()}
    gives_names_away = title in naming or bool(_TITLE_OF_IDS.fullmatch(re.sub(r"[\W_]", "", title.casefold())))
    pairs = set(zip((cells.get(one.path, "") for one in dataset.cases), dataset.groups().tolist(), strict=True))
    owners = Counter(cell for cell, _ in pairs)
    singled_out = {group for cell, group in pairs if owners[cell] == 1}
    is_personal = 2 * len(singled_out) > len({group for _, group in pairs})
    spellings = Counter(cell for cell, _ in {(folded(cell), group) for cell, group in pairs})
    single = {cell for cell in owners if spellings[folded(cell)] == 1 and not is_missing(cell)}
    return Column(
        title, cells, bands, gives_names_away, is_personal, frozenset(single - as_ranges(list(single)).keys())
    )


def _categories(given: Counter[str], ranges: dict[str, tuple[float, float]]) -> tuple[list[str], dict[str, int]]:
    """`Male` and `male` are one, as are `1` and `1.0`. Each is shown in its commonest spelling, numbers in order."""
    keys = {cell: (0, *ranges[cell], "") if cell in ranges else (1, 0, 0, folded(cell)) for cell in given}
    spellings = {keys[cell]: cell for cell, _ in reversed(given.most_common())}
    places = {key: place for place, key in enumerate(sorted(spellings))}
    return [spellings[key] for key in places], {cell: places[key] for cell, key in keys.items()}


# --- The metrics of each subgroup of patients, and their gaps to all the others.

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
