"""The work of `segment train`, `segment evaluate` and `segment compare`, which all need the training code."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from lookalike.api.arguments import refuse_options_without, refuse_resume_with_overwrite
from lookalike.api.opening import open_encoder
from lookalike.cache.run_data import open_run_data
from lookalike.cache.survey import survey
from lookalike.config.options import JobOptions, OtherDataOptions, Split, data_settings
from lookalike.config.settings import read_config
from lookalike.console import note, warn
from lookalike.data.dataset import Dataset
from lookalike.data.leaks import leaked_rows
from lookalike.data.reading import read_dataset
from lookalike.errors import LookalikeError, counted, some_of
from lookalike.evaluation.masks import Assessment
from lookalike.evaluation.run_evaluation import OTHER
from lookalike.evaluation.seen_cases import SeenCases, check_split_is_unseen, with_training_cases
from lookalike.inference.model_folder import read_description
from lookalike.io.structures import Structure, parse_structures
from lookalike.metrics.intervals import Metrics
from lookalike.networks.devices import choose_runtime
from lookalike.networks.saving import load_network
from lookalike.report.masks import without_examples, write_mask_comparison, write_mask_report
from lookalike.segment.job import finished_segmenter, label_for_masks, map_source, train_unet
from lookalike.segment.prediction import ensure_segmenter_graph
from lookalike.segment.segmenter import open_segmenter, save_segmenter
from lookalike.segment.truths import GroundTruth
from lookalike.settings import Table
from lookalike.storage.atomic import remove
from lookalike.storage.cache import Cache
from lookalike.storage.mask_log import learned_from, write_learned_from
from lookalike.storage.run_folder import RunFolder, cache_of, locked
from lookalike.storage.versions import read_json


def train_segmenter(
    run: RunFolder,
    masks: Path | None,
    overrides: Table,
    options: JobOptions,
    resume: bool,
    started: float,
    learn_from: Path | None,
) -> dict[str, Any]:
    """Train a segmenter, store it in the run, and return the training's record with any warnings about its masks."""
    refuse_resume_with_overwrite(resume, options.get("overwrite"), "a training")
    run.require_model()
    with locked(run.path):
        if resume and (finished := finished_segmenter(run, overrides)):
            stored = read_json(run.mask_metrics, "mask metrics") if run.mask_metrics.exists() else {"warnings": []}
            return finished.description.record.model_dump(exclude={"curve"}) | {"warnings": stored["warnings"]}
        trained = train_unet(run, masks, learn_from, overrides, options, resume, started)
        setup, trainer, dataset = trained.setup, trained.setup.trainer, trained.setup.dataset
        remove(run.mask_metrics)
        # The record covers both the old and the new segmenter for as long as an interruption could leave either.
        write_learned_from(run, learned_from(run) | (learned := setup.learned_digests))
        save_segmenter(trained.segmenter, run.segmenter)
        write_learned_from(run, learned)
        ensure_segmenter_graph(run)
        note(f"The segmenter is in {run.segmenter}")

        rows = (
            np.array(trainer.true_masks.cases)
            if trainer.true_masks
            else np.setdiff1d(dataset.rows("val"), trainer.drawn.cases)
        )
        rows = rows if len(rows) else trainer.train
        assessment = Assessment(trained.segmenter, dataset, setup.masks, rows, "val", leaked_rows(dataset, "val"))
        source = map_source(setup.network, trained.segmenter, trainer.runtime)
        write_mask_report(run, assessment.metrics, *assessment.illustrations(source, trainer.images))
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
    structures: Sequence[str],
) -> Metrics:
    """Score the segmenter against true masks, and return the metrics.

    Without `data`, this scores a split of the run's own data and adds the result to the run's report. With `data`, it
    scores that data set, apart from the images that the run was trained on. `structures` says which values
    stand for the segmenter's structures in these masks.
    """
    refuse_options_without(data, data_options)
    segmenter, config = open_segmenter(run, device), read_config(run.config)
    if on == "val" and segmenter.description.record.masks_seen:
        warn(
            "The validation masks were used to choose the thresholds and the checkpoint, so these metrics are a "
            "little optimistic."
        )
    model, settings = read_description(run.model)[0], segmenter.description.settings
    wanted, learned = _structures_in_masks(segmenter.description.structures, structures), learned_from(run)
    chosen = bool(structures or settings.structures)
    if data:
        dataset = read_dataset(
            data_settings(data, data_options), labelled=False, like=config.data, cases=segmenter.description.cases
        )
        label_for_masks(dataset, model, settings)
        survey(dataset, config.views.window, cache)
        dataset.check_skipped()
        seen_cases = SeenCases(run, config, dataset)
        rows, left_out = seen_cases.unseen_rows(on)
        left_out += sum(dataset.cases[row].digest in learned for row in rows)
        rows = _without_learned(dataset, rows, learned)
        if others := learned - {case.digest for case in seen_cases.trained}:
            seen_cases.add_trained(others, open_encoder(run.model, device).identity)
        unseen = [replace(dataset.cases[row], split=OTHER) for row in rows]
        combined, near_copies = with_training_cases(dataset, unseen, seen_cases.trained, config, cache)
        kept = {case.path for case in combined.cases if case.split == OTHER}
        rows = np.array([row for row in rows if dataset.cases[row].path in kept], int)
        if not len(rows):
            raise LookalikeError(f"Apart from images that the run trained on, {data} has no images to score.")
        leaked = rows[seen_cases.leaks([dataset.cases[row] for row in rows])]
        leaked = np.union1d(leaked, _in_learned_groups(dataset, rows, learned))
        true_masks = GroundTruth(dataset, masks, segmenter.views, wanted, sequence=settings.sequence, chosen=chosen)
        metrics = Assessment(segmenter, dataset, true_masks, rows, OTHER, leaked).metrics
        return metrics | {"trained_images_left_out": left_out, "near_copies_left_out": near_copies}

    on = on or "test"
    check_split_is_unseen(config, on)
    runtime, network = choose_runtime(device), load_network(run.model)
    dataset, images = open_run_data(run, network.views, cache, on)
    label_for_masks(dataset, model, settings)
    true_masks = GroundTruth(dataset, masks, segmenter.views, wanted, sequence=settings.sequence, chosen=chosen)
    rows, leaked, split = dataset.rows(on), leaked_rows(dataset, on), str(on)
    if not len(rows) and not dataset.classes():
        note("This run has no test split, so the images whose masks were not learned from are scored.")
        if seen := segmenter.description.record.masks_seen:
            warn(f"{counted(seen, 'mask')} chose the thresholds and the checkpoint, so the metrics may be optimistic.")
        rows, split = np.arange(len(dataset)), OTHER
    if not len(rows := _without_learned(dataset, rows, learned)):
        raise LookalikeError(f"The segmenter learned from the masks of all {on} images. Score it on other images.")
    leaked = np.union1d(leaked, _in_learned_groups(dataset, rows, learned))
    assessment = Assessment(segmenter, dataset, true_masks, rows, split, leaked)
    if on == "test" or not run.mask_metrics.exists() or read_json(run.mask_metrics, "mask metrics")["split"] != "test":
        with locked(run.path):
            source = map_source(network, segmenter, runtime)
            write_mask_report(run, assessment.metrics, *assessment.illustrations(source, images))
    return assessment.metrics


