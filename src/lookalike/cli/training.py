"""The commands that lead from data to a run, or to a comparison of runs."""

import time
from pathlib import Path
from typing import Annotated, Any, Unpack

from cyclopts import Parameter

import lookalike
from lookalike.cli import arguments as arg
from lookalike.cli.printing import print_json, print_metrics, print_table
from lookalike.config.options import CompareOptions, InspectOptions, RunOptions, TrainOptions, goal_of
from lookalike.errors import LookalikeError
from lookalike.report.comparison_tables import comparison_tables
from lookalike.report.comparison_text import comparison_conclusion, comparison_remarks, comparison_warnings
from lookalike.storage.run_folder import RunFolder


def demo(
    *,
    out: arg.Out = Path("runs/demo"),
    minutes: Annotated[float, Parameter(help="The time limit for the whole command, in minutes.")] = 1.5,
    overwrite: arg.Overwrite = False,
    cache_dir: arg.CacheDir = None,
    json: arg.Json = False,
) -> None:
    """Train, score and index a model on a small generated data set, to try lookalike without any download."""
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
        Path | None,
        Parameter(name=["--out", "-o"], help="The .html file to write. By default the page is written to the cache."),
    ] = None,
    json: arg.Json = False,
    **options: Unpack[InspectOptions],
) -> None:
    """Show what the data hold, and what is wrong with them."""
    from lookalike.report.inspection import summary_lines

    summary = lookalike.inspect(data, out, **options)
    if json:
        print_json(summary)
    else:
        print(*summary_lines(summary), f"Open the page: {summary['page']}", sep="\n")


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
    **options: Unpack[RunOptions],
) -> None:
    """Inspect the data, train a model, score it, write a report and fill the gallery. Labels are optional."""
    started = time.monotonic()
    from lookalike.api.training import complete_run

    arg.import_plugins(plugins, options)
    if metrics := complete_run(data, out, options, arg.parse_assignments(settings), on, started, goal_of(options)):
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
    """Train a model and do nothing else. The test split is not scored, and the gallery is not filled."""
    started = time.monotonic()
    from lookalike.api.training import train_run

    arg.import_plugins(plugins, options)
    train_run(data, out, options, arg.parse_assignments(settings), started)


@arg.with_flags
def compare(
    *data: Path,
    out: Annotated[Path | None, Parameter(name=["--out", "-o"])] = None,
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
    """Train and score several methods or settings with several seeds each, or compare finished runs.

    To continue an interrupted comparison, repeat the same command.

    Parameters
    ----------
    data
        A folder with a subfolder for each class, or a table that lists images. It may be left out with --config.
        Or two or more finished runs, which are compared on their common test cases without any training.
    out
        The folder to write the comparison to. For finished runs it may be left out.
    methods
        The methods to compare, such as single,adsl. By default all are compared.
    seeds
        The number of seeds, or a list of seeds such as 1,2,7. The default is 3 seeds, or 1 with --folds.
    folds
        The number of folds for a cross-validation over all images. The folds are stratified by class, and keep
        each group whole.
    vary
        A setting and the values to try, such as dim=64,128. To vary it for one method only, write
        dcml:subspaces=2,4. Repeat the flag to vary several settings.
    variants
        A TOML file in which each table holds the settings of one more row of the comparison.
    baseline
        The name of the row that the other rows are compared with. The default is the first row.
    """
    if out is None and not (data[1:] or any(RunFolder(path).marker.exists() for path in data)):
        raise LookalikeError("A comparison that trains needs a folder for its models. Name one with -o.")
    result = lookalike.compare(
        data if data[1:] else next(iter(data), None),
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
    print(comparison_conclusion(result))
    for table in (tables := comparison_tables(result)):
        print_table(table)
    print("\n".join([tables[0].notes[0], *comparison_warnings(result), *comparison_remarks(result)]))


def _seeds(texts: list[str]) -> list[int]:
    """Parse --seeds. A single positive number without a comma is a count, and anything else is a list of seeds."""
    items = arg.listed(texts)
    if not items or not all(item.isdecimal() for item in items):
        raise LookalikeError(f"--seeds needs a count or a list of whole numbers, not {' '.join(texts)!r}.")
    is_count = len(items) == 1 and "," not in "".join(texts) and int(items[0]) > 0
    return list(range(int(items[0]))) if is_count else [int(item) for item in items]


def _sweep(text: str) -> tuple[str, list[Any]]:
    """Parse one --vary, such as `dim=64,128`, into the setting's name and its values."""
    target, _, listing = text.partition("=")
    values = arg.parse_value(f"[{listing}]")
    if not isinstance(values, list):
        values = [arg.parse_value(item) for item in arg.listed([listing])]
    return target, values
