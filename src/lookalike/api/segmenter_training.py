"""The work of `segment train`, `segment evaluate` and `segment compare`, which all need the training code."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from lookalike.api.arguments import refuse_options_without, refuse_resume_with_overwrite
from lookalike.cache.run_data import open_run_data
from lookalike.cache.survey import survey
from lookalike.config.options import JobOptions, OtherDataOptions, Split, data_settings
from lookalike.config.settings import read_config
from lookalike.console import note, warn
from lookalike.data.leaks import leaked_rows
from lookalike.data.reading import read_dataset
from lookalike.errors import LookalikeError
from lookalike.evaluation.masks import Assessment
from lookalike.evaluation.other_data import (
    check_split_is_unseen,
    leaked_cases,
    trained_cases,
    unseen_rows,
    with_training_cases,
)
from lookalike.evaluation.run_evaluation import OTHER
from lookalike.inference.model_folder import read_description
from lookalike.io.masks import Masks
from lookalike.metrics.intervals import Metrics
from lookalike.networks.devices import choose_runtime
from lookalike.networks.saving import load_network
from lookalike.report.masks import without_examples, write_mask_comparison, write_mask_report
from lookalike.segment.job import finished_segmenter, label_for_masks, train_unet
from lookalike.segment.maps import AttentionMaps
from lookalike.segment.prediction import ensure_segmenter_graph
from lookalike.segment.segmenter import open_segmenter, save_segmenter
from lookalike.settings import Table
from lookalike.storage.atomic import remove
from lookalike.storage.cache import Cache
from lookalike.storage.run_folder import RunFolder, cache_of, locked
from lookalike.storage.versions import read_json


def train_segmenter(
    run: RunFolder, masks: Path | None, overrides: Table, options: JobOptions, resume: bool, started: float
) -> dict[str, Any]:
    """Train a segmenter, store it in the run, and return the training's record with any warnings about its masks."""
    refuse_resume_with_overwrite(resume, options.get("overwrite"), "a training")
    run.require_model()
    if not run.read_manifest().history:
        raise LookalikeError(
            f"A segmenter needs a run that was trained on labels, but {run.path} was not. Train a run on labelled "
            "images first."
        )
    with locked(run.path):
        if resume and (finished := finished_segmenter(run, overrides)):
            stored = read_json(run.mask_metrics, "mask metrics") if run.mask_metrics.exists() else {"warnings": []}
            return finished.description.record.model_dump(exclude={"curve"}) | {"warnings": stored["warnings"]}
        trained = train_unet(run, masks, overrides, options, resume, started)
        remove(run.mask_metrics)
        save_segmenter(trained.segmenter, run.segmenter)
        ensure_segmenter_graph(run)
        note(f"The segmenter is in {run.segmenter}")

        setup, true_masks = trained.setup, trained.setup.trainer.true_masks
        rows = np.array(true_masks.rows) if true_masks else setup.dataset.rows("val")
        assessment = Assessment(
            trained.segmenter, setup.dataset, setup.masks, rows, "val", leaked_rows(setup.dataset, "val")
        )
        write_mask_report(run, assessment.metrics, *assessment.illustrations(trained.source, setup.network.views))
        remove(run.segmenter_checkpoint)
    return assessment.metrics["training"] | {"warnings": assessment.metrics["warnings"]}


