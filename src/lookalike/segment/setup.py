"""All that a segmenter's training needs."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lookalike.data.cache.images import ImageCache
from lookalike.data.dataset import Dataset
from lookalike.data.images.masks import Masks
from lookalike.data.label_checks import label_for_segmenter
from lookalike.data.run_data import open_run_data
from lookalike.data.views import Views, ViewSettings
from lookalike.errors import LookalikeError
from lookalike.inference.description import Description
from lookalike.models.backbones.portable import Source
from lookalike.models.devices import Runtime, choose_runtime
from lookalike.models.encoder import TorchEncoder
from lookalike.models.network import Network
from lookalike.models.saving import load_network
from lookalike.planning.rules.segmenter import find_encoder, resolve_segmenter
from lookalike.planning.segmenter import SegmentSettings
from lookalike.segment.ground_truth import GroundTruth, read_masks
from lookalike.segment.simple import SimpleRules, best_rules
from lookalike.segment.trainer import SegmenterTrainer
from lookalike.settings import updated
from lookalike.storage.cache import Cache
from lookalike.storage.run_folder import RunFolder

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
