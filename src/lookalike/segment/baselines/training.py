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
from lookalike.models.randomness import reseed
from lookalike.segment.baselines.classifiers import Baseline, GatedClassifier
from lookalike.segment.baselines.edam import Edam
from lookalike.segment.frames import augmented, frames_of, stretched
from lookalike.segment.learning import SegmenterTrainer
from lookalike.segment.proxies import MapSource
from lookalike.segment.stepping import length_of, train_in_rounds

_STAGES, _SHIFT = 3, 0.1
# An even number per class, since EDAM takes neighbours in a batch as pairs.
_BATCH = BatchSettings(classes=16, per_class=2)


def train_baseline(kind: type[Baseline], backbone: Source, learner: SegmenterTrainer, deadline: float) -> MapSource:
    settings, runtime, size = learner.settings, learner.runtime, learner.size
    reseed(settings.seed, "rival")
    stages = build_stages(backbone.architecture, size, backbone.weights)
    if stages.tokens or not stages.divisible:
        raise LookalikeError(f"{backbone.architecture.name} is no plain CNN. Give --classifiers one such as resnet50.")
    # On small images a fourth stage leaves a map of a dozen cells. The gate and EDAM never have one.
    whole = settings.recipe == "paper" and kind not in (GatedClassifier, Edam)
    used = stages.stages if whole else stages.stages[:_STAGES]
    classes = np.unique(learner.labels[learner.train])
    numbers = np.searchsorted(classes, learner.labels)
    baseline = kind(nn.Sequential(stages.stem, *used, stages.finish), stages.channels[len(used) - 1], len(classes))
    baseline.to(runtime.device).to(memory_format=torch.channels_last)
    normalise = FrozenStages(backbone.architecture, []).to(runtime.device)
    sampler = BalancedSampler(learner.train, numbers, _BATCH)

    def loss_of(rng: np.random.Generator) -> Tensor:
        rows = sampler.draw(rng)
        pixels = frames_of([learner.images[row] for row in rows], size).to(runtime.device)
        zooms = torch.tensor(rng.choice(baseline.zooms, len(rows)), dtype=torch.float32)
        pixels, _ = augmented(pixels, pixels[..., 0], zooms, _SHIFT, learner.views)
        with runtime.autocast():
            return baseline.loss(baseline.trunk(normalise(pixels)), torch.from_numpy(numbers[rows]).to(runtime.device))

    length = length_of(settings.model_copy(update={"batch": _BATCH.size}), len(learner.train), deadline)
    list(
        train_in_rounds(baseline, baseline.trunk if backbone.weights else None, loss_of, settings, length, "Classifier")
    )

    @torch.no_grad()
    def source(images: Sequence[Image.Image], labels: Sequence[str]) -> Tensor:
        with runtime.autocast():
            features = baseline.trunk(normalise(frames_of(images, size).to(runtime.device)))
        own = torch.from_numpy(np.searchsorted(classes, labels)).to(runtime.device)
        return stretched(baseline.maps(features.float(), own)).cpu()

    return source
