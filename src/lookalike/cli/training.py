"""The commands that lead from data to a run."""

import time
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from lookalike.cli import arguments as arg
from lookalike.cli.printing import print_json, print_metrics
from lookalike.planning.options import (
    InspectOptions,
    TrainOptions,
)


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
    from lookalike.commands.run import demo

    if metrics := demo(out, TrainOptions(minutes=minutes, overwrite=overwrite, cache_dir=cache_dir), started):
        print_metrics(metrics, json)
    if metrics and not json:
        print(f"Open the report: {out.absolute() / 'report.html'}")


def inspect(
    data: arg.Data,
    /,
    *,
    out: Annotated[
        Path | None, Parameter(name=["--out", "-o"], help="The page to write; by default in the cache.")
    ] = None,
    options: Annotated[InspectOptions | None, Parameter(name="*")] = None,
    json: arg.Json = False,
) -> None:
    """Show what the data hold, and what is wrong with them."""
    from lookalike.commands.inspect import inspect
    from lookalike.report.inspection.page import summary_lines

    facts = inspect(data, out, options or InspectOptions())
    if json:
        print_json(facts)
    else:
        print(*summary_lines(facts), f"Open the page: {facts['page']}", sep="\n")


def run(
    data: arg.DataOrConfig = None,
    /,
    *,
    out: arg.Out,
    options: arg.Training = None,
    settings: arg.Set = None,
    plugins: arg.Plugins = None,
    on: arg.On = "test",
    json: arg.Json = False,
) -> None:
    """Inspect the data, train a model, score it, write a report and fill its gallery. It needs no labels."""
    started = time.monotonic()
    from lookalike.commands.run import run

    arg.import_plugins(plugins, options)
    if metrics := run(data, out, options or TrainOptions(), arg.parse_assignments(settings), on, started):
        print_metrics(metrics, json)


def train(
    data: arg.DataOrConfig = None,
    /,
    *,
    out: arg.Out,
    options: arg.Training = None,
    settings: arg.Set = None,
    plugins: arg.Plugins = None,
) -> None:
    """Train a model, without touching the test split."""
    started = time.monotonic()
    from lookalike.commands.train import train

    arg.import_plugins(plugins, options)
    train(data, out, options or TrainOptions(), arg.parse_assignments(settings), started)
