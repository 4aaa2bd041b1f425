"""The commands that train: `train`, `run`, `demo` and `compare`."""

import time
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Unpack

from torch import nn
from torch.distributed import is_torchelastic_launched

from lookalike.api.arguments import (
    Data,
    as_path,
    data_path,
    optional_path,
    refuse_resume_with_overwrite,
    with_options,
)
from lookalike.api.evaluation import ReportOptions, evaluate_own
from lookalike.api.model import Model, load
from lookalike.api.results import Comparison
from lookalike.checks.inspection import Inspection
from lookalike.config.options import UNTRAINED, AnyPath, CompareOptions, Split, TrainOptions, given_settings
from lookalike.config.recipes import DEMO_SETTINGS
from lookalike.config.request import overrides_of
from lookalike.config.settings import Config, read_config
from lookalike.console import note, warn
from lookalike.data.class_names import ClassNames
from lookalike.data.dataset import Unlabelled, UnnamedLabels
from lookalike.data.synthetic import generate
from lookalike.errors import LookalikeError
from lookalike.evaluation.compare.grid import Grid, compare_variants
from lookalike.evaluation.compare.setup import Sweep
from lookalike.evaluation.run_evaluation import prepare_scoring
from lookalike.gallery.indexing import index_training_split
from lookalike.gallery.maintenance import NoHardLinks
from lookalike.metrics.intervals import Metrics
from lookalike.networks.backbones.own_module import remember
from lookalike.networks.distributed import init_process_group, is_worker
from lookalike.networks.saving import model_folder, open_encoder
from lookalike.registry import import_plugin
from lookalike.report.card import write_card
from lookalike.report.comparison import write_comparison
from lookalike.report.inspection import write_inspection
from lookalike.settings import Table, merge, nest
from lookalike.storage.cache import Cache
from lookalike.storage.run_folder import RunFolder, cache_of
from lookalike.training.fitting import work
from lookalike.training.job import Job


@with_options
def train(
    data: Data = None,
    out: AnyPath | None = None,
    *,
    settings: Mapping[str, Any] | None = None,
    **options: Unpack[TrainOptions],
) -> Model:
    """Train a model on labelled images, as `lookalike train` does.

    An argument overrules `settings`, which overrule `config`, which overrules the recipe. What is left at `None`
    everywhere is worked out from the data, the hardware and the time, and recorded in the run's `config.toml`.

    Args:
        data: A folder with a subfolder for each class, a table's file or a DataFrame; optional with `config`.
        out: The folder to write the run to. Required.
        settings: Any keys of `config.toml`, such as `{"optimiser.weight_decay": 0.01}`.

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
    **options: Unpack[TrainOptions],
) -> Model:
    """Train, score, write the report and fill the gallery, as `lookalike run` does. It needs no labels.

    Args:
        data: A folder of images, a table's file or a DataFrame.
        out: The folder to write the run to. Required.
        on: The split to score. Choose settings on `"val"`, and score `"test"` once.
        settings: Any keys of `config.toml`, such as `{"optimiser.weight_decay": 0.01}`.

    Returns:
        The model, ready to search. Its `metrics` are the run's.
    """
    if out is None:
        raise TypeError("run() needs `out`, the folder to write the run to")
    with data_path(data, options) as source:
        complete_run(source, out, options, settings, on)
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

    Returns:
        What `--json` prints, as a dictionary with `to_frame()`.
    """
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
    folder, overwrite = as_path(out), options.get("overwrite", False)
    with data_path(data, options) as source:
        overrides, cache = _overrides(source, options, settings), Cache(options.get("cache_dir"))
        with compare_variants(overrides, folder, grid, on, overwrite, cache, list(plugins), _train_cell) as result:
            write_comparison(result, folder)
    note(f"The comparison is {folder / 'comparison.html'}")
    return Comparison(result)


def demo(out: AnyPath, options: TrainOptions, started: float | None = None) -> Metrics | None:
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
) -> Metrics | None:
    """The work of `run`. Under `torchrun` only rank 0 goes on after the training, and the others return None."""
    overrides = _overrides(data, options, settings)
    if on == "val" and overrides.get("budget", {}).get("refit"):
        raise LookalikeError("--refit trains on the validation split, so it cannot be scored --on val. Choose one.")
    try:
        folder = train_run(data, out, options, settings, started, evaluates_on=on)
    except Unlabelled as error:
        asks_for_training = "method" in overrides or "label" in overrides["data"] or is_torchelastic_launched()
        if isinstance(error, UnnamedLabels) or asks_for_training:
            raise LookalikeError(f"{error} To search without labels, pass --method untrained.") from error
        warn(f"{error} Going on without labels, so nothing is trained.")
        folder = train_run(data, out, {**options, "method": UNTRAINED}, settings, started, evaluates_on=on)
    if is_worker():
        return None
    cache, encoder = cache_of(folder, options.get("cache_dir")), open_encoder(folder.path, options.get("device"))
    metrics, config = evaluate_own(folder, encoder, on, cache, ReportOptions()), read_config(folder.config)
    try:
        index_training_split(folder, encoder, config.data, cache)
    except NoHardLinks as error:
        warn(f"The run has its model and its report, but no gallery. {error} `run --resume` fills it.")
    return metrics


def train_run(
    data: AnyPath | None,
    out: AnyPath,
    options: TrainOptions,
    settings: Mapping[str, Any] | None = None,
    started: float | None = None,
    evaluates_on: Split | None = None,
) -> RunFolder:
    """The work of `train`. `started` is when the command began, by `time.monotonic`."""
    overrides = _overrides(data, options, settings)
    resume, overwrite = options.get("resume", False), options.get("overwrite", False)
    refuse_resume_with_overwrite(resume, overwrite, "a run")
    run, start, given_names = RunFolder(out), overrides.get("start_from"), ClassNames.given(options.get("class_names"))
    earlier = start or overrides.get("data", {}).get("split_from")  # A new run goes on in the cache of an earlier one.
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
                process_group=process_group,
            ).train(overrides, resume, overwrite)
            if names:
                names.write(run.model)
        else:
            work(run, cache, process_group)
    return run


def _overrides(data: AnyPath | None, options: CompareOptions, settings: Mapping[str, Any] | None) -> Table:
    """All settings that the user asked for. The options overrule `settings`, which overrule the config file."""
    given = given_settings(TrainOptions, options)
    if isinstance(backbone := options.get("backbone"), nn.Module):
        given["backbone.name"] = remember(backbone)
    flags = merge(nest(settings or {}), nest(given), {"data": {"source": None if data is None else str(data)}})
    return overrides_of(flags, options.get("config"))


def _train_cell(run: RunFolder, overrides: Table, cache: Cache) -> None:
    """One run of a comparison, continued if it was begun."""
    job = Job(run=run, cache=cache, write_inspection=None, write_card=write_card, stands_alone=False)
    job.train(merge(overrides, {"data": {"validation_folds": 0}}), resume=True, overwrite=False)


def _write_inspection(
    names: ClassNames, given: ClassNames, run: RunFolder, config: Config, inspection: Inspection
) -> None:
    """Only the `given` names must fit the classes. Inherited names may be those of other classes."""
    given.warn_of_misfits(inspection.dataset.classes())
    write_inspection(inspection, Path(config.data.source), run.inspection, config.data.hide_names, names)
