"""The commands that train: `train`, `run`, `demo` and `compare`."""

import time
from collections.abc import Iterable, Mapping, Sequence, Sized
from functools import partial
from pathlib import Path
from typing import Any, Unpack

from torch import nn
from torch.distributed import is_torchelastic_launched

from lookalike.api.arguments import (
    Data,
    as_names,
    as_path,
    data_path,
    optional_path,
    refuse_resume_with_overwrite,
    with_options,
)
from lookalike.api.evaluation import ReportOptions, evaluate_split, set_operating_point
from lookalike.api.model import Model, load
from lookalike.api.opening import ensure_graph, open_encoder
from lookalike.api.results import Comparison
from lookalike.checks.inspection import Inspection
from lookalike.config.options import (
    UNTRAINED,
    AnyPath,
    CompareOptions,
    JobOptions,
    RunOptions,
    Split,
    TrainOptions,
    given_settings,
    goal_of,
    options_in,
)
from lookalike.config.recipes import DEMO_SETTINGS
from lookalike.config.request import overrides_of
from lookalike.config.settings import Config, read_config
from lookalike.console import note, warn
from lookalike.data.class_names import ClassNames
from lookalike.data.dataset import Dataset, Unlabelled, UnnamedLabels
from lookalike.data.synthetic import generate
from lookalike.errors import LookalikeError
from lookalike.evaluation.compare.folder import ComparisonFolder
from lookalike.evaluation.compare.grid import Grid, compare_variants
from lookalike.evaluation.compare.runs import compare_runs
from lookalike.evaluation.compare.setup import Sweep
from lookalike.evaluation.run_evaluation import prepare_scoring
from lookalike.gallery.hard_links import NoHardLinks
from lookalike.gallery.indexing import index_training_split
from lookalike.inference.model_folder import model_folder
from lookalike.metrics.intervals import Metrics
from lookalike.metrics.operating_points import Goal
from lookalike.networks.backbones.own_module import remember
from lookalike.networks.distributed import init_process_group, is_worker
from lookalike.networks.opening import for_own_images
from lookalike.registry import import_plugin
from lookalike.report.card import write_card
from lookalike.report.comparison import write_comparison
from lookalike.report.inspection import write_inspection
from lookalike.settings import Table, merge, nest
from lookalike.storage.cache import Cache
from lookalike.storage.run_folder import RunFolder, cache_of
from lookalike.training.job import Job
from lookalike.training.learners import work


@with_options
def train(
    data: Data = None,
    out: AnyPath | None = None,
    *,
    settings: Mapping[str, Any] | None = None,
    **options: Unpack[TrainOptions],
) -> Model:
    """Train a model on labelled images, as `lookalike train` does.

    A named argument overrules `settings`, which overrule the `config` file, which overrules the recipe. A setting that
    none of these gives is chosen from the data, the hardware and the time limit, and is recorded in the run's
    `config.toml`.

    Args:
        data: A folder with a subfolder for each class, a table file or a DataFrame. It may be left out if `config`
            names the data.
        out: The folder to write the run to. This argument is required.
        settings: Values for any keys of `config.toml`, such as `{"optimiser.weight_decay": 0.01}`.

    Returns:
        The trained model. Fill its gallery with `Model.index` before you search.
    """
    if out is None:
        raise TypeError("train() needs `out`, the folder to write the run to")
    with data_path(data, options) as source:
        return load(train_run(source, out, options, settings).path, device=options.get("device"))


@with_options
def run(
    data: Data = None,
    out: AnyPath | None = None,
    *,
    on: Split = "test",
    settings: Mapping[str, Any] | None = None,
    **options: Unpack[RunOptions],
) -> Model:
    """Train a model, score it, write its report and fill its gallery, as `lookalike run` does.

    If the images have no labels, nothing is trained, and the pretrained backbone is used for searching.

    Args:
        data: A folder of images, a table file or a DataFrame.
        out: The folder to write the run to. This argument is required.
        on: The split to score. Use `"val"` while you choose settings, and score `"test"` only once at the end.
        settings: Values for any keys of `config.toml`, such as `{"optimiser.weight_decay": 0.01}`.

    Returns:
        The model, which is ready to search. Its `metrics` attribute holds the scores in the run's report.
    """
    if out is None:
        raise TypeError("run() needs `out`, the folder to write the run to")
    with data_path(data, options) as source:
        complete_run(source, out, options, settings, on, goal=goal_of(options))
    return load(out, device=options.get("device"))


