"""The classifiers whose maps the ADSL paper uses as baselines (Grad-CAM, an attention gate, ARL and EDAM).

This module also prepares the settings and data that all rows of the paper's table VI share.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from timm.models.resnet import BasicBlock, Bottleneck
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, normalize, one_hot

from lookalike.cache.images import decode_dataset
from lookalike.config.segmenter import LENGTHS, SegmentSettings, segment_settings, segmenter_optimiser
from lookalike.data.dataset import Dataset
from lookalike.data.sampling import BalancedSampler, BatchSettings
from lookalike.errors import LookalikeError
from lookalike.inference.model_folder import read_description
from lookalike.networks.backbones.family import build_stages
from lookalike.networks.backbones.sources import Source
from lookalike.networks.devices import seeded
from lookalike.networks.heads import FeatureMap, GateHead
from lookalike.networks.stages import FrozenStages
from lookalike.segment.job import SegmenterSetup, plan_segmenter, prepare, set_up
from lookalike.segment.proxies import MapSource
from lookalike.segment.trainer import SegmenterTrainer
from lookalike.segment.unet import augmented, frames_of, stretched
from lookalike.settings import updated
from lookalike.storage.cache import Cache
from lookalike.storage.run_folder import RunFolder
from lookalike.training.supervised import SupervisedLoop

_EDAM_WIDTH, _MOST_EDAM_CLASSES = 128, 50

_STAGES, _SHIFT = 3, 0.1
# Each class needs an even number of images in a batch, because EDAM pairs each image with the next.
_BATCH = BatchSettings(classes=16, per_class=2)

DEFAULT_CLASSIFIER = "resnet50"
WITH_MASKS = "with masks"
"""The name given to the training split of another data set. Only the supervised upper bound trains on that split."""
# Every row uses its maps in the plainest way, with one pass over the image and a hard threshold, so that the rows
# differ only in the source of their maps.
_PLAIN_MAPS = {"flips": False, "spread": False, "uncertain": 0}
_MINUTES_OF_A_ROW = 3


class Baseline(nn.Module):
    """A classifier that also gives a map of where in the image its class is.

    `loss` and `maps` take the trunk's features (B, C, h, w) and the images' class numbers (B,).
    """

    zooms: tuple[float, ...] = (0.7, 0.8, 0.9, 1.0)
    """The sizes of the random crops used in training, as fractions of the image's sides."""

    def __init__(self, trunk: nn.Module, channels: int, classes: int) -> None:
        super().__init__()
        self.trunk = trunk

    def loss(self, features: Tensor, labels: Tensor) -> Tensor:
        raise NotImplementedError

    def maps(self, features: Tensor, labels: Tensor) -> Tensor:
        raise NotImplementedError

    def predict(self, features: Tensor) -> Tensor:
        """Return the class whose map to use for each unlabelled image.

        The default suits models with one map for all classes.
        """
        return features.new_zeros(len(features), dtype=torch.long)


class GradCam(Baseline):
    def __init__(self, trunk: nn.Module, channels: int, classes: int) -> None:
        super().__init__(trunk, channels, classes)
        self.logits = nn.Linear(channels, classes)

    def loss(self, features: Tensor, labels: Tensor) -> Tensor:
        return cross_entropy(self.logits(features.mean(dim=(2, 3))).float(), labels)

    def maps(self, features: Tensor, labels: Tensor) -> Tensor:
        with torch.enable_grad():
            features = features.detach().requires_grad_()
            class_logits = self.logits(features.mean(dim=(2, 3))).gather(1, labels[:, None])
            (gradients,) = torch.autograd.grad(class_logits.sum(), features)
        return (gradients.mean(dim=(2, 3), keepdim=True) * features.detach()).sum(dim=1).relu()

    def predict(self, features: Tensor) -> Tensor:
        return self.logits(features.mean(dim=(2, 3))).argmax(dim=1)


class GatedClassifier(Baseline):
    """ADSL's attention gate, trained with cross-entropy in place of a metric loss."""

    def __init__(self, trunk: nn.Module, channels: int, classes: int) -> None:
        super().__init__(trunk, channels, classes)
        # A ResNet's features are all positive. Without centring, Adam's first steps close the gate permanently.
        self.centre = nn.BatchNorm2d(channels, affine=False)
        self.head = GateHead(channels, [classes], GateHead.Options())

    def loss(self, features: Tensor, labels: Tensor) -> Tensor:
        positions = self.centre(features).flatten(2).transpose(1, 2)
        return cross_entropy(
            self.head(FeatureMap(positions, (features.shape[2], features.shape[3]))).raw.float(), labels
        )

    def maps(self, features: Tensor, labels: Tensor) -> Tensor:
        return self.head.gate(self.centre(features))[:, 0]


