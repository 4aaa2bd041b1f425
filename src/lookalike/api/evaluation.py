"""The commands that judge a run: `evaluate` scores its model, and `audit` checks its labels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Unpack

from lookalike.api.arguments import (
    Data,
    as_names,
    data_path,
    optional_path,
    refuse_options_without,
    with_options,
)
from lookalike.api.model import Model, run_folder_of
from lookalike.api.opening import open_encoder
from lookalike.api.results import Rows, Scores
from lookalike.cache.run_data import open_run_data
from lookalike.checks.inspection import inspect_dataset
from lookalike.config.ancestors import run_of
from lookalike.config.options import AnyPath, EvaluateOptions, Split, data_settings, goal_of
from lookalike.config.request import request_for_model
from lookalike.config.settings import Config, read_config
from lookalike.console import muted, note, warn
from lookalike.data.class_names import ClassNames
from lookalike.data.dataset import Case, Dataset
from lookalike.data.leaks import leaked_queries
from lookalike.data.reading import read_dataset
from lookalike.data.settings import DataSettings
from lookalike.data.split_file import read_split
from lookalike.errors import LookalikeError, counted
from lookalike.evaluation.audit import audit_cases
from lookalike.evaluation.other_data import score_other_data
from lookalike.evaluation.run_evaluation import Evaluation, describe_rows, score_rows, untrained_encoder
from lookalike.evaluation.run_predictor import RunPredictor
from lookalike.evaluation.seen_cases import check_split_is_unseen
from lookalike.evaluation.subgroups import read_columns, with_subgroups
from lookalike.inference.encoder import Encoder
from lookalike.inference.model_folder import holds_model, model_folder
from lookalike.metrics.intervals import Metrics
from lookalike.metrics.operating_points import Goal
from lookalike.networks.opening import device_of, for_own_images
from lookalike.report.audit import PAGE, write_audit
from lookalike.report.inspection import write_inspection
from lookalike.report.page import alarms_of, check_report_folder, warnings_of, write_evaluation
from lookalike.storage.atomic import remove
from lookalike.storage.cache import Cache
from lookalike.storage.run_folder import RunFolder, cache_of, drop_stored_mask_names, locked
from lookalike.storage.versions import read_json


@dataclass(frozen=True)
class ReportOptions:
    """The options of `evaluate` that decide what its report shows and where it is written."""

    by: Sequence[str] = ()
    out: Path | None = None
    overwrite: bool = False
    class_names: Mapping[str, str] | str | Path | None = None
    report: bool | None = None
    hide_names: bool = False
    goal: Goal | None = None
    """What to ask of a new operating point, which is chosen and stored before anything is scored."""


@with_options
def evaluate(
    run: Model | AnyPath,
    data: Data = None,
    *,
    on: Split | None = None,
    by: Sequence[str] | str = (),
    out: AnyPath | None = None,
    overwrite: bool = False,
    report: bool | None = None,
    hide_names: bool = False,
    device: str | None = None,
    cache_dir: AnyPath | None = None,
    **options: Unpack[EvaluateOptions],
) -> Scores:
    """Score a run on its test split, or on other data, as `lookalike evaluate` does.

    Args:
        run: A `Model` or the path of a run. If `data` is given, the path of a `model/` folder also works.
        data: Another data set to score in place of the run's own: a folder, a table file or a DataFrame.
        on: The split to score. The default is `"test"` for the run's own data, and every image for `data`.
        by: Columns of the table that define subgroups to score separately, such as `["sex", "age:40:60"]`. The numbers
            after a column are the edges of its bands.
        out: A folder to write the report to, instead of the run. For `data`, a report is written only if this is given.
        overwrite: Replace an earlier report in `out`.
        report: Whether to write the run's report. By default it is written, unless a report on the validation split
            would replace one on the test split. A new operating point always renews a report that the run has.
        hide_names: Permanently remove file names and ids from the run's inspection and predictions, and keep them off
            its web page.
        device: Where to compute: `"cpu"`, `"cuda"` or `"mps"`. By default the fastest available device is used.
        cache_dir: The folder for cached images and features. The default is the cache that the run was trained with.

    Returns:
        The metrics that `lookalike evaluate --json` prints, as a dictionary that also has `to_frame()`.
    """
    report_options = ReportOptions(
        as_names(by), optional_path(out), overwrite, options.get("class_names"), report, hide_names, goal_of(options)
    )
    folder = run_folder_of(run)
    cache = cache_of(folder, cache_dir)
    with data_path(data, options) as source:
        if source and report and not out:
            raise LookalikeError(
                "A report on other data cannot replace the run's own report. Name a folder for it with -o, or leave "
                "out --report."
            )
        if out and report is False:
            raise LookalikeError(
                "-o names a folder for the report, but --no-report asks for no report. Leave out one of the two."
            )
        refuse_options_without(source, options)
        if source:
            return Scores(
                _evaluate_other_data(folder, data_settings(source, options), on, cache, device, report_options)
            )
    if holds_model(folder.path) and not (folder.untrained.exists() or folder.history.exists()):
        model_folder(folder.path)  # A run whose training has not finished gets its own error here.
        raise LookalikeError(
            f"The model in {folder.path} has no test split of its own to score. Give labelled images as DATA."
        )
    folder.require_model()
    encoder = for_own_images(open_encoder(folder.path, device), read_config(folder.config).is_scored_from_features)
    return Scores(evaluate_split(folder, encoder, on or "test", cache, report_options))


def evaluate_split(run: RunFolder, encoder: Encoder, on: Split, cache: Cache, report_options: ReportOptions) -> Metrics:
    """Score one split of the run's own data, and return the metrics.

    By default the metrics and the report are stored in the run, unless they would replace those of the test split.
    """
    config, names = read_config(run.config), ClassNames.given(report_options.class_names)
    check_split_is_unseen(config, on)
    check_report_folder(report_options.out, config.data.source, report_options.overwrite)
    by = read_columns(report_options.by, config.data, None)
    if not config.data.unseen_classes:
        RunPredictor(run, encoder, cache.folder).settle_precision()
    report = report_options.report
    if report is None:
        report = on == "test" or not run.metrics.exists() or read_json(run.metrics, "metrics")["split"] != "test"
    writes_in_run = report and not report_options.out
    set_operating_point(run, encoder, report_options.goal, cache, renews_report=not writes_in_run)
    has_classes, has_folds = bool(encoder.description.classes), run.read_manifest().folds is not None
    dataset, images = open_run_data(run, encoder.views, cache, on if has_classes and not has_folds else "train")
    if has_classes and len(dataset.rows(on)):
        rows, leaked = dataset.rows(on), leaked_queries(dataset, on)
        evaluation = score_rows(run, config, encoder, dataset, images, rows, on, leaked, cache)
    else:
        evaluation = describe_rows(run, config, encoder, dataset, images, on, cache)
    evaluation = _with_names_and_warnings(with_subgroups(evaluation, by), run, names)

    if not writes_in_run:
        return _report_outside_run(evaluation, run, report_options, cache)
    with locked(run.path):
        if names:
            names.write(run.model)
            _rewrite_inspection(run, evaluation, cache, run.hides_names)
        drop_stored_mask_names(run)
        if report_options.hide_names or run.hides_names:
            _hide_earlier_names(run, evaluation, cache)
        write_evaluation(evaluation, run, run, run.hides_names, cache)
    note(f"The report is {run.report}")
    return evaluation.metrics


def _evaluate_other_data(
    run: RunFolder,
    settings: DataSettings,
    on: Split | None,
    cache: Cache,
    device: str | None,
    report_options: ReportOptions,
) -> Metrics:
    names = ClassNames.given(report_options.class_names)
    check_report_folder(report_options.out, settings.source, report_options.overwrite)
    encoder = open_encoder(run.path, device)
    config, dataset = read_other_data(run, encoder, settings)
    by = read_columns(report_options.by, settings, config.data)
    if not config.data.unseen_classes:
        RunPredictor(run, encoder, cache.folder).settle_precision()
    set_operating_point(run, encoder, report_options.goal, cache, renews_report=True)
    evaluation = with_subgroups(score_other_data(run, config, encoder, dataset, on, cache), by)
    return _report_outside_run(_with_names_and_warnings(evaluation, run, names), run, report_options, cache)


def read_other_data(run: RunFolder, encoder: Encoder, settings: DataSettings) -> tuple[Config, Dataset]:
    """Return the run's settings, or substitutes if the model has no run, and the data, read like the run's."""
    config = read_config(run.config) if run.marker.exists() else request_for_model(encoder.description, settings)
    return config, read_dataset(settings, like=config.data, cases=encoder.description.cases)


def set_operating_point(run: RunFolder, encoder: Encoder, goal: Goal | None, cache: Cache, renews_report: bool) -> None:
    """Choose and store the operating point that the user asked for, if any.

    Unless `renews_report` is true, the caller must write the run's report afterwards.
    """
    if goal:
        point, model = RunPredictor(run, encoder, cache.folder).set_operating_point(goal), encoder.description
        note(" ".join(["The model has a new operating point.", *point.notes(model.classes, model.label_kind)]))
        if renews_report and (whole_run := run_of(run.path)).metrics.exists():
            _renew_report(whole_run, encoder, cache)


def _renew_report(run: RunFolder, encoder: Encoder, cache: Cache) -> None:
    """Score the split and the subgroups of the run's report again, so that it and the card describe today's model."""
    stored = read_json(run.metrics, "metrics")
    by = [of_column.get("request", title) for title, of_column in stored.get("subgroups", {}).items()]
    try:
        with muted():
            evaluate_split(run, encoder, "val" if stored["split"] == "val" else "test", cache, ReportOptions(by))
        note("The run's report and model card were renewed for this operating point.")
    except LookalikeError as error:
        warn(
            f"The run's report and model card could not be renewed, so they do not describe this operating point. "
            f"{error} Then repeat `lookalike evaluate RUN`."
        )


def _with_names_and_warnings(evaluation: Evaluation, run: RunFolder, given_names: ClassNames) -> Evaluation:
    """Return the evaluation with the classes' full names and the warnings added to its metrics. Print the alarms."""
    labels = list(dict.fromkeys([*evaluation.class_names, *evaluation.encoder.description.classes]))
    given_names.warn_of_misfits(labels)
    names = (given_names or ClassNames.read(model_folder(run.path))).of(labels)
    metrics = evaluation.metrics | {"class_names": names}
    if with_leaks := evaluation.with_leaks:
        metrics["with_leaks"] = with_leaks.metrics
    evaluation = replace(evaluation, metrics=metrics)
    alarms = alarms_of(evaluation)
    for alarm in alarms:
        warn(alarm)
    return replace(evaluation, metrics=metrics | {"alarms": alarms, "warnings": [*alarms, *warnings_of(evaluation)]})


