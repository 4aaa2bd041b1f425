"""Comparing finished runs on the test cases that they have in common, without any training."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np

from lookalike.cache.run_data import open_run_data, read_run_split
from lookalike.config.ancestors import UNKNOWN_ANCESTOR, Ancestors
from lookalike.config.options import DEFAULT_LEVEL, AnyPath, Split
from lookalike.config.settings import read_config
from lookalike.console import muted, note, warn
from lookalike.data.dataset import SPLITS, Dataset, connected, group_codes
from lookalike.data.labels.text import folded
from lookalike.data.nouns import Nouns
from lookalike.data.patients import with_known_groups
from lookalike.errors import LookalikeError, counted
from lookalike.evaluation.compare.cells import Outcome
from lookalike.evaluation.compare.ranking import compared
from lookalike.evaluation.compare.setup import Variant
from lookalike.evaluation.run_predictor import RunPredictor, paired_with_truth
from lookalike.evaluation.seen_cases import check_split_is_unseen
from lookalike.inference.description import MOST_CLASSES_TO_PREDICT
from lookalike.inference.encoder import Encoder
from lookalike.metrics.predictions import Answers
from lookalike.metrics.retrieval import Embedded, can_search_each_other
from lookalike.settings import Table
from lookalike.storage.run_folder import RunFolder, cache_of

# With fewer groups than this, a bootstrap over the groups underestimates the noise.
_FEWEST_GROUPS = 20
_SAME_SPLIT = "To give two runs the same split, train the second with --split-from FIRST."


@dataclass(frozen=True)
class CommonCases:
    """The cases of a split that several runs share, and that none of the runs has seen."""

    rows: list[np.ndarray]
    """For each run, the rows of the cases in its data set. The cases have the same order for all runs."""
    groups: np.ndarray
    """Each case's group number. Two cases share a number if any of the runs puts them in one group."""
    left_out: dict[str, int]
    """How many other cases of the runs' splits are `trained_on`, `not_shared` or `labelled_differently`."""


def compare_runs(
    runs: Sequence[RunFolder],
    on: Split,
    baseline: str | None,
    open_model: Callable[[Path], Encoder],
    cache_dir: AnyPath | None,
    hide_names: bool,
) -> Table:
    """Score the runs' models on their common cases of the split `on`, and return the result of the comparison."""
    names = _names_of(runs, hide_names)
    for run in runs:
        run.require_model()
    configs = [read_config(run.config) for run in runs]
    for config in configs:
        check_split_is_unseen(config, on)
    baseline = _baseline_among(runs, names, baseline)
    datasets = list(map(read_run_split, runs))
    for name, dataset in zip(names, datasets, strict=True):
        if not (dataset.classes() and len(dataset.rows(on))):
            raise LookalikeError(
                f"The run {name} has no labelled {on} split. Score it on other data with `lookalike evaluate RUN DATA`."
            )
    if len(kinds := dict.fromkeys(dataset.kind.name for dataset in datasets)) > 1:
        raise LookalikeError(f"The runs learned {' and '.join(kinds)}. Give runs with the same kind of label.")
    ancestors = [Ancestors.of(config.start_from) for config in configs]
    common = common_cases([_with_ancestors(*of_run, on) for of_run in zip(datasets, ancestors, strict=True)], on)
    # Relevance must mean the same for every run, so all searches are judged by the first run's labels.
    truth, has_groups = datasets[0].numbered()[common.rows[0]], any(dataset.has_groups for dataset in datasets)
    queries = Embedded.of(np.empty((len(common.groups), 0)), truth, common.groups, has_groups)
    warnings = _warnings_about(common, on) + [UNKNOWN_ANCESTOR] * any(not of_run.is_complete for of_run in ancestors)
    if not can_search_each_other(queries):
        raise LookalikeError(" ".join([f"The runs have too few {on} cases in common to be compared.", *warnings]))

    scored = [_scored(*of_run, on, open_model, cache_dir) for of_run in zip(runs, datasets, common.rows, strict=True)]
    answers = [of_run for _, of_run, _ in scored]
    if not _predict_alike(answers):
        if any(answers):
            warnings.append("The models do not predict the same classes, so only their searches are compared.")
        answers = [None] * len(runs)
    outcomes = {
        name: [Outcome(replace(queries, vectors=vectors), of_run)]
        for name, (vectors, _, _), of_run in zip(names, scored, answers, strict=True)
    }
    variants = [Variant(name, {}, {"method": config.method}) for name, config in zip(names, configs, strict=True)]
    scores = compared(variants, outcomes, baseline, 1, by_predictions=True)
    for row, (_, _, backbone) in zip(scores["rows"], scored, strict=True):
        row["backbone"] = backbone
    if scores["groups"] < _FEWEST_GROUPS:
        warnings.append(f"The cases come from only {scores['groups']} groups, so the intervals are too narrow.")
    for warning in (*scores["alarms"], *warnings):
        warn(warning)
    return {
        "data": "these data",
        "split": on,
        "finished_runs": True,
        "folds": None,
        "has_groups": has_groups,
        "nouns": asdict(Nouns.of(datasets[0].cases, configs[0].data.case_kind.by, runs[0].read_manifest().grouped_by)),
        "synthetic": any(config.data.synthetic for config in configs),
        "baseline": baseline,
        **scores,
        "left_out": common.left_out,
        "with_leaks": None,
        "failures": [],
        "warnings": [*scores["alarms"], *warnings],
    }


