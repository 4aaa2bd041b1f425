"""The commands that score a model, or embeddings."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from lookalike.cli import arguments as arg
from lookalike.cli.printing import print_metrics
from lookalike.planning.options import ColumnOptions, Split
from lookalike.storage.run_folder import RunFolder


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
    hide_names: Annotated[bool, Parameter(negative="", help="Hide names in the run's records too, for good.")] = False,
    device: arg.Device = None,
    cache_dir: arg.CacheDir = None,
    plugins: arg.Plugins = None,
    json: arg.Json = False,
) -> None:
    """Score a run on its test split, or on other data."""
    from lookalike.commands.evaluate import ReportOptions, evaluate
    from lookalike.storage.run_caches import cache_of

    arg.import_plugins(plugins)
    asked = ReportOptions(arg.listed(by), out, overwrite, class_names, report, hide_names)
    folder = RunFolder(run)
    metrics = evaluate(folder, data, columns or ColumnOptions(), on, cache_of(folder, cache_dir), device, asked)
    print_metrics(metrics, json)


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
