"""The `segment evaluate` command."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from lookalike.console import warn
from lookalike.data.cache.survey import survey
from lookalike.data.checks.leaks import leaked_rows
from lookalike.data.images.masks import Masks
from lookalike.data.reading import read_dataset
from lookalike.data.run_data import open_run_data
from lookalike.errors import LookalikeError
from lookalike.evaluation.masks.assessment import Assessment
from lookalike.evaluation.other_data import beside_training, leaked_samples
from lookalike.evaluation.run_evaluation import OTHER
from lookalike.evaluation.unseen import check_split_is_unseen, trained_samples, unseen_rows
from lookalike.metrics.intervals import Metrics
from lookalike.models.devices import choose_runtime
from lookalike.models.saving import load_network, read_description
from lookalike.planning.config import read_config
from lookalike.planning.options import ColumnOptions, Split
from lookalike.report.masks.page import write_mask_report
from lookalike.segment.attention import AttentionMaps
from lookalike.segment.segmenter import open_segmenter
from lookalike.segment.setup import label_for_masks
from lookalike.storage.cache import Cache
from lookalike.storage.run_folder import RunFolder, locked
from lookalike.storage.versions import read_json


def evaluate_masks(
    run: RunFolder,
    masks: Path,
    data: Path | None,
    columns: ColumnOptions,
    on: Split | None,
    cache: Cache,
    device: str | None,
) -> Metrics:
    """Score a split of the run's own data and report it, or other data less the images that the run trained on."""
    columns.refuse_without(data)
    segmenter, config = open_segmenter(run, device), read_config(run.config)
    if on == "val" and segmenter.description.record.masks_seen:
        warn("Validation masks chose the thresholds and the checkpoint, so these metrics are a little optimistic.")
    model, settings = read_description(run.model)[0], segmenter.description.settings
    if data:
        dataset = read_dataset(columns.data_settings(data), labelled=False, like=config.data)
        label_for_masks(dataset, model, settings)
        survey(dataset, config.views.window, cache)
        dataset.check_skipped()
        rows, left_out = unseen_rows(run, config, dataset, on)
        trained = trained_samples(run, config, dataset)
        new = [replace(dataset.samples[row], split=OTHER) for row in rows]
        both, near_copies = beside_training(dataset, new, trained, config, cache)
        kept = {one.path for one in both.samples if one.split == OTHER}
        rows = np.array([row for row in rows if dataset.samples[row].path in kept], int)
        if not len(rows):
            raise LookalikeError(f"Apart from images that the run trained on, {data} has none to score.")
        leaked = rows[leaked_samples(run, [dataset.samples[row] for row in rows], trained)]
        true_masks = Masks(masks, [one.path for one in dataset.samples])
        metrics = Assessment(segmenter, dataset, true_masks, rows, OTHER, leaked).metrics
        return metrics | {"trained_images_left_out": left_out, "near_copies_left_out": near_copies}

    on = on or "test"
    check_split_is_unseen(config, on)
    runtime, network = choose_runtime(device), load_network(run.model)
    dataset, _ = open_run_data(run, network.views, cache, on)
    label_for_masks(dataset, model, settings)
    true_masks = Masks(masks, [one.path for one in dataset.samples])
    assessment = Assessment(segmenter, dataset, true_masks, dataset.rows(on), on, leaked_rows(dataset, on))
    if on == "test" or not run.mask_metrics.exists() or read_json(run.mask_metrics, "mask metrics")["split"] != "test":
        with locked(run.path):
            source = AttentionMaps(network, settings, runtime, segmenter.evidence)
            write_mask_report(run, assessment.metrics, *assessment.illustrations(source, network.views))
    return assessment.metrics
