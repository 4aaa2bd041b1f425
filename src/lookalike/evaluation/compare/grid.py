"""Running a comparison's cells, and gathering their outcomes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np

from lookalike.config.options import Split
from lookalike.config.request import layered, make_request
from lookalike.console import note, warn
from lookalike.data.dataset import Dataset
from lookalike.data.leaks import is_leak_warning, leak_warning, leaked_queries
from lookalike.data.nouns import Nouns, counts_of
from lookalike.errors import LookalikeError, without_names
from lookalike.evaluation.compare.cells import Cell, Train, outcome_of
from lookalike.evaluation.compare.folder import ComparisonFolder, Work, complete, hide_cells, refuse_if_all_failed
from lookalike.evaluation.compare.ranking import compared
from lookalike.evaluation.compare.setup import Sweep, Variant, list_variants, shared_setup
from lookalike.metrics.retrieval import Embedded, can_search_each_other
from lookalike.settings import Table
from lookalike.storage.cache import Cache


@dataclass(frozen=True)
class Grid:
    """What a comparison varies: methods, seeds, named variants, sweeps of settings, and folds."""

    methods: list[str]
    seeds: list[int]
    variants_file: Path | None = None
    sweeps: list[Sweep] = field(default_factory=list)
    baseline: str | None = None
    folds: int | None = None


@contextmanager
def compare_variants(
    overrides: Table, out: Path, grid: Grid, on: Split, overwrite: bool, cache: Cache, plugins: list[str], train: Train
) -> Iterator[Table]:
    """Train and score every variant with every seed and fold, and yield the result while the folder is locked."""
    if grid.folds is not None:
        if grid.folds < 2 or on != "test":
            raise LookalikeError(
                "--folds needs 2 or more folds. Each fold has its own validation and test images, so omit --on."
            )
        overrides = layered(overrides, {"data": {"test_fold": [1, grid.folds]}})
    variants = list_variants(grid.methods, grid.variants_file, grid.sweeps, overrides.get("method"))
    baseline = grid.baseline or variants[0].name
    starts: dict[str, Variant] = {}
    for variant in variants:
        starts.setdefault(variant.untrained.name, variant)
    _check_rows(variants, list(starts), baseline, overrides)
    folder = ComparisonFolder(out, "lookalike-comparison.json", "comparison")
    folder.check()
    with folder.opened(overwrite) as stored:
        count = len(variants) * len(grid.seeds) * (grid.folds or 1)
        setup = shared_setup(folder, stored, overrides, variants[0].overrides, count, cache)
        splits, untrained, identities, backbones = setup.splits(grid.folds), {}, {}, []
        leaked = _leaked_queries(setup.dataset, on)
        for name, variant in starts.items():
            encoder = setup.untrained(variant.overrides)
            untrained[name] = [outcome_of(encoder, setup.plan.config, dataset, on, cache) for _, dataset in splits]
            identities[name] = encoder.identity
            backbones.append(encoder.description.architecture.name)
            del encoder
        cells, work = {}, {}
        for seed, (fold, (of_fold, dataset)), variant in product(grid.seeds, enumerate(splits), variants):
            settings = layered(layered(setup.overrides, of_fold), variant.overrides | {"seed": seed})
            cell = Cell.under(out / "cells", variant.name, settings, on, identities[variant.untrained.name])
            title = f"{variant.name}, seed {seed}" + f", fold {fold + 1}" * bool(grid.folds)
            cells[variant.name, seed, fold] = cell
            work[variant.name, seed, fold] = Work(
                title, cell.vectors_file, partial(cell.complete, train, dataset, cache, plugins)
            )
        if stored and not any(cell.run.path.exists() for cell in cells.values()) and any(out.glob("cells/*")):
            note(
                f"The cells in {out} were made by other code, weights or variants, so they are not reused. New "
                "models are trained beside them."
            )
        failures = complete(list(work.values()))
        # If one fold fails, all folds of that variant and seed are left out.
        failed = {key[:2]: failures[task.title] for key, task in work.items() if task.title in failures}
        cells = {key: cell for key, cell in cells.items() if key[:2] not in failed}
        like = next(iter(untrained.values()))
        outcomes = untrained | {
            variant.name: [cell.outcome(like[fold]) for (name, _, fold), cell in cells.items() if name == variant.name]
            for variant in variants
        }
        rows = [*(variant.untrained for variant in starts.values()), *variants]
        clean, with_leaks = outcomes, None
        # Folds never leak, so a comparison with leaks has a single split.
        if leaked.any():
            clean = {name: [outcome.among(~leaked) for outcome in of_row] for name, of_row in outcomes.items()}
            with_leaks = compared(rows, outcomes, baseline, 1)
        # A cross-validation of plain classes is what a study of a classifier reports, so its predictions rank it.
        scores = compared(rows, clean, baseline, len(splits), bool(grid.folds) and not setup.dataset.kind.is_graded)
        alarms = scores["alarms"]
        alarms += [leak_warning(int(leaked.sum()), int((~leaked).sum()), on)] if with_leaks else []
        for alarm in alarms:
            warn(alarm)
        data = setup.dataset
        result = {
            "data": "these data",
            "split": on,
            "folds": grid.folds,
            "has_groups": setup.dataset.has_groups,
            "nouns": asdict(Nouns.of(data.cases, setup.plan.config.data.case_kind.by, data.grouped_by)),
            "counts": _counts(data, bool(grid.folds)),
            "class_count": len(data.classes()),
            "hides_names": setup.hides_names,
            "synthetic": setup.plan.config.data.synthetic,
            "backbone": ", ".join(backbones),
            "steps": setup.overrides["budget"]["steps"],
            "baseline": baseline,
            **scores,
            "leaked_queries": int(leaked.sum()),
            "with_leaks": with_leaks,
            "failures": [
                {"name": name, "seed": seed, "reason": without_names(reason)} for (name, seed), reason in failed.items()
            ],
            "alarms": alarms,
            "warnings": [*alarms, *_warnings(setup.dataset.warnings, cells, bool(with_leaks))],
        }
        if setup.hides_names:
            hide_cells(out.glob("cells/*-seed*"))
        yield result
    refuse_if_all_failed(list(work.values()), failures)


def _counts(dataset: Dataset, in_folds: bool) -> dict[str, dict[str, int]]:
    """Count the cases and groups that the rows trained and validated on. Folds have no such fixed sets."""
    sets = {} if in_folds else {split: dataset.rows(split) for split in ("train", "val")}
    return {split: counts_of([dataset.cases[row] for row in rows]) for split, rows in sets.items() if len(rows)}


def _check_rows(variants: list[Variant], untrained: list[str], baseline: str, overrides: Table) -> None:
    if baseline not in (names := [*untrained, *(variant.name for variant in variants)]):
        raise LookalikeError(
            f"The baseline {baseline!r} is not compared, so it has no row. Choose from: {', '.join(map(repr, names))}."
        )
    for variant in variants:
        try:
            make_request(layered(overrides, variant.overrides))
        except LookalikeError as error:
            raise LookalikeError(f"{variant.name}: {error}") from error


def _leaked_queries(dataset: Dataset, on: Split) -> np.ndarray:
    """Return whether each query of the split leaks. Refuse the split if too few other queries remain to be scored."""
    leaked = leaked_queries(dataset, on)
    rows = dataset.rows(on)[~leaked]
    clean = Embedded.of(np.empty((len(rows), 0)), dataset.numbered()[rows], dataset.groups()[rows])
    if leaked.any() and not can_search_each_other(clean):
        raise LookalikeError(
            f"{leaked.sum():,} of the {len(leaked):,} {on} images share a group or a duplicate with training or "
            "validation images, and too few others remain to compare on. Pass --split none with --overwrite, and "
            "without --start-from or --split-from."
        )
    return leaked


def _warnings(shared: Sequence[str], cells: dict[tuple[str, int, int], Cell], has_leak_alarm: bool) -> list[str]:
    """Return the warnings about the shared data, followed by each variant's further warnings under its name."""
    known = dict.fromkeys(map(without_names, shared))
    of_cells = (
        f"{name}: {text}" for (name, _, _), cell in cells.items() for text in cell.warnings() if text not in known
    )
    of_data = (text for text in known if not (has_leak_alarm and is_leak_warning(text)))
    return [*of_data, *dict.fromkeys(of_cells)]
