"""The commands that lead from data to a run, or to a comparison of runs."""

import time
from pathlib import Path
from typing import Annotated, Any, Unpack

from cyclopts import Parameter

import lookalike
from lookalike.cli import arguments as arg
from lookalike.cli.printing import print_json, print_metrics, print_table
from lookalike.config.options import CompareOptions, InspectOptions, TrainOptions
from lookalike.errors import LookalikeError
from lookalike.report.comparison_tables import comparison_remarks, comparison_tables, comparison_warnings


def demo(
    *,
    out: arg.Out = Path("runs/demo"),
    minutes: Annotated[float, Parameter(help="The time for the whole command.")] = 1.5,
    overwrite: arg.Overwrite = False,
    cache_dir: arg.CacheDir = None,
    json: arg.Json = False,
) -> None:
    """Try the main job on a small generated data set, with no download."""
    started = time.monotonic()
    from lookalike.api.training import demo

    if metrics := demo(out, TrainOptions(minutes=minutes, overwrite=overwrite, cache_dir=cache_dir), started):
        print_metrics(metrics, json)
    if metrics and not json:
        print(f"Open the report: {out.absolute() / 'report.html'}")


@arg.with_flags
def inspect(
    data: arg.Data,
    /,
    *,
    out: Annotated[
        Path | None, Parameter(name=["--out", "-o"], help="The page to write; by default in the cache.")
    ] = None,
    json: arg.Json = False,
    **options: Unpack[InspectOptions],
) -> None:
    """Show what the data hold, and what is wrong with them."""
    from lookalike.report.inspection import summary_lines

    facts = lookalike.inspect(data, out, **options)
    if json:
        print_json(facts)
    else:
        print(*summary_lines(facts), f"Open the page: {facts['page']}", sep="\n")


@arg.with_flags
def run(
    data: arg.DataOrConfig = None,
    /,
    *,
    out: arg.Out,
    settings: arg.Set = None,
    plugins: arg.Plugins = None,
    on: arg.On = "test",
    json: arg.Json = False,
    **options: Unpack[TrainOptions],
) -> None:
    """Inspect the data, train a model, score it, write a report and fill its gallery. It needs no labels."""
    started = time.monotonic()
    from lookalike.api.training import complete_run

    arg.import_plugins(plugins, options)
    if metrics := complete_run(data, out, options, arg.parse_assignments(settings), on, started):
        print_metrics(metrics, json)


@arg.with_flags
def train(
    data: arg.DataOrConfig = None,
    /,
    *,
    out: arg.Out,
    settings: arg.Set = None,
    plugins: arg.Plugins = None,
    **options: Unpack[TrainOptions],
) -> None:
    """Train a model, without touching the test split."""
    started = time.monotonic()
    from lookalike.api.training import train_run

    arg.import_plugins(plugins, options)
    train_run(data, out, options, arg.parse_assignments(settings), started)


@arg.with_flags
def compare(
    data: arg.DataOrConfig = None,
    /,
    *,
    out: arg.Out,
    methods: arg.Names = None,
    seeds: arg.Names = None,
    folds: int | None = None,
    vary: arg.Texts = None,
    variants: Path | None = None,
    baseline: str | None = None,
    settings: arg.Set = None,
    plugins: arg.Plugins = None,
    on: arg.On = "test",
    json: arg.Json = False,
    **options: Unpack[CompareOptions],
) -> None:
    """Compare methods and settings over seeds. The same command continues an interrupted comparison.

    Parameters
    ----------
    methods
        Such as single,adsl; by default all.
    seeds
        How many, or a list such as 1,2,7; by default 3, or 1 with --folds.
    folds
        Cross-validate in so many folds of all images, stratified by class and with each group kept whole.
    vary
        A setting and its values, such as dim=64,128 or, for one method, dcml:subspaces=2,4. Repeatable.
    variants
        A TOML file with a table of settings for each further row.
    baseline
        The row that the others are measured against; by default the first.
    """
    result = lookalike.compare(
        data,
        out,
        methods=arg.listed(methods),
        seeds=_seeds(seeds) if seeds else None,
        folds=folds,
        vary=dict(map(_sweep, vary or [])),
        variants=variants,
        baseline=baseline,
        on=on,
        settings=arg.parse_assignments(settings),
        plugins=arg.import_plugins(plugins, options),
        **options,
    )
    if json:
        print_json(result)
        return
    for table in (tables := comparison_tables(result)):
        print_table(table)
    print("\n".join([tables[0].notes[0], *comparison_warnings(result), *comparison_remarks(result)]))


def _seeds(texts: list[str]) -> list[int]:
    items = arg.listed(texts)
    if not items or not all(item.isdecimal() for item in items):
        raise LookalikeError(f"--seeds needs a count or a list of whole numbers, not {' '.join(texts)!r}.")
    is_count = len(items) == 1 and "," not in "".join(texts) and int(items[0]) > 0
    return list(range(int(items[0]))) if is_count else [int(item) for item in items]


def _sweep(text: str) -> tuple[str, list[Any]]:
    target, _, listing = text.partition("=")
    values = arg.parse_value(f"[{listing}]")
    if not isinstance(values, list):
        values = [arg.parse_value(item) for item in arg.listed([listing])]
    return target, values
