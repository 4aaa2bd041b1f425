"""The `segment train` command."""

import math
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lookalike.console import note
from lookalike.errors import LookalikeError
from lookalike.evaluation.masks.assessment import Assessment
from lookalike.planning.options import SegmentOptions
from lookalike.segment.attention import AttentionMaps
from lookalike.segment.evidence import fit_evidence
from lookalike.segment.learning import SegmenterTrainer
from lookalike.segment.proxies import BATCH
from lookalike.segment.segmenter import save_segmenter
from lookalike.segment.settings import segment_settings
from lookalike.segment.setup import prepare
from lookalike.storage.atomic import remove
from lookalike.storage.cache import Cache
from lookalike.storage.run_folder import RunFolder, locked

_SECONDS_AFTERWARDS = 20
_MOST_IMAGES_PER_SIDE, _MOST_VALUES_PER_SIDE = 500, 100_000_000


def train_segmenter(
    run: RunFolder,
    masks: Path | None,
    options: SegmentOptions,
    more: Mapping[str, Any] | None = None,
    started: float | None = None,
) -> dict[str, Any]:
    """Store the segmenter in the run, and return its record."""
    started, settings = started or time.monotonic(), segment_settings({**(more or {}), **options.given()})
    run.require_model()
    # Our seeding must not show in the caller's random numbers.
    with locked(run.path), torch.random.fork_rng(devices=[]):
        if run.segmenter.exists() and not options.overwrite:
            raise LookalikeError(f"{run.path} already has a segmenter. Pass --overwrite to replace it.")
        setup = prepare(run, settings, masks, Cache(options.cache_dir), options.device)
        learner, seconds = setup.learner, settings.seconds
        source = AttentionMaps(setup.network, settings, learner.runtime)
        if settings.background_class and settings.spread:
            source.evidence = _evidence(source, learner)
        segmenter = learner.from_maps(source, started + seconds - min(_SECONDS_AFTERWARDS, seconds / 10))
        segmenter.evidence = source.evidence
        remove(run.mask_metrics)
        save_segmenter(segmenter, run.segmenter)
        note(f"The segmenter is in {run.segmenter}")

        rows = np.array(learner.known.rows) if learner.known else setup.dataset.rows("val")
        assessment = Assessment(segmenter, setup.dataset, setup.masks, rows, "val")
        assessment.report(run, source, setup.network.views)
    return segmenter.description.record.model_dump(exclude={"curve"})


def _evidence(source: AttentionMaps, learner: SegmenterTrainer) -> torch.Tensor:
    rows = np.random.default_rng(learner.settings.seed).permutation(learner.train)
    empty = learner.labels[rows] == learner.settings.background_class
    most = min(_MOST_IMAGES_PER_SIDE, _MOST_VALUES_PER_SIDE // source.features([learner.images[rows[0]]]).numel() + 1)

    def features(rows: np.ndarray) -> torch.Tensor:
        batches = np.array_split(rows, math.ceil(len(rows) / BATCH))
        return torch.cat([source.features([learner.images[row] for row in batch]) for batch in batches])

    return fit_evidence(features(rows[~empty][:most]), features(rows[empty][:most]))
