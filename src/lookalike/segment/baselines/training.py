"""Training a baseline on the class labels, to get a source of maps."""

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from lookalike.data.sampling import BalancedSampler, BatchSettings
from lookalike.errors import LookalikeError
from lookalike.models.backbones.building import build_stages
from lookalike.models.backbones.portable import Source
from lookalike.models.frozen_stages import FrozenStages
from lookalike.models.randomness import seeded
from lookalike.segment.baselines.classifiers import Baseline, GatedClassifier
from lookalike.segment.baselines.edam import Edam
from lookalike.segment.frames import augmented, frames_of, stretched
from lookalike.segment.proxies import MapSource
from lookalike.segment.trainer import SegmenterTrainer
from lookalike.settings import updated
from lookalike.training.supervised import SupervisedLoop

_STAGES, _SHIFT = 3, 0.1
# An even number per class, since EDAM takes neighbours in a batch as pairs.
_BATCH = BatchSettings(classes=16, per_class=2)


def train_baseline(kind: type[Baseline], backbone: Source, trainer: SegmenterTrainer, deadline: float) -> MapSource:
    settings, runtime, size = trainer.settings, trainer.runtime, trainer.size
    classes = np.unique(trainer.labels[trainer.train])
    numbers = np.searchsorted(classes, trainer.labels)
    with seeded(settings.seed, "rival"):
        baseline = _build(kind, backbone, trainer, len(classes))
    baseline.to(runtime.device).to(memory_format=torch.channels_last)
    normalise = FrozenStages(backbone.architecture, []).to(runtime.device)
    sampler = BalancedSampler(trainer.train, numbers, _BATCH)

    def loss_of(model: Baseline, rng: np.random.Generator) -> Tensor:
        rows = sampler.draw(rng)
        pixels = frames_of([trainer.images[row] for row in rows], size).to(runtime.device)
        zooms = torch.tensor(rng.choice(model.zooms, len(rows)), dtype=torch.float32)
        pixels, _ = augmented(pixels, pixels[..., 0], zooms, _SHIFT, trainer.views)
        with runtime.autocast():
            return model.loss(model.trunk(normalise(pixels)), torch.from_numpy(numbers[rows]).to(runtime.device))

    pretrained, images = baseline.trunk if backbone.weights else None, len(trainer.train)
    loop = SupervisedLoop(
        "Classifier", baseline, pretrained, loss_of, updated(settings, batch=_BATCH.size), images, runtime
    )
    loop.run("Classifier", loop.deadline(deadline), None)

    @torch.no_grad()
    def source(images: Sequence[Image.Image], labels: Sequence[str]) -> Tensor:
        with runtime.autocast():
            features = baseline.trunk(normalise(frames_of(images, size).to(runtime.device)))
        own = torch.from_numpy(np.searchsorted(classes, labels)).to(runtime.device)
        if not (known := np.isin(labels, classes)).all():
            own = torch.where(runtime.send(known), own, baseline.predict(features.float()))
        return stretched(baseline.maps(features.float(), own)).cpu()

    return source


def _build(kind: type[Baseline], backbone: Source, trainer: SegmenterTrainer, classes: int) -> Baseline:
    stages = build_stages(backbone.architecture, trainer.size, backbone.weights)
    if stages.tokens or not stages.divisible:
        raise LookalikeError(f"{backbone.architecture.name} is no plain CNN. Give --classifiers one such as resnet50.")
    # On small images a fourth stage leaves a map of a dozen cells. The gate and EDAM never have one.
    whole = trainer.settings.recipe == "paper" and kind not in (GatedClassifier, Edam)
    used = stages.stages if whole else stages.stages[:_STAGES]
    return kind(nn.Sequential(stages.stem, *used, stages.finish), stages.channels[len(used) - 1], classes)
