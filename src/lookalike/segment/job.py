"""Prepare the training of a run's segmenter, and run it from the start or from a checkpoint."""

import hashlib
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lookalike.cache.images import ImageCache, decode_dataset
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
from lookalike.console import note, warn
from lookalike.data.cases import CaseKind
from lookalike.data.dataset import Case, Dataset
from lookalike.data.reading import label_for_segmenter
from lookalike.data.views import Views, ViewSettings
from lookalike.errors import LookalikeError, counted
from lookalike.inference.description import Description
from lookalike.io.files import absolute
from lookalike.io.structures import parse_structures
from lookalike.networks.backbones.sources import Source
from lookalike.networks.detectors import fit_detectors
from lookalike.networks.devices import Runtime, choose_runtime
from lookalike.networks.encoder import TorchEncoder
from lookalike.networks.network import Network
from lookalike.networks.saving import load_network
from lookalike.segment.accepted import RunMasks
from lookalike.segment.drawings import Drawings, add_gallery_cases, read_drawings
from lookalike.segment.maps import AttentionMaps
from lookalike.segment.prediction import Record
from lookalike.segment.probe import FittedProbe, ProbeMaps, fit_probe, fit_probe_to_attention
from lookalike.segment.proxies import MapSource, maps_until
from lookalike.segment.sam import require_sam
from lookalike.segment.segmenter import EVIDENCE, PROBE, Segmenter, open_segmenter
from lookalike.segment.simple import SimpleRules, best_rules
from lookalike.segment.trainer import Proxies, SegmenterTrainer
from lookalike.segment.truths import GroundTruth, TrueMasks, sample_of_masks
from lookalike.settings import Table, parse_settings, updated
from lookalike.storage.atomic import remove_unfinished
from lookalike.storage.cache import Cache
from lookalike.storage.mask_log import learned_from
from lookalike.storage.run_folder import RunFolder, cache_of
from lookalike.training.checkpoint import Checkpoints, read_checkpoint, write_checkpoint

_MOST_VALIDATION_MASKS, _MOST_VALIDATION_SLICES = 400, 800
# From this many drawn images on, the U-Net learns more from them alone than the probe's proxy masks could add.
_ENOUGH_DRAWN_IMAGES = 300

# These limits apply separately to the images with an object and to the images of the background class.
_MOST_EVIDENCE_IMAGES, _MOST_EVIDENCE_VALUES = 500, 100_000_000
_EVIDENCE_SLICES = 12
# The probe learns from this many attention maps, or from as many as this share of the time allows.
_MOST_ROUGH_MASKS, _SHARE_FOR_ROUGH_MASKS = 96, 0.04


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
    masks: GroundTruth | None
    """The source of the masks that choose the thresholds and the checkpoint."""
    trainer: SegmenterTrainer

    @property
    def learned_digests(self) -> set[str]:
        """The digests of the cases whose true masks the segmenter learns from."""
        return {self.dataset.cases[row].digest for row in self.trainer.drawn.cases}

    @property
    def validation_digests(self) -> set[str]:
        return {self.dataset.cases[row].digest for row in (self.trainer.true_masks or TrueMasks()).cases}

    def fingerprint(self) -> str:
        """Return a hash that changes whenever the model, the images, the validation masks or the drawings change."""
        masks, drawn = self.trainer.true_masks, self.trainer.drawn
        inputs = TorchEncoder(self.network).identity, self.trainer.images.digests, masks and masks.rows
        digest = hashlib.sha256(repr(inputs).encode())
        for bits in masks.bits() if masks else [b"\0"]:
            digest.update(bits)
        for place, number in enumerate(drawn.numbers):
            digest.update(repr(number).encode() + np.packbits(drawn.truth(place)).tobytes())
        return digest.hexdigest()


def label_for_masks(dataset: Dataset, model: Description, settings: SegmentSettings) -> None:
    """Relabel the data set in place for the segmenter, which knows only one finding of a model of several findings."""
    label_for_segmenter(dataset, model.label_kind, settings.background_class)


def prepare(
    run: RunFolder,
    request: SegmentSettings,
    masks: Path | None,
    cache: Cache,
    device: str | None,
    drawings: Drawings | None = None,
) -> SegmenterSetup:
    """Set up a segmenter's training on the data that the run was trained on. `masks` is the folder of true masks."""
    plan = plan_segmenter(run, request, device)
    dataset, images = open_run_data(run, plan.cached_views, cache, "val" if masks else "train")
    if drawings and add_gallery_cases(run, dataset, TorchEncoder(plan.network).identity, drawings, plan.cached_views):
        images = decode_dataset(dataset, plan.cached_views, cache)
    return set_up(plan, dataset, images, masks, drawings=drawings)


