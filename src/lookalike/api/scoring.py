"""`lookalike.evaluate`, `lookalike.audit`, `lookalike.predict` and `lookalike.compare`."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from lookalike.api.arguments import AnyPath, Data, as_path, data_path, optional_path, options_from
from lookalike.api.model import Model
from lookalike.api.results import Comparison, Rows, Scores
from lookalike.errors import LookalikeError
from lookalike.planning.options import DEFAULT_LEVEL, ColumnOptions, SharedOptions, Split
from lookalike.plugins import import_plugin
from lookalike.storage.run_caches import cache_of
from lookalike.storage.run_folder import RunFolder


def evaluate(
    run: Model | AnyPath,
    data: Data = None,
    *,
    on: Split | None = None,
    by: Sequence[str] | str = (),
    out: AnyPath | None = None,
    overwrite: bool = False,
    class_names: Mapping[str, str] | AnyPath | None = None,
    report: bool | None = None,
    hide_names: bool = False,
    device: str | None = None,
    cache_dir: AnyPath | None = None,
    label: str | None = None,
    label_separator: str | None = None,
    uncertain: Literal["unknown", "absent", "present"] | None = None,
    blank: Literal["unknown", "absent"] | None = None,
    grades: Sequence[str | int] | str | None = None,
    case: str | None = None,
    tile_size: int | None = None,
    microns_per_pixel: float | None = None,
    group: str | None = None,
    group_pattern: str | None = None,
    split: str | None = None,
    image_column: str | None = None,
    images: AnyPath | None = None,
    join: Data = None,
    join_on: str | None = None,
) -> Scores:
    """Score a run on its test split, or on other data, as `lookalike evaluate` does.

    Args:
        run: A model, the path of a run, or with `data` that of a `model/` folder.
        data: Another data set to score: a folder, a table's file or a DataFrame.
        on: The split to score; by default `"test"`, or all of `data`.
        by: Columns of the table whose subgroups to score, such as `["sex", "age:40:60"]`.
        out: A folder for the report, in place of the run's. Other data get a report only there.
        overwrite: Replace an earlier report in `out`.
        class_names: As in `train`.
        report: Write the report; by default unless `"val"` would replace `"test"`.
        hide_names: Keep names out of the run's pages, for good.
        device: `"cpu"`, `"cuda"` or `"mps"`; by default the best that is present.
        cache_dir: Where decoded images and features are kept; by default in the cache that the run was trained with.
        label: As in `train`.
        label_separator: As in `train`.
        uncertain: As in `train`.
        blank: As in `train`.
        grades: As in `train`.
        case: As in `train`.
        tile_size: As in `train`.
        microns_per_pixel: As in `train`.
        group: As in `train`.
        group_pattern: As in `train`.
        split: As in `train`.
        image_column: As in `train`.
        images: As in `train`.
        join: As in `train`.
        join_on: As in `train`.

    Returns:
        What `--json` prints, as a dictionary with `to_frame()`.
    """
    from lookalike.commands.evaluate import ReportOptions, evaluate

    with data_path(data, options := options_from(ColumnOptions, locals())) as source:
        columns = by.split(",") if isinstance(by, str) else by
        asked = ReportOptions(columns, optional_path(out), overwrite, class_names, report, hide_names)
        folder = RunFolder(_path_of(run))
        return Scores(evaluate(folder, source, options, on, cache_of(folder, cache_dir), device, asked))


def audit(run: Model | AnyPath, *, device: str | None = None, cache_dir: AnyPath | None = None) -> Rows:
    """Rank the labels of a run's gallery by how doubtful they are, as `lookalike audit` does.

    It also writes a page and tables, with each case's neighbours and the outliers, to the run's `audit/` folder.

    Args:
        run: A model, or the path of a run.
        device: `"cpu"`, `"cuda"` or `"mps"`; by default the best that is present.
        cache_dir: Where decoded images and features are kept; by default in the cache that the run was trained with.

    Returns:
        Each labelled case's `path`, `label`, `suggested` class and `score`, the most doubtful first.
    """
    from lookalike.commands.audit import audit

    folder = RunFolder(_path_of(run))
    return Rows(audit(folder, cache_of(folder, cache_dir), device))


def predict(
    run: Model | AnyPath,
    data: Data,
    *,
    out: AnyPath | None = None,
    level: float = DEFAULT_LEVEL,
    per_image: bool = False,
    overwrite: bool = False,
    device: str | None = None,
    cache_dir: AnyPath | None = None,
    label: str | None = None,
    label_separator: str | None = None,
    uncertain: Literal["unknown", "absent", "present"] | None = None,
    blank: Literal["unknown", "absent"] | None = None,
    grades: Sequence[str | int] | str | None = None,
    case: str | None = None,
    tile_size: int | None = None,
    microns_per_pixel: float | None = None,
    group: str | None = None,
    group_pattern: str | None = None,
    split: str | None = None,
    image_column: str | None = None,
    images: AnyPath | None = None,
    join: Data = None,
    join_on: str | None = None,
) -> Rows:
    """Answer for each image of a data set, as `lookalike predict` does. `Model.predict` takes images themselves.

    Args:
        run: A model, or the path of a run or of a `model/` folder.
        data: An image's file, a folder, a table's file or a DataFrame.
        out: Also write the answers to this CSV file.
        level: How often the differential holds the true class, for each class.
        per_image: Give a row for each frame, slice or tile, with its `number`.
        overwrite: Replace an existing `out`.
        device: `"cpu"`, `"cuda"` or `"mps"`; by default the best that is present.
        cache_dir: Where decoded images and features are kept; by default in the cache that the run was trained with.
        label: As in `train`.
        label_separator: As in `train`.
        uncertain: As in `train`.
        blank: As in `train`.
        grades: As in `train`.
        case: As in `train`.
        tile_size: As in `train`.
        microns_per_pixel: As in `train`.
        group: As in `train`.
        group_pattern: As in `train`.
        split: As in `train`.
        image_column: As in `train`.
        images: As in `train`.
        join: As in `train`.
        join_on: As in `train`.

    Returns:
        What `--json` prints, as a list with `to_frame()`.
    """
    from lookalike.commands.predict import predict

    with data_path(data, options := options_from(ColumnOptions, locals())) as source:
        target = optional_path(out)
        return Rows(predict(_path_of(run), source, target, options, level, overwrite, cache_dir, device, per_image))


def compare(
    data: Data = None,
    out: AnyPath | None = None,
    *,
    methods: Sequence[str] | str = (),
    seeds: Iterable[int] | int | None = None,
    folds: int | None = None,
    vary: Mapping[str, Iterable[Any]] | None = None,
    variants: AnyPath | None = None,
    baseline: str | None = None,
    on: Split = "test",
    settings: Mapping[str, Any] | None = None,
    plugins: Sequence[str] = (),
    label: str | None = None,
    label_separator: str | None = None,
    uncertain: Literal["unknown", "absent", "present"] | None = None,
    blank: Literal["unknown", "absent"] | None = None,
    grades: Sequence[str | int] | str | None = None,
    case: str | None = None,
    tile_size: int | None = None,
    microns_per_pixel: float | None = None,
    group: str | None = None,
    group_pattern: str | None = None,
    split: str | None = None,
    image_column: str | None = None,
    images: AnyPath | None = None,
    join: Data = None,
    join_on: str | None = None,
    hide_names: bool | None = None,
    unseen_classes: bool | None = None,
    split_from: AnyPath | None = None,
    window: Sequence[float] | str | None = None,
    recipe: Literal["default", "paper"] | None = None,
    backbone: AnyPath | None = None,
    pretrained: bool | None = None,
    stage: int | None = None,
    frozen: int | None = None,
    image_size: int | Sequence[int] | str | None = None,
    dim: int | None = None,
    subspaces: int | None = None,
    head: str | None = None,
    objective: str | None = None,
    schedule: str | None = None,
    loss: str | None = None,
    miner: str | None = None,
    learning_rate: float | None = None,
    minutes: float | None = None,
    epochs: int | None = None,
    steps: int | None = None,
    device: str | None = None,
    config: AnyPath | None = None,
    cache_dir: AnyPath | None = None,
    overwrite: bool = False,
) -> Comparison:
    """Compare methods and settings over seeds, as `lookalike compare` does. The same call continues one.

    Args:
        data: A folder with a subfolder for each class, a table's file or a DataFrame.
        out: The folder to write the comparison to. Required.
        methods: Such as `["single", "adsl"]`; by default all.
        seeds: How many, or which; by default 3, or 1 with `folds`.
        folds: Cross-validate in so many folds of all images, stratified by class and with each group kept whole.
        vary: Settings and their values, such as `{"dim": [64, 128]}` or, for one method, `{"dcml:subspaces": [2, 4]}`.
        variants: A TOML file with a table of settings for each further row.
        baseline: The row that the others are measured against; by default the first.
        on: The split to score.
        settings: Any keys of `config.toml`, for all rows.
        plugins: Modules or `.py` files with your own parts. Each row's own process imports them.
        label: As in `train`.
        label_separator: As in `train`.
        uncertain: As in `train`.
        blank: As in `train`.
        grades: As in `train`.
        case: As in `train`.
        tile_size: As in `train`.
        microns_per_pixel: As in `train`.
        group: As in `train`.
        group_pattern: As in `train`.
        split: As in `train`.
        image_column: As in `train`.
        images: As in `train`.
        join: As in `train`.
        join_on: As in `train`.
        hide_names: As in `train`.
        unseen_classes: As in `train`.
        split_from: As in `train`.
        window: As in `train`.
        recipe: As in `train`.
        backbone: As in `train`, but a module of your own must be named as `"module:Class"`, with its plugin.
        pretrained: As in `train`.
        stage: As in `train`.
        frozen: As in `train`.
        image_size: As in `train`.
        dim: As in `train`.
        subspaces: As in `train`.
        head: As in `train`.
        objective: As in `train`.
        schedule: As in `train`.
        loss: As in `train`.
        miner: As in `train`.
        learning_rate: As in `train`.
        minutes: As in `train`.
        epochs: As in `train`.
        steps: As in `train`.
        device: As in `train`.
        config: As in `train`.
        cache_dir: As in `train`.
        overwrite: As in `train`.

    Returns:
        What `--json` prints, as a dictionary with `to_frame()`.
    """
    from lookalike.commands.compare import compare
    from lookalike.evaluation.compare.grid import Grid
    from lookalike.evaluation.compare.variants import Sweep

    if out is None:
        raise TypeError("compare() needs `out`, the folder to write the comparison to")
    seeds = (1 if folds else 3) if seeds is None else seeds
    if not (numbers := list(range(seeds) if isinstance(seeds, int) else seeds)):
        raise LookalikeError("A comparison needs at least one seed.")
    for plugin in plugins:
        import_plugin(plugin)
    sweeps = [Sweep.of(target, values) for target, values in (vary or {}).items()]
    names = [name.strip() for name in methods.split(",")] if isinstance(methods, str) else list(methods)
    grid = Grid(names, numbers, optional_path(variants), sweeps, baseline, folds)
    with data_path(data, shared := options_from(SharedOptions, locals())) as source:
        return Comparison(compare(source, as_path(out), grid, shared, settings or {}, on, list(plugins)))


def _path_of(run: Model | AnyPath) -> Path:
    return run.path if isinstance(run, Model) else as_path(run)
