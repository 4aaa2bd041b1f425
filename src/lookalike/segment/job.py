"""Preparing and running the training of a run's segmenter."""

import hashlib
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lookalike.cache.images import ImageCache
from lookalike.cache.run_data import open_run_data
from lookalike.config.options import JobOptions
from lookalike.config.request import refuse_other_settings
from lookalike.config.segmenter import (
    SegmentSettings,
    find_encoder,
    resolve_segmenter,
    seconds_for_training,
    segment_settings,
)
from lookalike.console import note
from lookalike.data.dataset import Dataset
from lookalike.data.reading import label_for_segmenter
from lookalike.data.views import Views, ViewSettings
from lookalike.errors import LookalikeError
from lookalike.inference.description import Description
from lookalike.io.files import absolute
from lookalike.io.masks import Masks
from lookalike.networks.backbones.sources import Source
from lookalike.networks.devices import Runtime, choose_runtime
from lookalike.networks.encoder import TorchEncoder
from lookalike.networks.network import Network
from lookalike.networks.saving import load_network
from lookalike.segment.maps import AttentionMaps, fit_evidence
from lookalike.segment.proxies import BATCH, GroundTruth, read_masks
from lookalike.segment.segmenter import Record, Segmenter, open_segmenter
from lookalike.segment.simple import SimpleRules, best_rules
from lookalike.segment.trainer import Proxies, SegmenterTrainer
from lookalike.settings import Table, parse_settings, updated
from lookalike.storage.atomic import remove_unfinished
from lookalike.storage.cache import Cache
from lookalike.storage.run_folder import RunFolder, cache_of
from lookalike.training.checkpoint import Checkpoints, read_checkpoint, write_checkpoint

# --- All that a segmenter's training needs.

_MOST_VALIDATION_MASKS = 400


@dataclass(frozen=True)
class SegmenterPlan:
    """The run's model and the segmenter's resolved settings, which are known before any image is read."""

    network: Network
    settings: SegmentSettings
    views: ViewSettings
    encoder: Source | None
    runtime: Runtime

    @property
    def cached_views(self) -> Views:
        """The model and the U-Net share one image cache, which has the larger of their two sizes."""
        return max(self.network.views, Views(self.views), key=lambda views: views.reduced_side)


@dataclass(frozen=True)
class SegmenterSetup:
    network: Network
    dataset: Dataset
    masks: Masks | None
    trainer: SegmenterTrainer

    def fingerprint(self) -> str:
        """Equal while the model, the images and the validation masks stay the same."""
        masks = self.trainer.true_masks
        facts = TorchEncoder(self.network).identity, self.trainer.images.digests, masks and masks.rows
        return hashlib.sha256(
            repr(facts).encode() + np.packbits(masks.truths if masks else False).tobytes()
        ).hexdigest()


def label_for_masks(dataset: Dataset, model: Description, settings: SegmentSettings) -> None:
    """Of several findings, a segmenter knows only its own."""
    label_for_segmenter(dataset, model.label_kind, settings.background_class)


def prepare(
    run: RunFolder, request: SegmentSettings, masks: Path | None, cache: Cache, device: str | None
) -> SegmenterSetup:
    """Set up a training on the run's own data. `masks` is the folder with their true masks."""
    plan = plan_segmenter(run, request, device)
    dataset, images = open_run_data(run, plan.cached_views, cache, "val" if masks else "train")
    return set_up(plan, dataset, images, Masks(masks, [case.path for case in dataset.cases]) if masks else None)


def plan_segmenter(run: RunFolder, request: SegmentSettings, device: str | None) -> SegmenterPlan:
    runtime = choose_runtime(device)
    network = load_network(run.model).to(runtime.device)
    if network.description.cases.whole:
        raise LookalikeError(
            "A segmenter learns from the labels of single images, but this run learned cases of many images. "
            "Train a run without --case, on data in which each image has a label."
        )
    settings = resolve_segmenter(request, network.description, runtime)
    views = updated(network.description.views, image_size=settings.image_size, evaluation="whole")
    return SegmenterPlan(network, settings, views, find_encoder(settings), runtime)


def set_up(plan: SegmenterPlan, dataset: Dataset, images: ImageCache, masks: Masks | None) -> SegmenterSetup:
    """Read the true masks of the validation images, and build the trainer."""
    settings, encoder = plan.settings, plan.encoder
    assert settings.image_size
    label_for_masks(dataset, plan.network.description, settings)
    true_masks, rules = None, SimpleRules()
    if masks:
        truths = GroundTruth(dataset, masks, images.views)
        true_masks = read_masks(truths, dataset.rows("val"), settings.image_size, "validation", _MOST_VALIDATION_MASKS)
        pairs = [(row, truth) for row, truth in zip(true_masks.rows, true_masks.truths, strict=True) if truth.any()]
        if not pairs:
            raise LookalikeError(f"All masks of the validation images in {masks.folder} are empty. Check --masks.")
        frames = [images[row].resize(settings.image_size[::-1]) for row, _ in pairs]
        rules = best_rules(frames, [truth for _, truth in pairs])
    trainer = SegmenterTrainer(
        settings=settings,
        views=plan.views,
        encoder=encoder.architecture if encoder else None,
        encoder_weights=encoder.weights if encoder else None,
        images=images,
        labels=dataset.labels(),
        train=np.intersect1d(dataset.rows("train"), np.flatnonzero(dataset.labels() != "")),
        true_masks=true_masks,
        simple_rules=rules,
        runtime=plan.runtime,
    )
    return SegmenterSetup(plan.network, dataset, masks, trainer)


# --- Training a run's segmenter, begun anew or resumed from its checkpoint.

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
