"""Running the cells, and gathering their metrics."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np

from lookalike.console import note
from lookalike.errors import LookalikeError
from lookalike.evaluation.compare.cells import Cell, Train
from lookalike.evaluation.compare.folder import ComparisonFolder, Work, complete, refuse_if_all_failed
from lookalike.evaluation.compare.hiding import hide_cells, without_data_names
from lookalike.evaluation.compare.shared_setup import shared_setup
from lookalike.evaluation.compare.variants import Sweep, Variant, list_variants
from lookalike.metrics.differences import Repeats, difference
from lookalike.metrics.retrieval import Embedded
from lookalike.metrics.scoring import summarise
from lookalike.metrics.spectrum import spectral_decay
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


@contextmanager
def compare_variants(
    overrides: Table, out: Path, grid: Grid, on: Split, overwrite: bool, cache: Cache, plugins: list[str], train: Train
) -> Iterator[Table]:
    """Yields the result while the folder is still locked."""
    variants = list_variants(grid.methods, grid.variants_file, grid.sweeps, overrides.get("method"))
    baseline = grid.baseline or variants[0].name
    starts: dict[str, Variant] = {}
    for variant in variants:
        starts.setdefault(variant.untrained.name, variant)
    if baseline not in (names := [*starts, *(variant.name for variant in variants)]):
        raise LookalikeError(f"The baseline {baseline!r} is not compared. Choose from: {', '.join(map(repr, names))}.")
    for variant in variants:
        try:
            make_request(layered(overrides, variant.overrides))
        except LookalikeError as error:
            raise LookalikeError(f"{variant.name}: {error}") from error
    folder = ComparisonFolder(out, "lookalike-comparison.json", "comparison")
    folder.check()
    with folder.opened(overwrite) as stored:
        setup = shared_setup(folder, stored, overrides, variants[0].overrides, len(variants) * len(grid.seeds), cache)
        untrained, identities, backbones = {}, {}, []
        for name, variant in starts.items():
            encoder = setup.untrained(variant.overrides)
            untrained[name], identities[name] = setup.queries(encoder, on, cache), encoder.identity
            backbones.append(encoder.network.description.architecture.name)
            del encoder
        cells = {
            (variant.name, seed): Cell.under(
                out / "cells",
                variant.name,
                layered(setup.overrides, variant.overrides | {"seed": seed}),
                on,
                identities[variant.untrained.name],
            )
            for seed in grid.seeds
            for variant in variants
        }
        titles = {(name, seed): f"{name}, seed {seed}" for name, seed in cells}
        work = [
            Work(titles[key], one.vectors_file, partial(one.complete, train, setup.dataset, cache, plugins))
            for key, one in cells.items()
        ]
        if stored and not any(cell.run.path.exists() for cell in cells.values()) and any(out.glob("cells/*")):
            note(f"The cells in {out} were made by other code, weights or variants, so new ones are made beside them.")
        failures = complete(work)
        failed = {key: failures[title] for key, title in titles.items() if title in failures}
        result = {
            "data": Path(setup.plan.config.data.source).name,
            "split": on,
            "queries": len(setup.dataset.rows(on)),
            "backbone": ", ".join(backbones),
            "steps": setup.overrides["budget"]["steps"],
            "baseline": baseline,
            "rows": _rows(
                variants, {key: cell for key, cell in cells.items() if key not in failed}, untrained, baseline
            ),
            "failures": [{"name": name, "seed": seed, "reason": reason} for (name, seed), reason in failed.items()],
            "warnings": setup.dataset.warnings,
        }
        if setup.hides_names:
            hide_cells(out / "cells")
        yield without_data_names(result) if setup.hides_names else result
    refuse_if_all_failed(work, failures)


def _rows(
    variants: list[Variant], cells: dict[tuple[str, int], Cell], untrained: dict[str, Embedded], baseline: str
) -> list[Table]:
    rows: list[Table] = []
    repeats = {}
    like = next(iter(untrained.values()))
    for variant in [*{one.untrained.name: one.untrained for one in variants}.values(), *variants]:
        own = {seed: cell for (name, seed), cell in cells.items() if name == variant.name}
        embedded = [replace(like, vectors=np.load(cell.vectors_file)) for cell in own.values()]
        if variant.name in untrained:
            embedded = [untrained[variant.name]]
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
