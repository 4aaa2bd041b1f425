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
from lookalike.evaluation.findings import score_rows
from lookalike.evaluation.unseen import check_split_is_unseen, unseen_rows
from lookalike.explain.attending import strongest_images
from lookalike.metrics.summary import Metrics
from lookalike.models.saving import open_encoder
from lookalike.planning.config import read_config
from lookalike.planning.options import ColumnOptions, Split
from lookalike.report.run.card import write_card
from lookalike.storage.cache import Cache
from lookalike.storage.run_folder import RunFolder, locked
from lookalike.storage.versions import read_json, write_json


def evaluate(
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
    dataset, images = open_run_data(run, encoder.views, cache, on)
    findings = score_rows(run, config, encoder, dataset, images, dataset.rows(on), on, cache)

    if report is None:
        report = on == "test" or not run.metrics.exists() or read_json(run.metrics, "metrics")["split"] != "test"
    if report:
        with locked(run.path):
            if hide_names or run.hides_names:
                hide_earlier_names(run, findings, cache)
            write_json(run.metrics, "metrics", findings.metrics)
            write_card(run, config, encoder.network, findings.metrics)
            write_report(findings, strongest_images(encoder, images, findings.rows, cache), run)
        note(f"The report is {run.report}")
    elif hide_names and not run.hides_names:
        warn("No report was written, so the run's pages still show names. To hide them, add --report.")
    return findings.metrics


def evaluate_other(
    run: RunFolder, data: str | Path, columns: ColumnOptions, on: Split | None, cache: Cache, device: str | None = None
) -> Metrics:
    """Score another data set, less any image that the run trained on. `on` takes its split, or else the run's."""
    run.require_model()
    config, encoder = read_config(run.config), open_encoder(run.path, device)
    dataset = read_dataset(columns.data_settings(data), like=config.data)
    inspect_dataset(dataset, config.views.window, cache, encoder.views)
    images = decode_dataset(dataset, encoder.views, cache)
    rows, left_out = unseen_rows(run, config, dataset, on)
    if len(np.unique(dataset.labels()[rows])) < 2:
        part = f"the {on} split of {data}" if on else data
        raise LookalikeError(f"Apart from images that the run trained on, {part} has fewer than two classes to score.")
    findings = score_rows(run, config, encoder, dataset, images, rows, "other", cache)
    return findings.metrics | {"trained_images_left_out": left_out}
