"""The `evaluate` command."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from lookalike.commands.renewing import hide_earlier_names, renew_inspection
from lookalike.console import note, warn
from lookalike.data.checks.leaks import leaked_queries
from lookalike.data.class_names import ClassNames
from lookalike.data.reading import read_dataset
from lookalike.data.run_data import open_run_data
from lookalike.errors import LookalikeError
from lookalike.evaluation.other_data import score_other_data
from lookalike.evaluation.run_evaluation import Evaluation, describe_rows, score_rows
from lookalike.evaluation.subgroup_columns import read_columns
from lookalike.evaluation.subgroups import with_subgroups
from lookalike.evaluation.unseen import check_split_is_unseen
from lookalike.metrics.intervals import Metrics
from lookalike.models.encoder import Encoder
from lookalike.models.saving import holds_model, model_folder, open_encoder
from lookalike.planning.config import read_config
from lookalike.planning.options import ColumnOptions, Split
from lookalike.planning.request import request_for_model
from lookalike.report.masks.page import drop_stored_mask_names
from lookalike.report.run.cautions import alarms_of, warnings_of
from lookalike.report.run.files import check_report_folder, write_evaluation
from lookalike.storage.cache import Cache
from lookalike.storage.run_folder import RunFolder, locked
from lookalike.storage.versions import read_json


@dataclass(frozen=True)
class ReportOptions:
    by: Sequence[str] = ()
    out: Path | None = None
    overwrite: bool = False
    class_names: Mapping[str, str] | str | Path | None = None
    report: bool | None = None
    hide_names: bool = False


def evaluate(
    run: RunFolder,
    data: Path | None,
    columns: ColumnOptions,
    on: Split | None,
    cache: Cache,
    device: str | None,
    asked: ReportOptions,
) -> Metrics:
    if data and asked.report and not asked.out:
        raise LookalikeError("The run's report is of its own data. Leave out --report, or name a folder with -o.")
    if asked.out and asked.report is False:
        raise LookalikeError("-o is the folder for a report. Leave it out, or --no-report.")
    columns.refuse_without(data)
    if data:
        return _evaluate_other(run, data, columns, on, cache, device, asked)
    if holds_model(run.path) and not (run.untrained.exists() or run.history.exists()):
        model_folder(run.path)
        raise LookalikeError(f"The model in {run.path} came without its own images. Give labelled ones as DATA.")
    run.require_model()
    return evaluate_own(run, open_encoder(run.path, device), on or "test", cache, asked)


def evaluate_own(run: RunFolder, encoder: Encoder, on: Split, cache: Cache, asked: ReportOptions) -> Metrics:
    """Score a split of the run's own data. By default the run keeps the metrics, unless they would replace test's."""
    config, names = read_config(run.config), ClassNames.given(asked.class_names)
    check_split_is_unseen(config, on)
    check_report_folder(asked.out, config.data.source, asked.overwrite)
    by = read_columns(asked.by, config.data, None)
    has_classes, has_folds = bool(encoder.network.description.classes), run.read_manifest().folds is not None
    dataset, images = open_run_data(run, encoder.views, cache, on if has_classes and not has_folds else "train")
    if has_classes and len(dataset.rows(on)):
        rows, leaked = dataset.rows(on), leaked_queries(dataset, on)
        evaluation = score_rows(run, config, encoder, dataset, images, rows, on, leaked, cache)
    else:
        evaluation = describe_rows(run, config, encoder, dataset, images, on, cache)
    evaluation = _completed(with_subgroups(evaluation, by), run, names)

    report = asked.report
    if report is None and not asked.out:
        report = on == "test" or not run.metrics.exists() or read_json(run.metrics, "metrics")["split"] != "test"
    if asked.out or not report:
        return _reported_apart(evaluation, run, asked, cache)
    with locked(run.path):
        if names:
            names.write(run.model)
            renew_inspection(run, evaluation, cache, run.hides_names)
        drop_stored_mask_names(run)
        if asked.hide_names or run.hides_names:
            hide_earlier_names(run, evaluation, cache)
        write_evaluation(evaluation, run, run, run.hides_names, cache)
    note(f"The report is {run.report}")
    return evaluation.metrics


def _evaluate_other(
    run: RunFolder,
    data: Path,
    columns: ColumnOptions,
    on: Split | None,
    cache: Cache,
    device: str | None,
    asked: ReportOptions,
) -> Metrics:
    names, settings = ClassNames.given(asked.class_names), columns.data_settings(data)
    check_report_folder(asked.out, settings.source, asked.overwrite)
    encoder = open_encoder(run.path, device)
    config = (
        read_config(run.config) if run.marker.exists() else request_for_model(encoder.network.description, settings)
    )
    dataset = read_dataset(settings, like=config.data, cases=encoder.network.description.cases)
    by = read_columns(asked.by, settings, config.data)
    evaluation = with_subgroups(score_other_data(run, config, encoder, dataset, on, cache), by)
    return _reported_apart(_completed(evaluation, run, names), run, asked, cache)


def _completed(evaluation: Evaluation, run: RunFolder, given: ClassNames) -> Evaluation:
    """With what every output needs beside the figures: the classes' full names, and the warnings."""
    labels = list(dict.fromkeys([*evaluation.class_names, *evaluation.encoder.network.description.classes]))
    given.warn_of_misfits(labels)
    names = (given or ClassNames.read(model_folder(run.path))).of(labels)
    metrics = evaluation.metrics | {"class_names": names}
    if whole := evaluation.with_leaks:
        metrics["with_leaks"] = whole.metrics
    evaluation = replace(evaluation, metrics=metrics)
    alarms = alarms_of(evaluation)
    for alarm in alarms:
        warn(alarm)
    return replace(evaluation, metrics=metrics | {"alarms": alarms, "warnings": [*alarms, *warnings_of(evaluation)]})


def _reported_apart(evaluation: Evaluation, run: RunFolder, asked: ReportOptions, cache: Cache) -> Metrics:
    """The run's own pages stay as they are."""
    if asked.out:
        target = RunFolder(asked.out)
        with locked(target.path):
            write_evaluation(evaluation, run, target, asked.hide_names or run.hides_names, cache)
        note(f"The report is {target.report}")
    if asked.hide_names and not run.hides_names:
        warn(
            "The run's inspection and predictions still show names. "
            "To hide them, use `lookalike evaluate RUN --hide-names --report`."
        )
    return evaluation.metrics