@with_options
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
    **options: Unpack[CompareOptions],
) -> Comparison:
    """Train and score several methods or settings with several seeds each, as `lookalike compare` does.

    To continue an interrupted comparison, repeat the same call. Given a list of finished runs, it trains nothing, and
    compares their models on the test cases that the runs have in common.

    Args:
        data: A folder with a subfolder for each class, a table file or a DataFrame. Or a list of the folders of runs.
        out: The folder to write the comparison to. It may be left out only for finished runs.
        methods: The methods to compare, such as `["single", "adsl"]`. By default all are compared.
        seeds: The number of seeds, or a list of seeds. The default is 3 seeds, or 1 with `folds`.
        folds: The number of folds for a cross-validation over all images. The folds are stratified by class, and keep
            each group whole.
        vary: Settings to vary, each with the values to try, such as `{"dim": [64, 128]}`. To vary a setting for one
            method only, write `{"dcml:subspaces": [2, 4]}`.
        variants: A TOML file in which each table holds the settings of one more row of the comparison.
        baseline: The name of the row that the other rows are compared with. The default is the first row.
        on: The split to score.
        settings: Values for any keys of `config.toml`, which apply to every row.
        plugins: Modules or `.py` files that define your own heads, objectives, schedules or backbones. They are
            imported in each process that trains a row.

    Returns:
        The results that `lookalike compare --json` prints, as a dictionary that also has `to_frame()`.
    """
    if isinstance(data, str | Path) and RunFolder(as_path(data)).marker.exists():
        raise LookalikeError(f"{data} is a run. Give the data to train on, or two or more runs, in Python as a list.")
    for plugin in plugins:
        import_plugin(plugin)
    if isinstance(data, list | tuple):
        for_training = {"methods": methods, "seeds": seeds, "folds": folds, "vary": vary, "variants": variants}
        return _compare_runs(data, optional_path(out), on, baseline, for_training | {"set": settings}, options)
    if out is None:
        raise TypeError("compare() needs `out`, the folder to write the comparison to")
    seeds = (1 if folds else 3) if seeds is None else seeds
    if not (numbers := list(range(seeds) if isinstance(seeds, int) else seeds)):
        raise LookalikeError("A comparison needs at least one seed.")
    sweeps = [Sweep.of(target, values) for target, values in (vary or {}).items()]
    grid = Grid(as_names(methods), numbers, optional_path(variants), sweeps, baseline, folds)
    folder, overwrite = as_path(out), options.get("overwrite", False)
    with data_path(data, options) as source:
        overrides, cache = _overrides(source, options, settings), Cache(options.get("cache_dir"))
        with compare_variants(
            overrides, folder, grid, on, overwrite, cache, list(plugins), _train_compared_run
        ) as result:
            write_comparison(result, folder)
    note(f"The comparison is {folder / 'comparison.html'}")
    return Comparison(result)


def _compare_runs(
    runs: Sequence[AnyPath],
    out: Path | None,
    on: Split,
    baseline: str | None,
    for_training: Mapping[str, Any],
    options: CompareOptions,
) -> Comparison:
    """Compare finished runs. `for_training` holds the arguments of `compare` that must not be given with them."""
    allowed = {*options_in(JobOptions), "hide_names"}
    given = {
        name: value
        for name, value in {**for_training, **options}.items()
        if value is not None and not (isinstance(value, Sized) and not len(value))
    }
    if flags := [
        f"--{'no-' * (given[name] is False)}{name.replace('_', '-')}" for name in given if name not in allowed
    ]:
        raise LookalikeError(f"Finished runs are compared as they are, so leave out {', '.join(flags)}.")
    if not all(isinstance(run, str | Path) for run in runs):
        raise LookalikeError("Give each finished run as the path of its folder, such as `model.path`.")
    folder = ComparisonFolder(out, "comparison.json", "comparison") if out else None
    if folder:
        folder.check_replaceable(options.get("overwrite", False))
    folders = [RunFolder(as_path(run)) for run in runs]
    open_model = partial(open_encoder, device=options.get("device"))
    result = compare_runs(folders, on, baseline, open_model, options.get("cache_dir"), bool(options.get("hide_names")))
    if folder:
        with folder.opened(overwrite=True):
            write_comparison(result, folder.path)
        note(f"The comparison is {folder.path / 'comparison.html'}")
    return Comparison(result)


def demo(out: AnyPath, options: TrainOptions, started: float) -> Metrics | None:
    """Make a complete run on a small data set, which is generated in the cache."""
    RunFolder(out).check_can_start(options.get("overwrite", False))
    table = generate(Cache(options.get("cache_dir")).path("demo"))
    return complete_run(table, out, options, DEMO_SETTINGS, started=started)


