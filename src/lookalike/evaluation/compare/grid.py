"""Running the cells, and gathering their metrics."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lookalike.console import note, warn
from lookalike.errors import LookalikeError
from lookalike.evaluation.compare.cells import Cell
from lookalike.evaluation.compare.shared_setup import check_folder, settle
from lookalike.evaluation.compare.variants import UNTRAINED, Sweep, Variant, list_variants
from lookalike.metrics.differences import Repeats, difference
from lookalike.metrics.retrieval import Embedded
from lookalike.metrics.scoring import summarise
from lookalike.metrics.spectrum import spectral_decay
from lookalike.planning.options import SharedOptions, Split
from lookalike.planning.request import configure, flags_of, layered, overrides_of
from lookalike.report.comparison.page import write_comparison
from lookalike.settings import Table
from lookalike.storage.cache import Cache
from lookalike.storage.run_folder import locked


@dataclass(frozen=True)
class Grid:
    methods: list[str]
    seeds: list[int]
    variants_file: Path | None = None
    sweeps: list[Sweep] = field(default_factory=list)
    baseline: str | None = None


def compare(
    data: Path | None,
    out: Path,
    grid: Grid,
    options: SharedOptions,
    settings: Mapping[str, Any],
    on: Split,
    plugins: list[str],
) -> Table:
    overrides = overrides_of(flags_of(data, options, settings), options.config)
    variants = list_variants(grid.methods, grid.variants_file, grid.sweeps, overrides.get("method"))
    baseline = grid.baseline or variants[0].name
    if baseline not in (names := [UNTRAINED, *(variant.name for variant in variants)]):
        raise LookalikeError(f"The baseline {baseline!r} is not compared. Choose from: {', '.join(map(repr, names))}.")
    for variant in variants:
        try:
            configure(layered(overrides, variant.overrides))
        except LookalikeError as error:
            raise LookalikeError(f"{variant.name}: {error}") from error
    check_folder(out)

    cache = Cache(options.cache_dir)
    with locked(out), torch.random.fork_rng(devices=[]):
        setup = settle(out, overrides, variants[0].overrides, len(variants) * len(grid.seeds), cache, options.overwrite)
        queries = setup.untrained_queries(on, cache)
        cells = {
            (variant.name, seed): Cell.under(
                out / "cells", variant.name, layered(setup.overrides, variant.overrides | {"seed": seed}), on
            )
            for seed in grid.seeds
            for variant in variants
        }
        failures = _complete(cells, cache, plugins)
        rows = _rows(variants, {key: cell for key, cell in cells.items() if key not in failures}, queries, baseline)
        result = {
            "data": Path(setup.config.data.source).name,
            "split": on,
            "queries": len(queries),
            "backbone": setup.data.source.architecture.name,
            "steps": setup.overrides["budget"]["steps"],
            "baseline": baseline,
            "rows": rows,
            "failures": [{"name": name, "seed": seed, "reason": reason} for (name, seed), reason in failures.items()],
            "warnings": setup.data.dataset.warnings,
        }
        write_comparison(result, out)
    if len(failures) == len(cells):
        raise LookalikeError(f"Every cell failed. The first: {next(iter(failures.values()))}")
    note(f"The comparison is {out / 'comparison.html'}")
    return result


def _complete(cells: dict[tuple[str, int], Cell], cache: Cache, plugins: list[str]) -> dict[tuple[str, int], str]:
    failures = {}
    for number, ((name, seed), cell) in enumerate(cells.items(), 1):
        done = cell.vectors_file.exists()
        note(f"Cell {number}/{len(cells)}: {name}, seed {seed}{', is already done' if done else ''}.")
        if not done and (reason := cell.complete(cache, plugins)):
            warn(f"{name}, seed {seed}, failed: {reason}")
            failures[name, seed] = reason
    return failures


def _rows(
    variants: list[Variant], cells: dict[tuple[str, int], Cell], untrained: Embedded, baseline: str
) -> list[Table]:
    rows: list[Table] = []
    repeats = {}
    for variant in [Variant(UNTRAINED, {}, {}), *variants]:
        own = {seed: cell for (name, seed), cell in cells.items() if name == variant.name}
        embedded = [replace(untrained, vectors=np.load(cell.vectors_file)) for cell in own.values()]
        if variant.name == UNTRAINED:
            embedded = [untrained]
        if not embedded:
            continue
        repeats[variant.name] = Repeats([summarise(one) for one in embedded])
        values = repeats[variant.name].values | {"spectral_decay": [spectral_decay(one.vectors) for one in embedded]}
        costs = [cell.costs() for cell in own.values()]
        values |= {key: [cost[key] for cost in costs] for key in (costs[0] if costs else ())}
        rows.append(
            {
                "name": variant.name,
                "family": variant.family,
                "varied": variant.varied,
                "seeds": list(own),
                "values": values,
            }
        )
    for row in rows:
        comparable = row["name"] != baseline and baseline in repeats
        row["differences"] = difference(repeats[row["name"]], repeats[baseline]) if comparable else {}
    return rows