def evaluate_masks(
    run: RunFolder,
    masks: Path,
    data: Path | None,
    data_options: OtherDataOptions,
    on: Split | None,
    cache: Cache,
    device: str | None,
) -> Metrics:
    """Score the segmenter against true masks, and return the metrics.

    Without `data`, this scores a split of the run's own data and adds the result to the run's report. With `data`, it
    scores that data set, apart from the images that the run was trained on.
    """
    refuse_options_without(data, data_options)
    segmenter, config = open_segmenter(run, device), read_config(run.config)
    if on == "val" and segmenter.description.record.masks_seen:
        warn(
            "The validation masks were used to choose the thresholds and the checkpoint, so these metrics are a "
            "little optimistic."
        )
    model, settings = read_description(run.model)[0], segmenter.description.settings
    if data:
        dataset = read_dataset(data_settings(data, data_options), labelled=False, like=config.data)
        label_for_masks(dataset, model, settings)
        survey(dataset, config.views.window, cache)
        dataset.check_skipped()
        rows, left_out = unseen_rows(run, config, dataset, on)
        trained = trained_cases(run, config, dataset)
        unseen = [replace(dataset.cases[row], split=OTHER) for row in rows]
        combined, near_copies = with_training_cases(dataset, unseen, trained, config, cache)
        kept = {case.path for case in combined.cases if case.split == OTHER}
        rows = np.array([row for row in rows if dataset.cases[row].path in kept], int)
        if not len(rows):
            raise LookalikeError(f"Apart from images that the run trained on, {data} has no images to score.")
        leaked = rows[leaked_cases(run, [dataset.cases[row] for row in rows], trained, dataset)]
        true_masks = Masks(masks, [case.path for case in dataset.cases])
        metrics = Assessment(segmenter, dataset, true_masks, rows, OTHER, leaked).metrics
        return metrics | {"trained_images_left_out": left_out, "near_copies_left_out": near_copies}

    on = on or "test"
    check_split_is_unseen(config, on)
    runtime, network = choose_runtime(device), load_network(run.model)
    dataset, _ = open_run_data(run, network.views, cache, on)
    label_for_masks(dataset, model, settings)
    true_masks = Masks(masks, [case.path for case in dataset.cases])
    assessment = Assessment(segmenter, dataset, true_masks, dataset.rows(on), on, leaked_rows(dataset, on))
    if on == "test" or not run.mask_metrics.exists() or read_json(run.mask_metrics, "mask metrics")["split"] != "test":
        with locked(run.path):
            source = AttentionMaps(network, settings, runtime, segmenter.evidence)
            write_mask_report(run, assessment.metrics, *assessment.illustrations(source, network.views))
    return assessment.metrics


def compare_masks(
    run: RunFolder,
    masks: Path,
    out: Path | None,
    sources: Sequence[str],
    classifiers: Sequence[str],
    overrides: Table,
    options: JobOptions,
    on: Split,
    data: Path | None,
    data_options: OtherDataOptions,
) -> Metrics:
    """Compare the sources of proxy masks, write the comparison, and return its results.

    With `data`, the true `masks` belong to that data set and not to the run's images.
    """
    # These are imported late, since only this command needs the papers' baselines, and `api.training` imports this
    # module through `Model`.
    from lookalike.api.training import train_run
    from lookalike.papers.mask_baselines import DEFAULT_CLASSIFIER, comparison_settings, prepare_comparison
    from lookalike.papers.mask_comparison import (
        RowScorer,
        checked_sources,
        compare_rows,
        mask_comparison_folder,
        rows_of,
        with_other_masks,
    )

    run.require_model()
    refuse_options_without(data, data_options)
    config, out = read_config(run.config), out or run.mask_comparison
    if not data:
        check_split_is_unseen(config, on)
    if config.data.unseen_classes:
        raise LookalikeError(
            "This run's test classes were not trained on, so a classifier has no maps for them. Compare on a run "
            "that was trained without --unseen-classes."
        )
    folder, request = mask_comparison_folder(out), comparison_settings(overrides)
    folder.check()
    sources = checked_sources(sources)

    cache = cache_of(run, options.get("cache_dir"))
    combined_data = with_other_masks(run, config, data, data_options, cache) if data else None
    setup = prepare_comparison(run, request, masks, cache, options.get("device"), combined_data)
    rows = rows_of(sources, list(classifiers) or [DEFAULT_CLASSIFIER], run, setup, out, options, train_run)
    scorer, run_segmenter = (
        RowScorer(setup, on),
        open_segmenter(run, options.get("device")) if run.segmenter.exists() else None,
    )
    with compare_rows(folder, rows, scorer, run_segmenter, options.get("overwrite", False)) as result:
        result["warnings"] = [*result["alarms"], *run.warnings_for_results(setup.dataset.warnings)]
        for alarm in result["alarms"]:
            warn(alarm)
        write_mask_comparison(result, scorer.examples, out)
    note(f"The comparison is {out / 'comparison.html'}")
    return without_examples(result)
