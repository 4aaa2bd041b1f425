"""`lookalike.evaluate`, `lookalike.predict` and `lookalike.compare`."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from lookalike.api.arguments import AnyPath, Data, data_path
from lookalike.api.model import Model
from lookalike.api.results import Comparison, Rows, Scores
from lookalike.errors import LookalikeError
from lookalike.planning.options import DEFAULT_LEVEL, ColumnOptions, SharedOptions, Split
from lookalike.plugins import import_plugin
from lookalike.storage.cache import Cache
from lookalike.storage.run_folder import RunFolder


def evaluate(
    run: Model | AnyPath,
    data: Data = None,
    *,
    on: Split | None = None,
    report: bool | None = None,
    hide_names: bool = False,
    device: str | None = None,
    cache_dir: AnyPath | None = None,
    **columns: Any,
) -> Scores:
    """Score a run on its test split, or on other data, as `lookalike evaluate` does.

    Args:
        run: A model, the path of a run, or with `data` that of a `model/` folder.
        data: Another data set to score: a folder, a table's file or a DataFrame.
        on: The split to score; by default `"test"`, or all of `data`.
        report: Write the report; by default unless `"val"` would replace `"test"`.
        hide_names: Keep names out of the run's pages, for good.
        device: `"cpu"`, `"cuda"` or `"mps"`; by default the best that is present.
        cache_dir: Where decoded images and features are kept.
        **columns: How to read `data`: `label`, `group`, `split`, `image_column`, `images`, `join` and `join_on`.

    Returns:
        What `--json` prints, as a dictionary with `to_frame()`.
    """
    from lookalike.commands.evaluate import evaluate

    with data_path(data, options := ColumnOptions(**columns)) as source:
        folder = RunFolder(_path_of(run))
        return Scores(evaluate(folder, source, options, on, Cache(cache_dir), device, report, hide_names))


def predict(
    run: Model | AnyPath,
    data: Data,
    *,
    out: AnyPath | None = None,
    level: float = DEFAULT_LEVEL,
    overwrite: bool = False,
    device: str | None = None,
    cache_dir: AnyPath | None = None,
    **columns: Any,
) -> Rows:
    """Answer for each image of a data set, as `lookalike predict` does. `Model.predict` takes images themselves.

    Args:
        run: A model, or the path of a run or of a `model/` folder.
        data: An image's file, a folder, a table's file or a DataFrame.
        out: Also write the answers to this CSV file.
        level: How often the differential holds the true class, for each class.
        overwrite: Replace an existing `out`.
        device: `"cpu"`, `"cuda"` or `"mps"`; by default the best that is present.
        cache_dir: Where decoded images and features are kept.
        **columns: How to read `data`, as in `evaluate`.

    Returns:
        What `--json` prints, as a list with `to_frame()`.
    """
    from lookalike.commands.predict import predict

    with data_path(data, options := ColumnOptions(**columns)) as source:
        target = Path(out).expanduser() if out else None
        return Rows(predict(_path_of(run), source, target, options, level, overwrite, cache_dir, device))


def compare(
    data: Data = None,
    out: AnyPath | None = None,
    *,
    methods: Sequence[str] | str = (),
    seeds: Iterable[int] | int = 3,
    vary: Mapping[str, Iterable[Any]] | None = None,
    variants: AnyPath | None = None,
    baseline: str | None = None,
    on: Split = "test",
    settings: Mapping[str, Any] | None = None,
    plugins: Sequence[str] = (),
    **options: Any,
) -> Comparison:
    """Compare methods and settings over seeds, as `lookalike compare` does. The same call continues one.

    Args:
        data: A folder with a subfolder for each class, a table's file or a DataFrame.
        out: The folder to write the comparison to. Required.
        methods: Such as `["single", "adsl"]`; by default all.
        seeds: How many, or which.
        vary: Settings and their values, such as `{"dim": [64, 128]}` or, for one method, `{"dcml:subspaces": [2, 4]}`.
        variants: A TOML file with a table of settings for each further row.
        baseline: The row that the others are measured against; by default the first.
        on: The split to score.
        settings: Any keys of `config.toml`, for all rows.
        plugins: Modules or `.py` files with your own parts. Each row's own process imports them.
        **options: Those of `train` that all rows can share.

    Returns:
        What `--json` prints, as a dictionary with `to_frame()`.
    """
    from lookalike.commands.compare import compare
    from lookalike.evaluation.compare.grid import Grid
    from lookalike.evaluation.compare.variants import Sweep

    if out is None:
        raise TypeError("compare() needs `out`, the folder to write the comparison to")
    if not (numbers := list(range(seeds) if isinstance(seeds, int) else seeds)):
        raise LookalikeError("A comparison needs at least one seed.")
    for plugin in plugins:
        import_plugin(plugin)
    sweeps = [Sweep.of(target, values) for target, values in (vary or {}).items()]
    names = [name.strip() for name in methods.split(",")] if isinstance(methods, str) else list(methods)
    grid = Grid(names, numbers, Path(variants) if variants else None, sweeps, baseline)
    with data_path(data, shared := SharedOptions(**options)) as source:
        return Comparison(compare(source, Path(out).expanduser(), grid, shared, settings or {}, on, list(plugins)))


def _path_of(run: Model | AnyPath) -> Path:
    return run.path if isinstance(run, Model) else Path(run).expanduser()