def _report_outside_run(evaluation: Evaluation, run: RunFolder, report_options: ReportOptions, cache: Cache) -> Metrics:
    """Write the report to the folder given with -o, if any, and return the metrics. The run's files do not change."""
    if report_options.out:
        target = RunFolder(report_options.out)
        with locked(target.path):
            write_evaluation(evaluation, run, target, report_options.hide_names or run.hides_names, cache)
        note(f"The report is {target.report}")
    if report_options.hide_names and not run.hides_names:
        warn(
            "The run's inspection and predictions still show names. "
            "To hide them, use `lookalike evaluate RUN --hide-names --report`."
        )
    return evaluation.metrics


def _hide_earlier_names(run: RunFolder, evaluation: Evaluation, cache: Cache) -> None:
    """Remove names from the files that the run wrote earlier, and record that it hides names from now on.

    The caller must hold the run's lock, and must then write the report and the model card again.
    """
    manifest = run.read_manifest()
    if manifest.hide_names and not manifest.partly_hidden:
        return
    for output in (run.report, run.card, run.predictions, run.audit, run.inspection_findings):
        remove(output)
    _rewrite_inspection(run, evaluation, cache, hide_names=True)
    _clear_mask_comparison(run.mask_comparison)
    # The manifest is updated last, so that repeating an interrupted command finishes the work.
    run.update_manifest(hide_names=True, partly_hidden=False)
    note(f"From now on, the pages of {run.path} show no file names or ids.")


