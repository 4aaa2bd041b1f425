"""The commands that judge a run: `evaluate` scores its model, and `audit` checks its labels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Unpack

from lookalike.api.arguments import (
    Data,
    data_path,
    optional_path,
    refuse_options_without,
    with_options,
)
from lookalike.api.model import Model, run_folder_of
from lookalike.api.results import Rows, Scores
from lookalike.cache.run_data import open_run_data
from lookalike.checks.inspection import inspect_dataset
from lookalike.config.options import AnyPath, EvaluateOptions, Split, data_settings
from lookalike.config.request import request_for_model
from lookalike.config.settings import read_config
from lookalike.console import muted, note, warn
from lookalike.data.class_names import ClassNames
from lookalike.data.dataset import Case, Dataset
from lookalike.data.leaks import leaked_queries
from lookalike.data.reading import read_dataset
from lookalike.data.settings import DataSettings
from lookalike.data.split_file import read_split
from lookalike.errors import LookalikeError
from lookalike.evaluation.audit import audit_cases
from lookalike.evaluation.other_data import check_split_is_unseen, score_other_data
from lookalike.evaluation.run_evaluation import Evaluation, describe_rows, score_rows, untrained_encoder
from lookalike.evaluation.subgroups import read_columns, with_subgroups
from lookalike.metrics.intervals import Metrics
from lookalike.networks.encoder import TorchEncoder
from lookalike.networks.saving import holds_model, model_folder, open_encoder
from lookalike.report.audit import PAGE, write_audit
from lookalike.report.inspection import write_inspection
from lookalike.report.masks import drop_stored_mask_names
from lookalike.report.page import alarms_of, check_report_folder, warnings_of, write_evaluation
from lookalike.storage.atomic import remove
from lookalike.storage.cache import Cache
from lookalike.storage.run_folder import RunFolder, cache_of, locked
from lookalike.storage.versions import read_json


@dataclass(frozen=True)
class ReportOptions:
    by: Sequence[str] = ()
    out: Path | None = None
    overwrite: bool = False
    class_names: Mapping[str, str] | str | Path | None = None
    report: bool | None = None
    hide_names: bool = False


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
        run: A model, the path of a run, or with `data` that of a `model/` folder.
        data: Another data set to score: a folder, a table's file or a DataFrame.
        on: The split to score; by default `"test"`, or all of `data`.
        by: Columns of the table whose subgroups to score, such as `["sex", "age:40:60"]`.
        out: A folder for the report, in place of the run's. Other data get a report only there.
        overwrite: Replace an earlier report in `out`.
        report: Write the report; by default unless `"val"` would replace `"test"`.
        hide_names: Keep names out of the run's pages, for good.
        device: `"cpu"`, `"cuda"` or `"mps"`; by default the best that is present.
        cache_dir: Where decoded images and features are kept; by default in the cache that the run was trained with.

    Returns:
        What `--json` prints, as a dictionary with `to_frame()`.
    """
    columns = by.split(",") if isinstance(by, str) else by
    asked = ReportOptions(columns, optional_path(out), overwrite, options.get("class_names"), report, hide_names)
    folder = run_folder_of(run)
    cache = cache_of(folder, cache_dir)
    with data_path(data, options) as source:
        if source and report and not out:
            raise LookalikeError("The run's report is of its own data. Leave out --report, or name a folder with -o.")
        if out and report is False:
            raise LookalikeError("-o is the folder for a report. Leave it out, or --no-report.")
        refuse_options_without(source, options)
        if source:
            return Scores(_evaluate_other(folder, data_settings(source, options), on, cache, device, asked))
    if holds_model(folder.path) and not (folder.untrained.exists() or folder.history.exists()):
        model_folder(folder.path)
        raise LookalikeError(f"The model in {folder.path} came without its own images. Give labelled ones as DATA.")
    folder.require_model()
    return Scores(evaluate_own(folder, open_encoder(folder.path, device), on or "test", cache, asked))


def evaluate_own(run: RunFolder, encoder: TorchEncoder, on: Split, cache: Cache, asked: ReportOptions) -> Metrics:
    """Score a split of the run's own data. By default the run keeps the metrics, unless they would replace test's."""
    config, names = read_config(run.config), ClassNames.given(asked.class_names)
    check_split_is_unseen(config, on)
    check_report_folder(asked.out, config.data.source, asked.overwrite)
    by = read_columns(asked.by, config.data, None)
    has_classes, has_folds = bool(encoder.description.classes), run.read_manifest().folds is not None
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
            _renew_inspection(run, evaluation, cache, run.hides_names)
        drop_stored_mask_names(run)
        if asked.hide_names or run.hides_names:
            _hide_earlier_names(run, evaluation, cache)
        write_evaluation(evaluation, run, run, run.hides_names, cache)
    note(f"The report is {run.report}")
    return evaluation.metrics


