"""All that a segmenter's training needs, with the open settings filled in."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lookalike.commands.opening import open_own_data
from lookalike.data.dataset import Dataset
from lookalike.data.images.masks import Masks
from lookalike.data.views import Views, fitting_size
from lookalike.errors import LookalikeError, some_of
from lookalike.evaluation.masks.scoring import GroundTruth
from lookalike.models.backbones.portable import Source
from lookalike.models.backbones.sources import locate
from lookalike.models.devices import HardwareSettings, choose_runtime
from lookalike.models.network import Network
from lookalike.models.saving import load_network
from lookalike.segment.frames import Shape, at_size
from lookalike.segment.learning import SegmenterTrainer
from lookalike.segment.proxies import ValidationMasks
from lookalike.segment.settings import DEFAULT_ENCODER, NO_ENCODER, SegmentSettings
from lookalike.segment.simple import SimpleRules, best_rules
from lookalike.storage.cache import Cache
from lookalike.storage.run_folder import RunFolder

_SIDE_ON_A_CPU, _SIDE_ON_A_GPU, _MULTIPLE = 112, 224, 16
_MOST_KNOWN = 400


@dataclass(frozen=True)
class SharedSetup:
    network: Network
    dataset: Dataset
    masks: Masks | None
    learner: SegmenterTrainer


def prepare(
    run: RunFolder, settings: SegmentSettings, masks: Path | None, cache: Cache, device: str | None
) -> SharedSetup:
    runtime = choose_runtime(HardwareSettings(device=device))
    network = load_network(run.model).to(runtime.device)
    settings.background_class = _known_class(settings.background_class, network.description.classes)
    if settings.image_size is None:
        shape = network.views.width, network.views.height
        side = _SIDE_ON_A_CPU if runtime.device.type == "cpu" else _SIDE_ON_A_GPU
        settings.image_size = fitting_size([shape], min(side, math.sqrt(math.prod(shape))), _MULTIPLE)
    views = network.description.views.model_copy(update={"image_size": settings.image_size, "evaluation": "whole"})
    encoder = _find_encoder(settings, network)

    dataset, images = open_own_data(run, max(network.views, Views(views), key=lambda one: one.reduced_side), cache)
    found = Masks(masks, [sample.path for sample in dataset.samples]) if masks else None
    known, rules = None, SimpleRules()
    if found:
        known = read_known(
            GroundTruth(dataset, found, images.views), dataset.rows("val"), settings.image_size, "validation"
        )
        pairs = [(row, truth) for row, truth in zip(known.rows, known.truths, strict=True) if truth.any()]
        if not pairs:
            raise LookalikeError(f"All masks of the validation images in {masks} are empty. Check --masks.")
        frames = [images[row].resize(settings.image_size[::-1]) for row, _ in pairs]
        rules = best_rules(frames, [truth for _, truth in pairs])
    learner = SegmenterTrainer(
        settings=settings,
        views=views,
        encoder=encoder.architecture if encoder else None,
        encoder_weights=encoder.weights if encoder else None,
        images=images,
        labels=dataset.labels(),
        train=dataset.rows("train"),
        known=known,
        simple_rules=rules,
        runtime=runtime,
    )
    return SharedSetup(network, dataset, found, learner)


def read_known(
    truths: GroundTruth, rows: np.ndarray, size: Shape, split: str, most: int | None = _MOST_KNOWN
) -> ValidationMasks:
    """A random choice of those that have masks."""
    chosen, masks = [], []
    for batch in truths.batches(sorted(truths.listed(np.random.default_rng(0).permutation(rows))[:most])):
        for row, picture in batch:
            if (mask := truths.mask(picture)) is not None:
                chosen.append(row)
                masks.append(at_size(mask, size) > 0.5)
    truths.tell_unusable(len(chosen), f"{split} images")
    return ValidationMasks(chosen, masks)


def _known_class(name: str | None, classes: list[str]) -> str | None:
    if name is None:
        return None
    for known in classes:
        if known.casefold() == name.strip().casefold():
            return known
    raise LookalikeError(f"The run has no class {name!r}. Give --background-class one of: {some_of(classes, 20)}.")


def _find_encoder(settings: SegmentSettings, network: Network) -> Source | None:
    # A run that downloaded nothing may be on a machine that cannot.
    settings.encoder = settings.encoder or (DEFAULT_ENCODER if network.description.backbone.pretrained else NO_ENCODER)
    if settings.encoder.casefold() == NO_ENCODER:
        return None
    try:
        return locate(settings.encoder, pretrained=True)
    except LookalikeError as error:
        cause = str(error).split(". ")[0].rstrip(".")
        raise LookalikeError(
            f"The U-Net's encoder is not to be had. {cause}. Give --encoder a timm name, a folder of weights, or none."
        ) from error
