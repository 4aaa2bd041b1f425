"""The `evaluate` command."""

from pathlib import Path

import numpy as np

from lookalike.commands.hiding import hide_earlier_names
from lookalike.console import note, warn
from lookalike.data.cache.images import decode_dataset
from lookalike.data.checks.inspection import inspect_dataset
from lookalike.data.reading import read_dataset
from lookalike.data.run_data import open_run_data
from lookalike.errors import LookalikeError
from lookalike.evaluation.findings import describe_rows, score_rows
from lookalike.evaluation.unseen import check_split_is_unseen, unseen_rows
from lookalike.explain.attending import strongest_images
from lookalike.metrics.summary import Metrics
from lookalike.models.saving import holds_model, model_folder, open_encoder
from lookalike.planning.config import read_config
from lookalike.planning.options import ColumnOptions, Split
from lookalike.planning.request import request_for_model
from lookalike.report.run.card import write_card
from lookalike.storage.cache import Cache
from lookalike.storage.run_folder import RunFolder, locked
from lookalike.storage.versions import read_json, write_json


def evaluate(
    run: RunFolder,
    data: Path | None,
    columns: ColumnOptions,
    on: Split | None,
    cache: Cache,
    device: str | None,
    report: bool | None,
    hide_names: bool,
) -> Metrics:
    if data and report:
        raise LookalikeError("The report is of the run's own data. Leave out --report, or DATA.")
    if columns.given() and not data:
        raise LookalikeError("A run's own columns were fixed by its training. To name others, give the table as DATA.")
    if data and hide_names and not run.hides_names:
        warn("With DATA no page is written, so the run's pages still show names. To hide them, leave out DATA.")
    if data:
        return _evaluate_other(run, data, columns, on, cache, device)
    if holds_model(run.path) and not (run.untrained.exists() or run.history.exists()):
        model_folder(run.path)
        raise LookalikeError(f"The model in {run.path} came without its own images. Give labelled ones as DATA.")
    return evaluate_own(run, on or "test", cache, device, report, hide_names)


def evaluate_own(
    run: RunFolder,
    on: Split,
    cache: Cache,
    device: str | None = None,
    report: bool | None = None,
    hide_names: bool = False,
) -> Metrics:
    """Score a split of the run's own data. By default the run keeps the metrics, unless they would replace test's."""
    from lookalike.report.run.page import write_report

    run.require_model()
    config = read_config(run.config)
    check_split_is_unseen(config, on)
    encoder = open_encoder(run.path, device)
    has_classes, has_folds = bool(encoder.network.description.classes), "folds" in run.read_facts()
    dataset, images = open_run_data(run, encoder.views, cache, on if has_classes and not has_folds else "train")
    if has_classes and len(dataset.rows(on)):
        findings = score_rows(run, config, encoder, dataset, images, dataset.rows(on), on, cache)
    else:
        findings = describe_rows(run, config, encoder, dataset, images, on, cache)

    if report is None:
        report = on == "test" or not run.metrics.exists() or read_json(run.metrics, "metrics")["split"] != "test"
    if report:
        with locked(run.path):
            if hide_names or run.hides_names:
                hide_earlier_names(run, findings, cache)
            write_json(run.metrics, "metrics", findings.metrics)
            write_card(run, config, encoder.network, findings.metrics)
            attended = strongest_images(encoder, images, findings.rows, cache) if findings.history else []
            write_report(findings, attended, run)
        note(f"The report is {run.report}")
    elif hide_names and not run.hides_names:
        warn("No report was written, so the run's pages still show names. To hide them, add --report.")
    return findings.metrics


def _evaluate_other(
    run: RunFolder, data: str | Path, columns: ColumnOptions, on: Split | None, cache: Cache, device: str | None = None
) -> Metrics:
    """Score another data set, less any image that the run trained on. `on` takes its split, or else the run's."""
    encoder, settings = open_encoder(run.path, device), columns.data_settings(data)
    config = (
        read_config(run.config) if run.marker.exists() else request_for_model(encoder.network.description, settings)
    )
    dataset = read_dataset(settings, like=config.data)
    inspect_dataset(dataset, config.views.window, cache, encoder.views)
    images = decode_dataset(dataset, encoder.views, cache)
    rows, left_out = unseen_rows(run, config, dataset, on)
    if len(np.unique(dataset.labels()[rows])) < 2:
        part = f"the {on} split of {data}" if on else data
        raise LookalikeError(f"Apart from images that the run trained on, {part} has fewer than two classes to score.")
    findings = score_rows(run, config, encoder, dataset, images, rows, "other", cache)
    return findings.metrics | {"trained_images_left_out": left_out}
