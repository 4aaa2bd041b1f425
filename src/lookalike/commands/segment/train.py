"""The `segment train` command."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from lookalike.console import note
from lookalike.data.checks.leaks import leaked_rows
from lookalike.errors import LookalikeError
from lookalike.evaluation.masks.assessment import Assessment
from lookalike.planning.options import SegmentOptions, refuse_resume_with_overwrite
from lookalike.report.masks.page import write_mask_report
from lookalike.segment.job import finished_segmenter, train_unet
from lookalike.segment.segmenter import save_segmenter
from lookalike.storage.atomic import remove
from lookalike.storage.run_folder import RunFolder, locked
from lookalike.storage.versions import read_json


def train_segmenter(
    run: RunFolder,
    masks: Path | None,
    options: SegmentOptions,
    more: Mapping[str, Any] | None = None,
    started: float | None = None,
    resume: bool = False,
) -> dict[str, Any]:
    """Store the segmenter in the run, and return its record with any warnings about its masks."""
    started, overrides = started or time.monotonic(), {**(more or {}), **options.given()}
    refuse_resume_with_overwrite(resume, options.overwrite, "a training")
    run.require_model()
    if not run.read_manifest().history:
        raise LookalikeError(f"Masks are learned from a run that was trained on labels, and {run.path} was not.")
    with locked(run.path):
        if resume and (finished := finished_segmenter(run, overrides)):
            stored = read_json(run.mask_metrics, "mask metrics") if run.mask_metrics.exists() else {"warnings": []}
            return finished.description.record.model_dump(exclude={"curve"}) | {"warnings": stored["warnings"]}
        trained = train_unet(run, masks, overrides, options, resume, started)
        remove(run.mask_metrics)
        save_segmenter(trained.segmenter, run.segmenter)
        note(f"The segmenter is in {run.segmenter}")

        setup, seen = trained.setup, trained.setup.trainer.true_masks
        rows = np.array(seen.rows) if seen else setup.dataset.rows("val")
        assessment = Assessment(
            trained.segmenter, setup.dataset, setup.masks, rows, "val", leaked_rows(setup.dataset, "val")
        )
        write_mask_report(run, assessment.metrics, *assessment.illustrations(trained.source, setup.network.views))
        remove(run.segmenter_checkpoint)
    return assessment.metrics["training"] | {"warnings": assessment.metrics["warnings"]}