class AttentionResidual(nn.Module):
    """ARL's residual block: y = ReLU(x + F + α · softmax(F) ⊙ x).

    x is the shortcut and F is the residual branch. The softmax runs over the positions of each channel.
    """

    def __init__(self, block: BasicBlock | Bottleneck) -> None:
        super().__init__()
        closing = "act3" if isinstance(block, Bottleneck) else "act2"
        layers = (layer for name, layer in block.named_children() if name not in (closing, "downsample"))
        self.residual, self.shortcut = nn.Sequential(*layers), block.downsample or nn.Identity()
        self.alpha = nn.Parameter(torch.tensor(0.001))

    def forward(self, inputs: Tensor) -> Tensor:
        shortcut, residual = self.shortcut(inputs), self.residual(inputs)
        # Move the channels last, which matches their layout in memory.
        by_position = residual.permute(0, 2, 3, 1)
        attention = by_position.flatten(1, 2).softmax(dim=1).view_as(by_position).permute(0, 3, 1, 2)
        return (shortcut + residual + self.alpha * attention * shortcut).relu()


class Arl(GradCam):
    """Attention residual learning (Zhang et al., 2019).

    Its map is the class activation map, which here equals Grad-CAM.
    """

    zooms = (0.2, 0.4, 0.6, 0.8, 1.0)

    def __init__(self, trunk: nn.Module, channels: int, classes: int) -> None:
        super().__init__(trunk, channels, classes)
        blocks = [
            (name, module) for name, module in trunk.named_modules() if isinstance(module, BasicBlock | Bottleneck)
        ]
        if not blocks:
            raise LookalikeError("ARL needs a ResNet. Name one first in --classifiers.")
        for name, block in blocks:
            trunk.set_submodule(name, AttentionResidual(block))


class Edam(Baseline):
    """The embedded discriminative attention mechanism, or EDAM (Wu et al., 2021)."""

    def __init__(self, trunk: nn.Module, channels: int, classes: int) -> None:
        super().__init__(trunk, channels, classes)
        if classes > _MOST_EDAM_CLASSES:
            raise LookalikeError(
                f"EDAM has a transformer for each class, and takes up to {_MOST_EDAM_CLASSES} classes."
            )
        # One extra mask has no classifier, and so learns to cover the background.
        self.masks = nn.Conv2d(channels, classes + 1, 3, padding=1, bias=False)
        self.reduce = nn.Conv2d(channels, _EDAM_WIDTH, 1, bias=False)
        self.which_image = nn.Parameter(torch.empty(2, 1, _EDAM_WIDTH).normal_(std=0.02))
        self.dropout = nn.Dropout(0.1)
        self.transformers = nn.ModuleList(
            nn.TransformerEncoderLayer(_EDAM_WIDTH, 2, 512, 0.1, "gelu", batch_first=True, norm_first=True)
            for _ in range(classes)
        )
        self.classifiers = nn.Parameter(torch.empty(classes, _EDAM_WIDTH))
        for weight in (self.masks.weight, self.reduce.weight, self.classifiers):
            nn.init.xavier_uniform_(weight)

    def class_masks(self, features: Tensor) -> Tensor:
        """Return a mask for each class and the background (B, classes + 1, h, w).

        Their squares sum to 1 at each position.
        """
        return normalize(self.masks(features).float(), dim=1).abs()

    def logits(self, features: Tensor) -> Tensor:
        """Return the logits (B, classes). Images 2i and 2i + 1 must share a class, and attend to each other."""
        masks, reduced = self.class_masks(features).flatten(2), self.reduce(features).flatten(2).transpose(1, 2)
        positions, logits = reduced.shape[1], []
        code = _position_code(2 * positions, features.device) + self.which_image.expand(2, positions, -1).flatten(0, 1)
        for index, transformer in enumerate(self.transformers):
            tokens = (masks[:, index, :, None] * reduced).reshape(-1, 2 * positions, _EDAM_WIDTH)
            attended = transformer(self.dropout(tokens + code))
            logits.append(attended.reshape(reduced.shape).mean(dim=1) @ self.classifiers[index])
        return torch.stack(logits, dim=1)

    def loss(self, features: Tensor, labels: Tensor) -> Tensor:
        logits = self.logits(features).float()
        return binary_cross_entropy_with_logits(logits, one_hot(labels, logits.shape[1]).float())

    def maps(self, features: Tensor, labels: Tensor) -> Tensor:
        return self.class_masks(features)[torch.arange(len(labels)), labels]

    def predict(self, features: Tensor) -> Tensor:
        """Return each image's likeliest class. The model needs pairs, so each image is paired with itself."""
        return self.logits(features.repeat_interleave(2, dim=0))[::2].argmax(dim=1)