def _rewrite_inspection(run: RunFolder, evaluation: Evaluation, cache: Cache, hide_names: bool) -> None:
    """Write the run's inspection page again, if it has one, with the current class names and privacy setting."""
    if run.inspection.exists():
        with muted():
            dataset = Dataset(list(evaluation.dataset.cases), kind=evaluation.dataset.kind)
            dataset.grouped_by = evaluation.metrics["grouped_by"]
            inspection = inspect_dataset(dataset, evaluation.config.views.window, cache)
        inspection = replace(
            inspection, dataset=replace(inspection.dataset, warnings=evaluation.warnings, skipped=evaluation.skipped)
        )
        write_inspection(inspection, evaluation.config.data, run.inspection, hide_names, ClassNames.read(run.model))


def _clear_mask_comparison(folder: Path) -> None:
    """Delete the files of a mask comparison in which an earlier release may have left names.

    The stored results of its rows are kept, since they hold no names.
    """
    remove(folder / "runs")
    result = folder / "comparison.json"
    if result.exists() and read_json(result, "mask comparison").get("pages_quote_errors"):
        for file in (*(result.with_suffix(suffix) for suffix in (".html", ".md", ".tex", ".csv")), result):
            remove(file)
        note(
            f"The pages in {folder} were deleted, since they quoted error messages that may name files. Repeat "
            "`segment compare` to write them again."
        )


