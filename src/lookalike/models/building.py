"""Building networks from their descriptions. The seed fixes every new weight."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from lookalike.data.views import ViewSettings
from lookalike.inference.description import BackboneSettings, Description
from lookalike.models.backbones.building import build_stages
from lookalike.models.backbones.portable import Source
from lookalike.models.backbones.stages import Stages
from lookalike.models.heads import HEADS
from lookalike.models.network import Network
from lookalike.models.randomness import seeded


class Networks:
    """The networks that planning and training share. Each is built once, when it is first needed."""

    def __init__(self, build: Callable[[], Network], build_baseline: Callable[[], Network]) -> None:
        self._build, self._build_baseline = build, build_baseline

    @cached_property
    def to_train(self) -> Network:
        """It has its initial weights until the training changes them in place."""
        return self._build()

    @cached_property
    def baseline(self) -> Network:
        """What the training starts from, as a model of its own. It is never trained."""
        return self._build_baseline()


def build_network(description: Description, weights: Path | None, seed: int = 0) -> Network:
    """`weights` are the backbone's."""
    stages = _stages(Source(description.architecture, weights), description.views, seed, description.head is None)
    return _checked(description, stages, seed)


def build_untrained(source: Source, like: BackboneSettings, views: ViewSettings, seed: int = 0) -> Network:
    """The whole backbone with its own pooling. Where it can, it has the frozen stages of `like`, and so its cache."""
    stages = _stages(source, views, seed, own_pooling=True)
    count = len(stages.stages)
    frozen = (like.frozen or 0) if count > 1 else 0
    description = Description(
        architecture=source.architecture,
        backbone=BackboneSettings(name=like.name, pretrained=like.pretrained, stage=count, frozen=frozen, copies=1),
        views=views,
        head=None,
        first_sizes=[stages.channels[-1]],
        classes=[],
        method="untrained",
    )
    return _checked(description, stages, seed)


def build_fallback(source: Source, like: BackboneSettings, views: ViewSettings, classes: list[str]) -> Network:
    """The untrained backbone in a form that explains its matches: its class token, or else its last map's mean."""
    return fallback_of(_stages(source, views, 0, own_pooling=False), source, like, views, classes)


def fallback_of(
    stages: Stages, source: Source, like: BackboneSettings, views: ViewSettings, classes: list[str]
) -> Network:
    """As `build_fallback`, from stages that are already built."""
    count, token = len(stages.stages), bool(stages.tokens and stages.tokens.has_class_token)
    # The class token is traced through the last block, so that one cannot be frozen.
    frozen = min(like.frozen or 0, count - token)
    description = Description(
        architecture=source.architecture,
        backbone=BackboneSettings(name=like.name, stage=count, frozen=frozen, class_token=token, copies=1),
        views=views,
        head=HEADS.complete({"name": "average", "bias": False}),
        first_sizes=[stages.channels[-1]],
        classes=classes,
        method="untrained",
    )
    network = _checked(description, stages, 0)
    project_content(network, torch.eye(stages.channels[-1]))
    return network


@torch.no_grad()
def project_content(network: Network, matrix: Tensor) -> None:
    """Make the head of an untrained network this map (C, C) of its class token, or else of its last map's mean."""
    (projection,) = network.trainable.head.row_layers()
    target = (network.trainable.class_projection or projection).weight
    projection.weight.zero_()
    target.zero_()[: len(matrix)] = matrix.T[: len(target)]


def _stages(source: Source, views: ViewSettings, seed: int, own_pooling: bool) -> Stages:
    assert views.image_size
    with seeded(seed, "backbone"):
        return build_stages(source.architecture, views.image_size, source.weights, own_pooling)


def _checked(description: Description, stages: Stages, seed: int) -> Network:
    with seeded(seed, "head"):
        network = Network(description, stages)
        network.check_runs()
    return network