def plan_segmenter(run: RunFolder, request: SegmentSettings, device: str | None) -> SegmenterPlan:
    runtime = choose_runtime(device)
    network = load_network(run.model).to(runtime.device)
    settings = resolve_segmenter(request, network.description, runtime)
    if settings.sharpen:
        require_sam()
    views = updated(network.description.views, image_size=settings.image_size, evaluation="whole")
    return SegmenterPlan(network, settings, views, find_encoder(settings), runtime)


def set_up(
    plan: SegmenterPlan,
    dataset: Dataset,
    images: ImageCache,
    masks: Path | None,
    among: list[Case] | None = None,
    drawings: Drawings | None = None,
) -> SegmenterSetup:
    """Read the drawn masks and the validation masks, and build the trainer. `masks` belong to the cases `among`."""
    settings, encoder, model = plan.settings, plan.encoder, plan.network.description
    size = settings.image_size
    assert size
    label_for_masks(dataset, model, settings)
    structures, drawn, validation, truths = parse_structures(settings.structures), TrueMasks(), None, None
    train = np.intersect1d(dataset.rows("train"), np.flatnonzero(dataset.labels() != ""))
    if drawings:
        read = read_drawings(drawings, dataset, images, settings, holds_out=not masks)
        structures, drawn, train = list(read.truths.structures or ()), read.learned, read.undrawn
        settings = updated(settings, background_class=settings.background_class or read.background_class)
        validation, truths = (read.held_out, read.truths) if read.held_out else (None, None)
    elif structures[1:]:
        raise LookalikeError("Class labels alone give one foreground. To learn several structures, pass --learn-from.")
    if masks:
        chosen = bool(settings.structures)
        truths = GroundTruth(
            dataset, masks, images.views, structures, sequence=settings.sequence, among=among, chosen=chosen
        )
        most = _MOST_VALIDATION_MASKS // (10 if images.has_cases else 1)
        validation = sample_of_masks(truths, dataset.rows("val"), images, size, "validation", most)
        if not validation.present.any():
            raise LookalikeError(f"All masks of the validation images in {masks} are empty. Check --masks.")
    if validation:
        validation = validation.thinned(max(1, _MOST_VALIDATION_SLICES // len(validation.cases)))
    trainer = SegmenterTrainer(
        settings=settings,
        views=plan.views,
        encoder=encoder.architecture if encoder else None,
        encoder_weights=encoder.weights if encoder else None,
        images=images,
        labels=dataset.labels(),
        train=train,
        true_masks=validation,
        simple_rules=_tuned_rules(validation or drawn, images, size),
        runtime=plan.runtime,
        drawn=drawn,
        structures=tuple(structures),
        cases=model.cases if model.cases.whole else CaseKind(),
        held_out=np.setdiff1d(dataset.rows("val"), np.array(drawn.cases, int)),
    )
    return SegmenterSetup(plan.network, dataset, truths, trainer)


def _tuned_rules(masks: TrueMasks, images: ImageCache, size: tuple[int, int]) -> SimpleRules:
    shown = masks.at(np.flatnonzero(masks.present.any(axis=1))[:_MOST_VALIDATION_MASKS])
    frames = [images.image(number).resize(size[::-1]) for number in shown.numbers]
    return (
        best_rules(frames, [shown.truth(place).max(axis=0) for place in range(len(shown))]) if shown else SimpleRules()
    )


def map_source(network: Network, segmenter: Segmenter, runtime: Runtime) -> MapSource | None:
    """Return the source of the maps that became a segmenter's proxy masks, or None if it learned without maps."""
    settings, record = segmenter.description.settings, segmenter.description.record
    attention = AttentionMaps(network, settings, runtime, segmenter.map_weights.get(EVIDENCE))
    if record.probe:
        return ProbeMaps(attention, segmenter.map_weights[PROBE], record.probe)
    return None if record.masks_learned_from else attention


@dataclass(frozen=True)
class Trained:
    segmenter: Segmenter
    setup: SegmenterSetup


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
    run: RunFolder,
    masks: Path | None,
    learn_from: Path | None,
    overrides: Table,
    options: JobOptions,
    resume: bool,
    started: float,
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
        learn_from = learn_from or (Path(checkpoint["learn_from"]) if checkpoint.get("learn_from") else None)

    run_masks = RunMasks(run, None)
    accepted = run_masks.all_accepted() if request.accepted else {}
    structures = run_masks.latest_structures() if accepted else ()
    drawings = Drawings(learn_from, accepted, structures) if learn_from or accepted else None
    if not drawings and not run.read_manifest().history:
        raise LookalikeError(
            f"Without drawn masks, a segmenter needs a run that was trained on labels, but {run.path} was not. Pass "
            "--learn-from with a folder of a few masks, draw some with `lookalike serve --edit`, or train a run on "
            "labelled images first."
        )
    setup = prepare(run, request, masks, cache_of(run, options.get("cache_dir")), options.get("device"), drawings)
    trainer, deadline, fingerprint = setup.trainer, started + seconds_for_training(request), setup.fingerprint()
    if checkpoint.setdefault("fingerprint", fingerprint) != fingerprint:
        raise LookalikeError(
            f"The model, images or masks have changed since {run.segmenter} began training, so it cannot be "
            "resumed. Start again with --overwrite."
        )
    if lost := len(learned_from(run) - setup.learned_digests - setup.validation_digests):
        warn(
            f"The earlier segmenter learned from {counted(lost, 'mask')} that this training does not use. To keep "
            "learning from a folder of masks, repeat --learn-from."
        )
    checkpoint |= {"settings": trainer.settings.model_dump(mode="json"), "masks": masks and str(absolute(masks))}
    checkpoint["learn_from"] = learn_from and str(absolute(learn_from))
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
    segmenter.map_weights = {key: checkpoint[key] for key in (EVIDENCE, PROBE) if checkpoint.get(key) is not None}
    return Trained(segmenter, setup)


def _make_proxies(setup: SegmenterSetup, deadline: float) -> dict[str, Any]:
    """Compute the maps that become proxy masks, and their threshold, as entries for the checkpoint.

    They are stored because the number of maps depends on the clock, so a resumed training could not recreate them.
    """
    trainer, settings = setup.trainer, setup.trainer.settings
    probe: FittedProbe | None = None
    attention = AttentionMaps(setup.network, settings, trainer.runtime)
    needs_maps = not (trainer.true_masks and len(trainer.drawn) >= _ENOUGH_DRAWN_IMAGES)
    rows = np.random.default_rng(settings.seed).permutation(np.union1d(trainer.train, trainer.drawn.cases).astype(int))
    empty = rows[trainer.labels[rows] == settings.background_class]
    others = rows[~np.isin(trainer.labels[rows], ["", settings.background_class or ""])]
    if needs_maps and settings.spread and len(empty) and len(others):
        attention.evidence = _fit_background_evidence(attention, trainer, others, empty)
    without_object = [n for batch in trainer.batches_of(empty[:_MOST_EVIDENCE_IMAGES], 3) for n in batch.tolist()]
    knows_classes = setup.network.subspaces.knows_classes or attention.evidence is not None
    has_one_object = not (trainer.images.has_cases or trainer.structures[1:])
    if needs_maps and settings.spread and knows_classes and has_one_object and len(others):
        probe = _probe_from_labels(attention, trainer, others, without_object, deadline)
    if needs_maps and trainer.drawn:
        drawn, groups = trainer.drawn.of_cases(np.setdiff1d(trainer.drawn.cases, empty)), setup.dataset.groups()
        probe = fit_probe(attention, trainer.images, drawn, without_object, groups, knows_classes, probe)
    source = probe.source if probe else attention if needs_maps else None
    proxies = trainer.proxies(source, deadline, probe.threshold if probe else None)
    if settings.sharpen:
        proxies = trainer.sharpened(proxies, deadline)
    record = updated(
        proxies.record, probe=probe and probe.source.record, cross_validation=probe and probe.cross_validation
    )
    return {
        EVIDENCE: attention.evidence,
        PROBE: probe and probe.source.weights,
        "rows": proxies.numbers,
        "maps": proxies.maps,
        "record": record.model_dump(mode="json"),
    }


def _probe_from_labels(
    attention: AttentionMaps, trainer: SegmenterTrainer, rows: np.ndarray, without_object: list[int], deadline: float
) -> FittedProbe | None:
    """Fit the probe to the attention maps of the first of these images, which have an object."""
    stop = time.monotonic() + _SHARE_FOR_ROUGH_MASKS * (deadline - time.monotonic())
    maps = maps_until(stop, attention, trainer.batches_of(rows[:_MOST_ROUGH_MASKS]), trainer.images, trainer.labels)
    return fit_probe_to_attention(attention, trainer.images, rows, maps, without_object, trainer.size)


def _fit_background_evidence(
    source: AttentionMaps, trainer: SegmenterTrainer, with_object: np.ndarray, empty: np.ndarray
) -> torch.Tensor:
    """Fit the score that tells objects from the background class, on the first of the cases of each kind."""
    slices = _EVIDENCE_SLICES if trainer.images.has_cases else 1
    values = source.positions([trainer.images[with_object[0]]])[1].numel()
    most = max(1, min(_MOST_EVIDENCE_IMAGES, _MOST_EVIDENCE_VALUES // values + 1) // slices)
    kinds = [trainer.batches_of(rows[:most], slices) for rows in (with_object, empty)]
    if trainer.images.has_cases:  # A short volume repeats its slices, so that all volumes have equally many positions.
        kinds = [[np.resize(numbers, slices) for numbers in batches] for batches in kinds]
    batches = (trainer.images.read_several(numbers.tolist()) for batches in kinds for numbers in batches)
    attention, features = map(torch.cat, zip(*map(source.positions, batches), strict=True))
    has_object = torch.arange(len(features), device=features.device) < sum(map(len, kinds[0])) // slices
    return fit_detectors(features, attention, has_object[:, None], slices)[0][:, 0]