def audit(run: Model | AnyPath, *, device: str | None = None, cache_dir: AnyPath | None = None) -> Rows:
    """Rank the labels of a run's gallery by how likely they are to be wrong, as `lookalike audit` does.

    This also writes a page and tables to the run's `audit/` folder, which show each case's neighbours and the outliers.

    Args:
        run: A `Model`, or the path of a run.
        device: Where to compute: `"cpu"`, `"cuda"` or `"mps"`. By default the fastest available device is used.
        cache_dir: The folder for cached images and features. The default is the cache that the run was trained with.

    Returns:
        A row for each labelled case, with its `path`, its `label`, the `suggested` class and a `score` of doubt. The
            most doubtful label comes first.
    """
    # These are imported late, since LanceDB is slow to load and is not safe in a process that forks.
    from lookalike.gallery.edited import EditedGallery
    from lookalike.gallery.stale import renew_if_stale
    from lookalike.gallery.store import Gallery

    folder = run_folder_of(run)
    cache = cache_of(folder, cache_dir)
    folder.require_model()
    config, encoder = read_config(folder.config), open_encoder(folder.path, device)
    untrained = untrained_encoder(folder, config, device_of(encoder))
    if Gallery.exists(folder.gallery):
        renew_if_stale(folder, encoder)
    # The lock is held throughout, so that a patient who is withdrawn meanwhile cannot appear on the page.
    with locked(folder.path):
        gallery_cases = sorted(EditedGallery(folder, encoder.identity).cases(), key=lambda case: case.path)
        if not gallery_cases:
            raise LookalikeError(f"The gallery of {folder.path} is empty. Fill it with `lookalike index`.")
        splits = {str(case.path): case.split for case in read_split(folder.split).cases}
        cases = [
            Case(Path(case.path), case.label, case.group, splits.get(case.path, ""), images=case.images)
            for case in gallery_cases
        ]
        dataset = Dataset(cases, kind=encoder.description.label_kind)
        result = audit_cases(dataset, untrained or encoder, cache)
        if config.start_from or not untrained:
            dataset.warn(
                "The audit uses the features of a trained model. If the model was trained on some of these cases, "
                "their wrong labels may go unnoticed."
            )
        write_audit(result, folder, ClassNames.read(folder.model))
    note(f"The audit is in {folder.audit / PAGE}. It also lists {counted(len(result.outliers), 'outlier')}.")
    return Rows(
        {"path": str(case.path), "label": case.label, "suggested": doubt.suggested, "score": doubt.score}
        for doubt, case in ((doubt, result.cases[doubt.row]) for doubt in result.doubts)
    )