def _position_code(count: int, device: torch.device) -> Tensor:
    angles = torch.arange(count, device=device)[:, None] * 1e4 ** (
        -torch.arange(0, _EDAM_WIDTH, 2, device=device) / _EDAM_WIDTH
    )
    return torch.stack([angles.sin(), angles.cos()], dim=2).flatten(1)


def train_baseline(kind: type[Baseline], backbone: Source, trainer: SegmenterTrainer, deadline: float) -> MapSource:
    """Train a baseline classifier on the class labels, and return a function that gives its maps for any images."""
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
    own, rates = updated(settings, batch=_BATCH.size), segmenter_optimiser(settings)
    loop = SupervisedLoop("Classifier", baseline, pretrained, loss_of, own, rates, images, runtime)
    loop.run("Classifier", loop.deadline(deadline), None)

    @torch.no_grad()
    def source(images: Sequence[Image.Image], labels: Sequence[str]) -> Tensor:
        with runtime.autocast():
            features = baseline.trunk(normalise(frames_of(images, size).to(runtime.device)))
        class_numbers = torch.from_numpy(np.searchsorted(classes, labels)).to(runtime.device)
        if not (known := np.isin(labels, classes)).all():
            class_numbers = torch.where(runtime.send(known), class_numbers, baseline.predict(features.float()))
        return stretched(baseline.maps(features.float(), class_numbers)).cpu()

    return source


def _build(kind: type[Baseline], backbone: Source, trainer: SegmenterTrainer, classes: int) -> Baseline:
    stages = build_stages(backbone.architecture, trainer.size, backbone.weights)
    if stages.tokens or not stages.divisible:
        raise LookalikeError(
            f"{backbone.architecture.name} is no plain CNN, which these baselines need. Give --classifiers a CNN "
            "such as resnet50."
        )
    # On small images, a fourth stage would leave a map of only about a dozen positions, so only the paper's recipe uses
    # it. The attention gate and EDAM never do.
    whole = trainer.settings.recipe == "paper" and kind not in (GatedClassifier, Edam)
    used = stages.stages if whole else stages.stages[:_STAGES]
    return kind(nn.Sequential(stages.stem, *used, stages.finish), stages.channels[len(used) - 1], classes)


@dataclass(frozen=True)
class ComparisonSetup(SegmenterSetup):
    has_other_masks: bool
    """Whether the images with masks come from another data set, so that only the training split is the run's."""


def comparison_settings(overrides: Mapping[str, Any]) -> SegmentSettings:
    """Return the segmenter settings that all rows share: plain maps and three minutes a row, unless overridden."""
    has_length = overrides.get("recipe") == "paper" or overrides.keys() & LENGTHS
    return segment_settings({**_PLAIN_MAPS, **({} if has_length else {"minutes": _MINUTES_OF_A_ROW}), **overrides})


def prepare_comparison(
    run: RunFolder, request: SegmentSettings, masks: Path, cache: Cache, device: str | None, mixed: Dataset | None
) -> ComparisonSetup:
    """Decode the images and set up the training that all rows of a comparison of masks share.

    If `mixed` is given, it replaces the run's data. It holds the run's training split, and other images with masks.
    """
    if read_description(run.model)[0].cases.whole or request.sharpen:
        raise LookalikeError("`segment compare` needs a run of single images, and cannot sharpen its masks.")
    if mixed is None:
        setup = prepare(run, request, masks, cache, device)
    else:
        plan = plan_segmenter(run, request, device)
        images = decode_dataset(mixed, plan.cached_views, cache)
        setup = set_up(plan, mixed, images, masks, among=[case for case in mixed.cases if case.split != "train"])
    return ComparisonSetup(**vars(setup), has_other_masks=mixed is not None)
