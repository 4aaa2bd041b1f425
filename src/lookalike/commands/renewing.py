"""Renewing a run's earlier pages, once it hides names or has full names for its classes."""

from dataclasses import replace
from pathlib import Path

from lookalike.console import muted, note
from lookalike.data.checks.inspection import inspect_dataset
from lookalike.data.class_names import ClassNames
from lookalike.data.dataset import Dataset
from lookalike.evaluation.run_evaluation import Evaluation
from lookalike.report.inspection.page import write_inspection
from lookalike.storage.atomic import remove
from lookalike.storage.cache import Cache
from lookalike.storage.run_folder import RunFolder
from lookalike.storage.versions import read_json


def hide_earlier_names(run: RunFolder, evaluation: Evaluation, cache: Cache) -> None:
    """Once, and for good. The caller holds the run's lock, and then writes the report and the card anew."""
    manifest = run.read_manifest()
    if manifest.hide_names and not manifest.partly_hidden:
        return
    for output in (run.report, run.card, run.predictions, run.audit, run.inspection_findings):
        remove(output)
    renew_inspection(run, evaluation, cache, hide_names=True)
    _clear_mask_comparison(run.mask_comparison)
    # Last, so that the same command goes on after a kill.
    run.update_manifest(hide_names=True, partly_hidden=False)
    note(f"From now on, the pages of {run.path} hide names.")


def renew_inspection(run: RunFolder, evaluation: Evaluation, cache: Cache, hide_names: bool) -> None:
    if run.inspection.exists():
        with muted():
            dataset = Dataset(list(evaluation.dataset.samples), kind=evaluation.dataset.kind)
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
