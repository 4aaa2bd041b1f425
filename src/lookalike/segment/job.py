"""Prepare the training of a run's segmenter, and run it from the start or from a checkpoint."""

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
from lookalike.segment.prediction import Record
from lookalike.segment.proxies import BATCH, GroundTruth, read_masks
from lookalike.segment.segmenter import Segmenter, open_segmenter
from lookalike.segment.simple import SimpleRules, best_rules
from lookalike.segment.trainer import Proxies, SegmenterTrainer
from lookalike.settings import Table, parse_settings, updated
from lookalike.storage.atomic import remove_unfinished
from lookalike.storage.cache import Cache
from lookalike.storage.run_folder import RunFolder, cache_of
from lookalike.training.checkpoint import Checkpoints, read_checkpoint, write_checkpoint

_MOST_VALIDATION_MASKS = 400

# These limits apply separately to the images with an object and to the images of the background class.
_MOST_EVIDENCE_IMAGES, _MOST_EVIDENCE_VALUES = 500, 100_000_000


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
        """The views of the image cache that the model and the U-Net share, at the larger of their image sizes."""
        return max(self.network.views, Views(self.views), key=lambda views: views.reduced_side)


@dataclass(frozen=True)
class SegmenterSetup:
    """The model, data, true masks and trainer that a segmenter's training needs."""

    network: Network
    dataset: Dataset
    masks: Masks | None
    trainer: SegmenterTrainer

    def fingerprint(self) -> str:
        """Return a hash that changes whenever the model, the images or the validation masks change."""
        masks = self.trainer.true_masks
        inputs = TorchEncoder(self.network).identity, self.trainer.images.digests, masks and masks.rows
        return hashlib.sha256(
            repr(inputs).encode() + np.packbits(masks.truths if masks else False).tobytes()
        ).hexdigest()


def label_for_masks(dataset: Dataset, model: Description, settings: SegmentSettings) -> None:
    """Relabel the data set in place for the segmenter, which knows only one finding of a model of several findings."""
    label_for_segmenter(dataset, model.label_kind, settings.background_class)


def prepare(
    run: RunFolder, request: SegmentSettings, masks: Path | None, cache: Cache, device: str | None
) -> SegmenterSetup:
    """Set up a segmenter's training on the data that the run was trained on. `masks` is the folder of true masks."""
    plan = plan_segmenter(run, request, device)
    dataset, images = open_run_data(run, plan.cached_views, cache, "val" if masks else "train")
    return set_up(plan, dataset, images, Masks(masks, [case.path for case in dataset.cases]) if masks else None)