def _evaluate_other(
    run: RunFolder, settings: DataSettings, on: Split | None, cache: Cache, device: str | None, asked: ReportOptions
) -> Metrics:
    names = ClassNames.given(asked.class_names)
    check_report_folder(asked.out, settings.source, asked.overwrite)
    encoder = open_encoder(run.path, device)
    config = read_config(run.config) if run.marker.exists() else request_for_model(encoder.description, settings)
    dataset = read_dataset(settings, like=config.data, cases=encoder.description.cases)
    by = read_columns(asked.by, settings, config.data)
    evaluation = with_subgroups(score_other_data(run, config, encoder, dataset, on, cache), by)
    return _reported_apart(_completed(evaluation, run, names), run, asked, cache)


def _completed(evaluation: Evaluation, run: RunFolder, given: ClassNames) -> Evaluation:
    """With what every output needs beside the figures: the classes' full names, and the warnings."""
    labels = list(dict.fromkeys([*evaluation.class_names, *evaluation.encoder.description.classes]))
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


def _hide_earlier_names(run: RunFolder, evaluation: Evaluation, cache: Cache) -> None:
    """Once, and for good. The caller holds the run's lock, and then writes the report and the card anew."""
    manifest = run.read_manifest()
    if manifest.hide_names and not manifest.partly_hidden:
        return
    for output in (run.report, run.card, run.predictions, run.audit, run.inspection_findings):
        remove(output)
    _renew_inspection(run, evaluation, cache, hide_names=True)
    _clear_mask_comparison(run.mask_comparison)
    # Last, so that the same command goes on after a kill.
    run.update_manifest(hide_names=True, partly_hidden=False)
    note(f"From now on, the pages of {run.path} hide names.")


def _renew_inspection(run: RunFolder, evaluation: Evaluation, cache: Cache, hide_names: bool) -> None:
    if run.inspection.exists():
        with muted():
            dataset = Dataset(list(evaluation.dataset.cases), kind=evaluation.dataset.kind)
            dataset.grouped_by = evaluation.metrics["grouped_by"]
            inspection = inspect_dataset(dataset, evaluation.config.views.window, cache)
        inspection = replace(
            inspection, dataset=replace(inspection.dataset, warnings=evaluation.warnings, skipped=evaluation.skipped)
        )
        source = Path(evaluation.config.data.source)
        write_inspection(inspection, source, run.inspection, hide_names, ClassNames.read(run.model))


def _clear_mask_comparison(folder: Path) -> None:
    """An earlier release may have left names there. The rows stay, and name nothing."""
    remove(folder / "runs")
    result = folder / "comparison.json"
    if result.exists() and read_json(result, "mask comparison").get("pages_quote_errors"):
        for file in (*(result.with_suffix(suffix) for suffix in (".html", ".md", ".tex", ".csv")), result):
            remove(file)
        note(f"The pages in {folder} quoted errors, and are removed. Repeat `segment compare` to write them again.")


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
    # Imported late, since LanceDB is slow to load and is not safe in a process that forks.
    from lookalike.gallery.edited import EditedGallery
    from lookalike.gallery.stale import renew_if_stale
    from lookalike.gallery.store import Gallery

    folder = run_folder_of(run)
    cache = cache_of(folder, cache_dir)
    folder.require_model()
    config, encoder = read_config(folder.config), open_encoder(folder.path, device)
    untrained = untrained_encoder(folder, config, encoder.runtime.device)
    if Gallery.exists(folder.gallery):
        renew_if_stale(folder, encoder)
    # Held throughout, so that a patient who is withdrawn meanwhile cannot appear on the page.
    with locked(folder.path):
        cases = sorted(EditedGallery(folder, encoder.identity).cases(), key=lambda case: case.path)
        if not cases:
            raise LookalikeError(f"The gallery of {folder.path} is empty. Fill it with `lookalike index`.")
        splits = {str(one.path): one.split for one in read_split(folder.split).cases}
        samples = [
            Case(Path(one.path), one.label, one.group, splits.get(one.path, ""), images=one.images) for one in cases
        ]
        dataset = Dataset(samples, kind=encoder.description.label_kind)
        found = audit_cases(dataset, untrained or encoder, cache)
        if config.start_from or not untrained:
            dataset.warn(
                "The features are a trained model's. If it learned some of these cases, their errors go unseen."
            )
        write_audit(found, folder, ClassNames.read(folder.model))
    note(f"The page is {folder.audit / PAGE}, with {len(found.outliers):,} outliers too.")
    return Rows(
        {"path": str(sample.path), "label": sample.label, "suggested": one.suggested, "score": one.score}
        for one, sample in ((one, found.cases[one.row]) for one in found.doubts)
    )