def common_cases(datasets: Sequence[Dataset], on: Split) -> CommonCases:
    """Find the cases that lie in the split `on` of every data set with one label, and that no run has seen.

    Cases are matched by their content. A run has seen a case if that case, a duplicate or another case of its group was
    used to train or to choose the run's model. The groups of all runs count, since one run may know of more groups.
    """
    cases = [case for dataset in datasets for case in dataset.cases]
    starts = np.cumsum([0, *map(len, datasets)])
    by_run = np.concatenate([dataset.groups() + start for dataset, start in zip(datasets, starts, strict=False)])
    groups = connected(by_run, group_codes(case.digest for case in cases))
    seen = set(groups[[case.split in SPLITS[: SPLITS.index(on)] for case in cases]].tolist())

    rows_by_key: dict[tuple[str, int], list[int]] = {}
    for dataset, start in zip(datasets, starts, strict=False):
        copies: Counter[str] = Counter()
        for row in (dataset.rows(on) + start).tolist():
            copies[cases[row].digest] += 1
            rows_by_key.setdefault((cases[row].digest, copies[cases[row].digest]), []).append(row)
    kept, left_out = [], dict.fromkeys(("trained_on", "not_shared", "labelled_differently"), 0)
    for rows in rows_by_key.values():
        if groups[rows[0]] in seen:
            left_out["trained_on"] += 1
        elif len(rows) < len(datasets):
            left_out["not_shared"] += 1
        elif len({folded(cases[row].label) for row in rows}) > 1:
            left_out["labelled_differently"] += 1
        else:
            kept.append(rows)
    if left_out["labelled_differently"] > len(kept):
        raise LookalikeError(
            f"The runs give most of their common {on} cases different labels. Give runs that learned the same labels."
        )
    table = np.array(kept, np.int64).reshape(-1, len(datasets))
    return CommonCases(list((table - starts[:-1]).T), groups[table[:, 0]], left_out)


def _with_ancestors(dataset: Dataset, ancestors: Ancestors, on: Split) -> Dataset:
    """Return a run's data set, followed by the cases that its model had seen before the run began."""
    seen = [case for cases in ancestors.cases for case in cases if case.split in SPLITS[: SPLITS.index(on)]]
    with muted():
        return Dataset([*dataset.cases, *with_known_groups(seen, dataset.cases)])


def _warnings_about(common: CommonCases, on: Split) -> list[str]:
    reasons = {
        "trained_on": "they, their duplicates or their groups were used to train or choose a model, or a model that it "
        f"started from. {_SAME_SPLIT}",
        "not_shared": "they are not in the data of every run.",
        "labelled_differently": "the runs give them different labels.",
    }
    return [
        f"{counted(count, f'{on} case is', f'{on} cases are')} left out, because {reasons[key]}"
        for key, count in common.left_out.items()
        if count
    ]


def _scored(
    run: RunFolder,
    recorded: Dataset,
    rows: np.ndarray,
    on: Split,
    open_model: Callable[[Path], Encoder],
    cache_dir: AnyPath | None,
) -> tuple[np.ndarray, Answers | None, str]:
    """Return a run's embeddings of these rows of its `recorded` split, any predictions, and its backbones' names."""
    encoder, cache = open_model(run.path), cache_of(run, cache_dir)
    dataset, images = open_run_data(run, encoder.views, cache, on)
    row_of = {(case.path, case.digest): row for row, case in enumerate(dataset.cases)}
    keys = [(recorded.cases[row].path, recorded.cases[row].digest) for row in rows]
    if lost := sum(key not in row_of for key in keys):
        raise LookalikeError(
            f"{counted(lost, f'{on} case')} of {run.path} changed or went missing after the training. Put them back, "
            "or withdraw them with `lookalike remove`."
        )
    rows, model = np.array([row_of[key] for key in keys]), encoder.description
    encoded, answers = encoder.encode_rows(images, rows, cache), None
    if 0 < len(model.classes) <= MOST_CLASSES_TO_PREDICT and not read_config(run.config).data.unseen_classes:
        predictor = RunPredictor(run, encoder, cache.folder).load_or_fit()
        answer = predictor.answer(encoded, model.classes, DEFAULT_LEVEL, dataset.kind)
        answers = paired_with_truth(answer, dataset, rows)
    backbones = [model, *(learner.description for learner in model.learners if learner.weight)]
    return encoded.vectors, answers, " + ".join(network.architecture.name for network in backbones)


def _predict_alike(answers: Sequence[Answers | None]) -> bool:
    """Return whether every run has predictions, and their mean AUROCs are over the same classes."""
    classes = {of_run and frozenset(folded(of_run.names[label]) for label in of_run.rankings) for of_run in answers}
    return len(classes) == 1 and None not in classes


def _names_of(runs: Sequence[RunFolder], hide_names: bool) -> list[str]:
    """Return a name for each run's row: its folder's name, with its place in the list if two folders share a name.

    If names are hidden, by the user now or by any of the runs, the rows are only numbered.
    """
    folders = [run.path.resolve() for run in runs]
    if len(set(folders)) < max(2, len(folders)):
        raise LookalikeError("A comparison of finished runs needs two or more different runs. Name each run once.")
    if hide_names or any(run.hides_names for run in runs):
        note("Names are hidden, so the runs are numbered in the order in which you gave them.")
        return [f"run {place}" for place in range(1, len(runs) + 1)]
    counts = Counter(folder.name for folder in folders)
    return [folder.name + f" ({place})" * (counts[folder.name] > 1) for place, folder in enumerate(folders, 1)]


def _baseline_among(runs: Sequence[RunFolder], names: list[str], baseline: str | None) -> str:
    """Return the name of the baseline's row. The user may give that name or the run's path."""
    for run, name in zip(runs, names, strict=True):
        if baseline is None or baseline == name or RunFolder(baseline).path.resolve() == run.path.resolve():
            return name
    raise LookalikeError(f"The baseline {baseline!r} is none of the runs. Choose from: {', '.join(map(repr, names))}.")