def _in_learned_groups(dataset: Dataset, rows: np.ndarray, learned: set[str]) -> np.ndarray:
    """Return the rows that share a group with a case whose mask was learned from."""
    groups = dataset.groups()
    return rows[np.isin(groups[rows], groups[[case.digest in learned for case in dataset.cases]])]


def _without_learned(dataset: Dataset, rows: np.ndarray, learned: set[str]) -> np.ndarray:
    kept = np.array([row for row in rows if dataset.cases[row].digest not in learned], int)
    if len(kept) < len(rows):
        note(f"Leaving out {counted(len(rows) - len(kept), 'case')} whose mask the segmenter learned from.")
    return kept


def _structures_in_masks(known: Sequence[Structure], given: Sequence[str]) -> Sequence[Structure]:
    """Return the segmenter's structures, with the values that the user gave for them in other masks."""
    named = {structure.name.casefold(): structure for structure in parse_structures(given)}
    if len(named) == 1 and len(known) < 2:
        return list(named.values())
    if not named.keys() <= {structure.name.casefold() for structure in known}:
        names = some_of((structure.name for structure in known), 30) or "one foreground without a name"
        raise LookalikeError(f"The segmenter outlines {names}. Give --structures no others.")
    return [named.get(structure.name.casefold(), structure) for structure in known]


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
    scorer = RowScorer(setup, on)
    run_segmenter = open_segmenter(run, options.get("device")) if run.segmenter.exists() else None
    if run_segmenter and run_segmenter.description.structures[1:]:
        run_segmenter = None  # The comparison has one foreground.
    with compare_rows(folder, rows, scorer, run_segmenter, options.get("overwrite", False)) as result:
        result["warnings"] = [*result["alarms"], *run.warnings_for_results(setup.dataset.warnings)]
        for alarm in result["alarms"]:
            warn(alarm)
        write_mask_comparison(result, scorer.examples, out)
    note(f"The comparison is {out / 'comparison.html'}")
    return without_examples(result)