def complete_run(
    data: AnyPath | None,
    out: AnyPath,
    options: TrainOptions,
    settings: Mapping[str, Any] | None = None,
    on: Split = "test",
    started: float | None = None,
    goal: Goal | None = None,
) -> Metrics | None:
    """Train, score and index a run, which is the work of the `run` command, and return its metrics.

    Under `torchrun`, only rank 0 continues after the training, and the other ranks return None.
    """
    overrides = _overrides(data, options, settings)
    if on == "val" and overrides.get("budget", {}).get("refit"):
        raise LookalikeError(
            "--refit trains on the validation split, so that split cannot be scored. Leave out --refit or --on val."
        )
    if goal and overrides.get("budget", {}).get("refit"):
        raise LookalikeError(
            f"--refit trains on the validation split, which --{goal.rate} needs. Leave out one of the two."
        )
    try:
        folder = train_run(data, out, options, settings, started, on, goal)
    except Unlabelled as error:
        asks_for_training = "method" in overrides or "label" in overrides["data"] or goal or is_torchelastic_launched()
        if isinstance(error, UnnamedLabels) or asks_for_training:
            raise LookalikeError(f"{error} To search without labels, pass --method untrained.") from error
        warn(f"{error} Going on without labels, so nothing is trained.")
        folder = train_run(data, out, {**options, "method": UNTRAINED}, settings, started, evaluates_on=on)
    if is_worker():
        return None
    cache, config = cache_of(folder, options.get("cache_dir")), read_config(folder.config)
    encoder = for_own_images(open_encoder(folder.path, options.get("device")), config.is_scored_from_features)
    try:
        set_operating_point(folder, encoder, goal, cache, renews_report=on != "test")
    except LookalikeError as error:
        warn(f"The model has no operating point. {error} `lookalike evaluate RUN` takes the same options.")
    metrics = evaluate_split(folder, encoder, on, cache, ReportOptions())
    ensure_graph(folder.model)  # A model that was scored on a GPU has no graph yet.
    try:
        index_training_split(folder, encoder, config.data, cache)
    except NoHardLinks as error:
        warn(
            f"The run has its model and its report, but no gallery. {error} Then repeat the command with --resume to "
            "fill the gallery."
        )
    return metrics


def train_run(
    data: AnyPath | None,
    out: AnyPath,
    options: TrainOptions,
    settings: Mapping[str, Any] | None = None,
    started: float | None = None,
    evaluates_on: Split | None = None,
    goal: Goal | None = None,
) -> RunFolder:
    """Train a run, which is the work of the `train` command, and return its folder.

    `started` is the `time.monotonic()` at which the command began. `evaluates_on` is the split that will be scored
    afterwards, if any. The classes of a `goal` are checked before the training begins.
    """
    overrides = _overrides(data, options, settings)
    resume, overwrite = options.get("resume", False), options.get("overwrite", False)
    refuse_resume_with_overwrite(resume, overwrite, "a run")
    run, start, given_names = RunFolder(out), overrides.get("start_from"), ClassNames.given(options.get("class_names"))
    # A new run that takes its weights or its split from an earlier run also uses that run's cache.
    earlier = start or overrides.get("data", {}).get("split_from")
    cache = cache_of(RunFolder(earlier) if earlier and not run.marker.exists() else run, options.get("cache_dir"))
    names = ClassNames.read(model_folder(Path(start))) if start and not given_names else given_names
    stored_device = read_config(run.config).hardware.device if resume and run.config.exists() else None
    with init_process_group(overrides.get("hardware", {}).get("device") or stored_device) as process_group:
        if process_group.is_rank_zero:
            Job(
                run=run,
                cache=cache,
                write_inspection=partial(_write_inspection, names, given_names),
                write_card=partial(write_card, names=names),
                started=started or time.monotonic(),
                prepare_evaluation=partial(prepare_scoring, evaluates_on) if evaluates_on else None,
                check_data=partial(_check_goal, goal) if goal else None,
                process_group=process_group,
            ).train(overrides, resume, overwrite)
            if names:
                names.write(run.model)
            if not evaluates_on:
                ensure_graph(run.model)
        else:
            work(run, cache, process_group)
    return run


def _check_goal(goal: Goal, dataset: Dataset) -> None:
    dataset.kind.positive_classes(goal.positive, dataset.classes("train"))


def _overrides(data: AnyPath | None, options: CompareOptions, settings: Mapping[str, Any] | None) -> Table:
    """Return all settings that the user gave. The options overrule `settings`, which overrule the config file."""
    given = given_settings(TrainOptions, options)
    if isinstance(backbone := options.get("backbone"), nn.Module):
        given["backbone.name"] = remember(backbone)
    flags = merge(nest(settings or {}), nest(given), {"data": {"source": None if data is None else str(data)}})
    return overrides_of(flags, options.get("config"))


def _train_compared_run(run: RunFolder, overrides: Table, cache: Cache) -> None:
    """Train one run of a comparison, or continue it if it was interrupted."""
    job = Job(run=run, cache=cache, write_inspection=None, write_card=write_card, stands_alone=False)
    job.train(merge(overrides, {"data": {"validation_folds": 0}}), resume=True, overwrite=False)


def _write_inspection(
    names: ClassNames, given: ClassNames, run: RunFolder, config: Config, inspection: Inspection
) -> None:
    """Write the run's inspection page with the class names in `names`.

    Only the names that the user has just `given` are checked against the classes, since names inherited from an earlier
    run may belong to other classes.
    """
    given.warn_of_misfits(inspection.dataset.classes())
    write_inspection(inspection, config.data, run.inspection, config.data.hide_names, names)
