"""Running the cells, and gathering their metrics."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np

from lookalike.console import note
from lookalike.data.checks.leaks import leaked_queries
from lookalike.errors import LookalikeError, Message, without_names
from lookalike.evaluation.compare.cells import Cell, Train
from lookalike.evaluation.compare.folder import ComparisonFolder, Work, complete, refuse_if_all_failed
from lookalike.evaluation.compare.hiding import hide_cells, without_data_names
from lookalike.evaluation.compare.outcome import Outcome, outcome_of
from lookalike.evaluation.compare.rows import compared
from lookalike.evaluation.compare.shared_setup import shared_setup
from lookalike.evaluation.compare.variants import Sweep, Variant, list_variants
from lookalike.metrics.retrieval import can_search_each_other
from lookalike.planning.options import Split
from lookalike.planning.request import layered, make_request
from lookalike.settings import Table
from lookalike.storage.cache import Cache


@dataclass(frozen=True)
class Grid:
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
    """Yields the result while the folder is still locked."""
    if grid.folds is not None:
        if grid.folds < 2 or on != "test":
            raise LookalikeError("--folds needs 2 or more. Each fold has a validation split of its own, so omit --on.")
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
        for name, variant in starts.items():
            encoder = setup.untrained(variant.overrides)
            untrained[name] = [outcome_of(encoder, setup.plan.config, dataset, on, cache) for _, dataset in splits]
            identities[name] = encoder.identity
            backbones.append(encoder.network.description.architecture.name)
            del encoder
        cells, work = {}, {}
        for seed, (fold, (of_fold, dataset)), variant in product(grid.seeds, enumerate(splits), variants):
            own = layered(layered(setup.overrides, of_fold), variant.overrides | {"seed": seed})
            cell = Cell.under(out / "cells", variant.name, own, on, identities[variant.untrained.name])
            title = f"{variant.name}, seed {seed}" + f", fold {fold + 1}" * bool(grid.folds)
            cells[variant.name, seed, fold] = cell
            work[variant.name, seed, fold] = Work(
                title, cell.vectors_file, partial(cell.complete, train, dataset, cache, plugins)
            )
        if stored and not any(cell.run.path.exists() for cell in cells.values()) and any(out.glob("cells/*")):
            note(f"The cells in {out} were made by other code, weights or variants, so new ones are made beside them.")
        failures = complete(list(work.values()))
        # One failed fold spoils its seed.
        failed = {key[:2]: failures[one.title] for key, one in work.items() if one.title in failures}
        cells = {key: cell for key, cell in cells.items() if key[:2] not in failed}
        like = next(iter(untrained.values()))
        outcomes = untrained | {
            variant.name: [cell.outcome(like[fold]) for (name, _, fold), cell in cells.items() if name == variant.name]
            for variant in variants
        }
        rows = [*(variant.untrained for variant in starts.values()), *variants]
        result = {
            "data": Path(setup.plan.config.data.source).name,
            "split": on,
            "folds": grid.folds,
            "has_groups": setup.dataset.has_groups,
            "synthetic": setup.plan.config.data.synthetic,
            "backbone": ", ".join(backbones),
            "steps": setup.overrides["budget"]["steps"],
            "baseline": baseline,
            **compared(rows, outcomes, baseline, len(splits)),
            "without_leaks": _without_leaks(rows, outcomes, baseline, leaked_queries(setup.dataset, on)),
            "failures": [{"name": name, "seed": seed, "reason": reason} for (name, seed), reason in failed.items()],
            "warnings": _warnings(setup.dataset.warnings, cells),
        }
        if setup.hides_names:
            hide_cells(out / "cells")
        yield without_data_names(result) if setup.hides_names else result
    refuse_if_all_failed(list(work.values()), failures)


def _check_rows(variants: list[Variant], untrained: list[str], baseline: str, overrides: Table) -> None:
    if baseline not in (names := [*untrained, *(variant.name for variant in variants)]):
        raise LookalikeError(f"The baseline {baseline!r} is not compared. Choose from: {', '.join(map(repr, names))}.")
    for variant in variants:
        try:
            make_request(layered(overrides, variant.overrides))
        except LookalikeError as error:
            raise LookalikeError(f"{variant.name}: {error}") from error


def _without_leaks(
    variants: list[Variant], outcomes: dict[str, list[Outcome]], baseline: str, leaked: np.ndarray
) -> Table | None:
    """None if no query leaks, as in any fold, or if too few do not."""
    if not (leaked.any() and can_search_each_other(outcomes[variants[0].name][0].embedded[~leaked])):
        return None
    return compared(
        variants, {name: [one.among(~leaked) for one in own] for name, own in outcomes.items()}, baseline, 1
    )


def _warnings(shared: list[str], cells: dict[tuple[str, int, int], Cell]) -> list[str]:
    known = set(map(without_names, shared))
    own = (
        Message(f"{name}: {text}")
        for (name, _, _), cell in cells.items()
        for text in cell.warnings()
        if text not in known
    )
    return [*shared, *dict.fromkeys(own)]