def plan_segmenter(run: RunFolder, request: SegmentSettings, device: str | None) -> SegmenterPlan:
    runtime = choose_runtime(device)
    network = load_network(run.model).to(runtime.device)
    if network.description.cases.whole:
        raise LookalikeError(
            "A segmenter needs a label for each single image, but this run was trained on cases of many images, "
            "such as volumes, with one label for each case. Train a new run with --case none, on data in which each "
            "image has a label, and make the segmenter from that run."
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


@dataclass(frozen=True)
class Trained:
    segmenter: Segmenter
    setup: SegmenterSetup
    source: AttentionMaps


def finished_segmenter(run: RunFolder, overrides: Table) -> Segmenter | None:
    """Return the run's segmenter if its training has finished, or None if it has none or a training is unfinished."""
    if run.segmenter_checkpoint.exists() or not run.segmenter.exists():
        return None
    segmenter = open_segmenter(run, "cpu")
    # The encoder and the background class are not compared, since they may be stored in another spelling than the user
    # gave.
    repeated = segment_settings(overrides).model_dump(
        mode="json", include=set(overrides) - {"encoder", "background_class"}
    )
    refuse_other_settings(repeated, {}, segmenter.description.settings.model_dump(mode="json"), run.segmenter)
    note(f"{run.segmenter} is already trained.")
    return segmenter


def train_unet(
    run: RunFolder, masks: Path | None, overrides: Table, options: JobOptions, resume: bool, started: float
) -> Trained:
    """Train the run's segmenter, or resume its training, and return it without saving it.

    The caller must hold the run's lock, and removes the checkpoint after saving the segmenter.
    """
    if run.segmenter.exists() and not (options.get("overwrite") or resume):
        raise LookalikeError(f"{run.path} already has a segmenter. Pass --overwrite to replace it.")
    remove_unfinished(run.path)
    request = segment_settings(overrides)
    checkpoint: dict[str, Any] = {"asked": request.model_dump(mode="json"), "seconds": 0}
    if resume and run.segmenter_checkpoint.exists():
        checkpoint = read_checkpoint(run.segmenter_checkpoint)
        repeated = request.model_dump(mode="json", include=set(overrides))
        refuse_other_settings(repeated, checkpoint["asked"], checkpoint["settings"], run.segmenter)
        request, started = parse_settings(SegmentSettings, checkpoint["settings"]), started - checkpoint["seconds"]
        masks = masks or (Path(checkpoint["masks"]) if checkpoint["masks"] else None)

    setup = prepare(run, request, masks, cache_of(run, options.get("cache_dir")), options.get("device"))
    trainer, deadline, fingerprint = setup.trainer, started + seconds_for_training(request), setup.fingerprint()
    if checkpoint.setdefault("fingerprint", fingerprint) != fingerprint:
        raise LookalikeError(
            f"The model, images or masks have changed since {run.segmenter} began training, so it cannot be "
            "resumed. Start again with --overwrite."
        )
    checkpoint |= {"settings": trainer.settings.model_dump(mode="json"), "masks": masks and str(absolute(masks))}
    if "maps" not in checkpoint:
        # Computing the maps takes minutes. Write a checkpoint first, so that --resume after an interruption continues
        # this training and not an earlier one.
        write_checkpoint(run.segmenter_checkpoint, checkpoint)
        checkpoint |= _make_proxies(setup, deadline)
    state = checkpoint.pop("trainer", None)
    proxies = Proxies(checkpoint["rows"], checkpoint["maps"], parse_settings(Record, checkpoint["record"]))
    segmenter = trainer.from_proxies(
        proxies, deadline, Checkpoints(run.segmenter_checkpoint, started, checkpoint), state
    )
    segmenter.evidence = checkpoint["evidence"]
    return Trained(
        segmenter, setup, AttentionMaps(setup.network, trainer.settings, trainer.runtime, checkpoint["evidence"])
    )


def _make_proxies(setup: SegmenterSetup, deadline: float) -> dict[str, Any]:
    """Compute the attention maps that become proxy masks, and their threshold, as entries for the checkpoint.

    They are stored because the number of maps depends on the clock, so a resumed training could not recreate them.
    """
    trainer, settings = setup.trainer, setup.trainer.settings
    source = AttentionMaps(setup.network, settings, trainer.runtime)
    if settings.background_class and settings.spread:
        source.evidence = _fit_background_evidence(source, trainer)
    proxies = trainer.proxies(source, deadline)
    return {
        "evidence": source.evidence,
        "rows": proxies.rows,
        "maps": proxies.maps,
        "record": proxies.record.model_dump(mode="json"),
    }


def _fit_background_evidence(source: AttentionMaps, trainer: SegmenterTrainer) -> torch.Tensor:
    """Fit the score that tells objects from the background class, on a random sample of the training images."""
    rows = np.random.default_rng(trainer.settings.seed).permutation(trainer.train)
    empty = trainer.labels[rows] == trainer.settings.background_class
    values = source.positions([trainer.images[rows[0]]])[1].numel()
    most = min(_MOST_EVIDENCE_IMAGES, _MOST_EVIDENCE_VALUES // values + 1)
    rows = np.concatenate([rows[~empty][:most], rows[empty][:most]])
    batches = ([trainer.images[row] for row in batch] for batch in np.array_split(rows, math.ceil(len(rows) / BATCH)))
    attention, features = map(torch.cat, zip(*map(source.positions, batches), strict=True))
    has_object = trainer.labels[rows] != trainer.settings.background_class
    return fit_evidence(features, attention, torch.as_tensor(has_object, device=features.device))
