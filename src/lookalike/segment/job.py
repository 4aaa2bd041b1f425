"""Training a run's segmenter, begun anew or resumed from its checkpoint."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lookalike.console import note
from lookalike.data.images.files import absolute
from lookalike.errors import LookalikeError
from lookalike.planning.options import JobOptions
from lookalike.planning.request import refuse_other_settings
from lookalike.planning.rules.segmenter import seconds_for_training
from lookalike.planning.segmenter import SegmentSettings, segment_settings
from lookalike.segment.attention import AttentionMaps
from lookalike.segment.evidence import fit_evidence
from lookalike.segment.proxies import BATCH
from lookalike.segment.segmenter import Record, Segmenter, open_segmenter
from lookalike.segment.setup import SegmenterSetup, prepare
from lookalike.segment.trainer import Proxies, SegmenterTrainer
from lookalike.settings import Table, parse_settings
from lookalike.storage.atomic import remove_unfinished
from lookalike.storage.run_caches import cache_of
from lookalike.storage.run_folder import RunFolder
from lookalike.training.checkpoint import Checkpoints, read_checkpoint, write_checkpoint

_MOST_IMAGES_PER_SIDE, _MOST_VALUES_PER_SIDE = 500, 100_000_000


@dataclass(frozen=True)
class Trained:
    segmenter: Segmenter
    setup: SegmenterSetup
    source: AttentionMaps


def finished_segmenter(run: RunFolder, overrides: Table) -> Segmenter | None:
    """The run's own, if nothing is left to resume."""
    if run.segmenter_checkpoint.exists() or not run.segmenter.exists():
        return None
    segmenter = open_segmenter(run, "cpu")
    # These two are stored in another spelling than they may have been given in.
    repeated = segment_settings(overrides).model_dump(
        mode="json", include=set(overrides) - {"encoder", "background_class"}
    )
    refuse_other_settings(repeated, {}, segmenter.description.settings.model_dump(mode="json"), run.segmenter)
    note(f"{run.segmenter} is already trained.")
    return segmenter


def train_unet(
    run: RunFolder, masks: Path | None, overrides: Table, options: JobOptions, resume: bool, started: float
) -> Trained:
    """The caller holds the run's lock, and removes the checkpoint when it has stored the result."""
    if run.segmenter.exists() and not (options.get("overwrite") or resume):
        raise LookalikeError(f"{run.path} already has a segmenter. Pass --overwrite to replace it.")
    remove_unfinished(run.path)
    request = segment_settings(overrides)
    facts: dict[str, Any] = {"asked": request.model_dump(mode="json"), "seconds": 0}
    if resume and run.segmenter_checkpoint.exists():
        facts = read_checkpoint(run.segmenter_checkpoint)
        repeated = request.model_dump(mode="json", include=set(overrides))
        refuse_other_settings(repeated, facts["asked"], facts["settings"], run.segmenter)
        request, started = parse_settings(SegmentSettings, facts["settings"]), started - facts["seconds"]
        masks = masks or (Path(facts["masks"]) if facts["masks"] else None)

    setup = prepare(run, request, masks, cache_of(run, options.get("cache_dir")), options.get("device"))
    trainer, deadline, fingerprint = setup.trainer, started + seconds_for_training(request), setup.fingerprint()
    if facts.setdefault("fingerprint", fingerprint) != fingerprint:
        raise LookalikeError(
            f"The model, images or masks have changed since {run.segmenter} began. Start anew with --overwrite."
        )
    facts |= {"settings": trainer.settings.model_dump(mode="json"), "masks": masks and str(absolute(masks))}
    if "maps" not in facts:
        # The maps take minutes, and from here --resume must mean this training and no earlier one.
        write_checkpoint(run.segmenter_checkpoint, facts)
        facts |= _before_the_first_step(setup, deadline)
    state = facts.pop("trainer", None)
    proxies = Proxies(facts["rows"], facts["maps"], parse_settings(Record, facts["record"]))
    segmenter = trainer.from_proxies(proxies, deadline, Checkpoints(run.segmenter_checkpoint, started, facts), state)
    segmenter.evidence = facts["evidence"]
    return Trained(segmenter, setup, AttentionMaps(setup.network, trainer.settings, trainer.runtime, facts["evidence"]))


def _before_the_first_step(setup: SegmenterSetup, deadline: float) -> dict[str, Any]:
    """A checkpoint keeps it all, since how many maps there are depends on the clock."""
    trainer, settings = setup.trainer, setup.trainer.settings
    source = AttentionMaps(setup.network, settings, trainer.runtime)
    if settings.background_class and settings.spread:
        source.evidence = _evidence(source, trainer)
    proxies = trainer.proxies(source, deadline)
    return {
        "evidence": source.evidence,
        "rows": proxies.rows,
        "maps": proxies.maps,
        "record": proxies.record.model_dump(mode="json"),
    }


def _evidence(source: AttentionMaps, trainer: SegmenterTrainer) -> torch.Tensor:
    rows = np.random.default_rng(trainer.settings.seed).permutation(trainer.train)
    empty = trainer.labels[rows] == trainer.settings.background_class
    values = source.positions([trainer.images[rows[0]]])[1].numel()
    most = min(_MOST_IMAGES_PER_SIDE, _MOST_VALUES_PER_SIDE // values + 1)
    rows = np.concatenate([rows[~empty][:most], rows[empty][:most]])
    batches = ([trainer.images[row] for row in batch] for batch in np.array_split(rows, math.ceil(len(rows) / BATCH)))
    attention, features = map(torch.cat, zip(*map(source.positions, batches), strict=True))
    has_object = trainer.labels[rows] != trainer.settings.background_class
    return fit_evidence(features, attention, torch.as_tensor(has_object, device=features.device))
