"""The commands."""

import time
from pathlib import Path
from typing import Annotated

from cyclopts import App, Parameter

from lookalike.cli import arguments as arg
from lookalike.cli import cases, segment, upkeep
from lookalike.cli.audit import audit
from lookalike.cli.compare import compare
from lookalike.cli.labels import labels
from lookalike.cli.predict import predict
from lookalike.cli.printing import print_json, print_metrics
from lookalike.cli.remove import remove
from lookalike.console import note
from lookalike.planning.options import ColumnOptions, InspectOptions, Split, TrainOptions

app = App(
    name="lookalike",
    help="Interpretable image similarity. A research tool, not a medical device.",
    result_action="return_none",
    suppress_keyboard_interrupt=False,
)


@app.command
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


@app.command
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


@app.command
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


@app.command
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


@app.command
def evaluate(
    run: arg.Run,
    data: Annotated[Path | None, Parameter(help="Another data set, to score all of it.")] = None,
    /,
    *,
    on: Annotated[Split | None, Parameter(help="The split to score; by default test, or all of DATA.")] = None,
    by: Annotated[
        list[str] | None,
        Parameter(negative="", help="Columns whose subgroups to score: sex,age. For your own bands, age:40:60."),
    ] = None,
    out: Annotated[
        Path | None, Parameter(name=["--out", "-o"], help="A folder for the report, which DATA gets only there.")
    ] = None,
    overwrite: arg.Overwrite = False,
    class_names: Annotated[str | None, Parameter(help="Full names for pages and plots, as in `run`.")] = None,
    columns: arg.Columns = None,
    report: Annotated[
        bool | None, Parameter(help="Write the report; by default unless val would replace test.")
    ] = None,
    hide_names: Annotated[bool, Parameter(negative="", help="Keep names out of the run's pages, for good.")] = False,
    device: arg.Device = None,
    cache_dir: arg.CacheDir = None,
    plugins: arg.Plugins = None,
    json: arg.Json = False,
) -> None:
    """Score a run on its test split, or on other data."""
    from lookalike.commands.evaluate import ReportOptions, evaluate
    from lookalike.storage.cache import Cache
    from lookalike.storage.run_folder import RunFolder

    arg.import_plugins(plugins)
    asked = ReportOptions(arg.listed(by), out, overwrite, class_names, report, hide_names)
    print_metrics(evaluate(RunFolder(run), data, columns or ColumnOptions(), on, Cache(cache_dir), device, asked), json)


@app.command
def score(
    file: Annotated[Path, Parameter(help="An .npz file with the arrays `paths` and `embeddings`.")],
    data: arg.Data,
    /,
    *,
    columns: arg.Columns = None,
    on: Annotated[Split | None, Parameter(help="Score only this split of DATA; by default the whole file.")] = None,
    json: arg.Json = False,
) -> None:
    """Score embeddings made elsewhere."""
    from lookalike.commands.score import score_file

    print_metrics(score_file(file, data, columns or ColumnOptions(), on), json)


for _command in (
    compare,
    audit,
    labels,
    cases.index,
    remove,
    cases.search,
    predict,
    cases.explain,
    cases.cluster,
    cases.serve,
    segment.app,
    upkeep.export,
    upkeep.fetch,
    upkeep.relocate,
    upkeep.cache,
):
    app.command(_command)


@app.command
def embed(
    run: arg.Run,
    data: arg.Data,
    /,
    *,
    out: arg.Out,
    columns: arg.Columns = None,
    overwrite: arg.Overwrite = False,
    device: arg.Device = None,
    plugins: arg.Plugins = None,
) -> None:
    """Write the embeddings of images, labelled or not, to an .npz file."""
    from lookalike.commands.embed import embed
    from lookalike.models.shared_encoder import encoder_of_rank_zero

    arg.import_plugins(plugins)
    with encoder_of_rank_zero(run, device) as encoder:
        if encoder:
            note(f"Wrote {embed(encoder, data, out, columns or ColumnOptions(), overwrite):,} embeddings to {out}")
