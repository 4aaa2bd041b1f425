"""All that a segmenter's training needs."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lookalike.data.cache.images import decode_dataset
from lookalike.data.dataset import Dataset
from lookalike.data.images.masks import Masks
from lookalike.data.label_checks import as_one_finding
from lookalike.data.run_data import open_run_data
from lookalike.data.views import Views
from lookalike.errors import LookalikeError
from lookalike.models.devices import choose_runtime
from lookalike.models.encoder import Encoder
from lookalike.models.network import Description, Network
from lookalike.models.saving import load_network
from lookalike.planning.options import WITHOUT
from lookalike.planning.rules.segmenter import find_encoder, resolve_segmenter
from lookalike.planning.segmenter import SegmentSettings
from lookalike.segment.ground_truth import GroundTruth, read_masks
from lookalike.segment.simple import SimpleRules, best_rules
from lookalike.segment.trainer import SegmenterTrainer
from lookalike.settings import updated
from lookalike.storage.cache import Cache
from lookalike.storage.run_folder import RunFolder

_MOST_VALIDATION_MASKS = 400
WITH_MASKS = "with masks"
"""The training split of another data set, from which only the supervised upper bound learns."""


@dataclass(frozen=True)
class SegmenterSetup:
    network: Network
    dataset: Dataset
    masks: Masks | None
    trainer: SegmenterTrainer
    has_other_masks: bool = False
    """Whether all but the training split come from another data set."""

    def fingerprint(self) -> str:
        """Equal while the model, the images and the validation masks stay the same."""
        masks = self.trainer.true_masks
        facts = Encoder(self.network).identity, self.trainer.images.digests, masks and masks.rows
        return hashlib.sha256(
            repr(facts).encode() + np.packbits(masks.truths if masks else False).tobytes()
        ).hexdigest()


def label_for_masks(dataset: Dataset, model: Description, settings: SegmentSettings) -> None:
    """Of several findings, a segmenter knows only its own."""
    if model.label_kind.findings and (without := settings.background_class):
        as_one_finding(dataset, without.removeprefix(WITHOUT), without)


def prepare(
    run: RunFolder,
    request: SegmentSettings,
    masks: Path | None,
    cache: Cache,
    device: str | None,
    mixed: Dataset | None = None,
) -> SegmenterSetup:
    """`mixed` takes the place of the run's data: its training split, and other images that have the masks."""
    runtime = choose_runtime(device)
    network = load_network(run.model).to(runtime.device)
    if network.description.cases.whole:
        raise LookalikeError(
            "A segmenter learns from labelled images. Train a run without --case, on a label for each."
        )
    settings = resolve_segmenter(request, network.description, runtime)
    assert settings.image_size
    views = updated(network.description.views, image_size=settings.image_size, evaluation="whole")
    encoder = find_encoder(settings)

    larger = max(network.views, Views(views), key=lambda one: one.reduced_side)
    if mixed is None:
        dataset, images = open_run_data(run, larger, cache, "val" if masks else "train")
    else:
        dataset, images = mixed, decode_dataset(mixed, larger, cache)
    label_for_masks(dataset, network.description, settings)
    outlined = [sample.path for sample in dataset.samples if mixed is None or sample.split != "train"]
    found = Masks(masks, outlined) if masks else None
    true_masks, rules = None, SimpleRules()
    if found:
        truths = GroundTruth(dataset, found, images.views)
        true_masks = read_masks(truths, dataset.rows("val"), settings.image_size, "validation", _MOST_VALIDATION_MASKS)
        pairs = [(row, truth) for row, truth in zip(true_masks.rows, true_masks.truths, strict=True) if truth.any()]
        if not pairs:
            raise LookalikeError(f"All masks of the validation images in {masks} are empty. Check --masks.")
        frames = [images[row].resize(settings.image_size[::-1]) for row, _ in pairs]
        rules = best_rules(frames, [truth for _, truth in pairs])
    trainer = SegmenterTrainer(
        settings=settings,
        views=views,
        encoder=encoder.architecture if encoder else None,
        encoder_weights=encoder.weights if encoder else None,
        images=images,
        labels=dataset.labels(),
        train=np.intersect1d(dataset.rows("train"), np.flatnonzero(dataset.labels() != "")),
        true_masks=true_masks,
        simple_rules=rules,
        runtime=runtime,
    )
    return SegmenterSetup(network, dataset, found, trainer, mixed is not None)
