"""The `compare` command."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lookalike.commands.train import train_cell
from lookalike.console import note
from lookalike.evaluation.compare.grid import Grid, compare_variants
from lookalike.planning.options import SharedOptions, Split
from lookalike.planning.request import flags_of, overrides_of
from lookalike.report.comparison.page import write_comparison
from lookalike.settings import Table
from lookalike.storage.cache import Cache


def compare(
    data: Path | None,
    out: Path,
    grid: Grid,
    options: SharedOptions,
    settings: Mapping[str, Any],
    on: Split,
    plugins: list[str],
) -> Table:
    overrides, cache = overrides_of(flags_of(data, options, settings), options.config), Cache(options.cache_dir)
    with compare_variants(overrides, out, grid, on, options.overwrite, cache, plugins, train_cell) as result:
        write_comparison(result, out)
    note(f"The comparison is {out / 'comparison.html'}")
    return result
