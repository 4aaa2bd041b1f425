"""Building a network from its description, with published weights or with those of an earlier network."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor, nn

from lookalike.data.views import ViewSettings
from lookalike.errors import LookalikeError
from lookalike.inference.description import BackboneSettings, Description
from lookalike.networks.backbones.family import Stages, build_stages
from lookalike.networks.backbones.sources import Source
from lookalike.networks.devices import seeded
from lookalike.networks.heads import HEADS
from lookalike.networks.network import Network

# --- Building networks from their descriptions. The seed fixes every new weight.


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


# --- Giving a new network the weights of an earlier one.


def carry_weights(old: Network, new: Network) -> None:
    """All of the backbone, wherever each is frozen. The neck and the head only if they are of the same shape."""
    before, after = old.trainable, new.trainable
    for index, branch in enumerate(after.branches):
        earlier = before.branches[index % len(before.branches)]
        *old_stages, old_finish = [*old.frozen.layers, *earlier.get_submodule("layers").children()]
        *stages, finish = [*new.frozen.layers, *branch.get_submodule("layers").children()]
        if len(stages) > len(old_stages):
            raise LookalikeError(f"The model to start from has only {len(old_stages) - 1} stages. Leave out --stage.")
        if not all(map(_carry, [*old_stages[: len(stages)], old_finish], [*stages, finish])):
            raise LookalikeError("The model to start from has another image size or stage. Leave those options out.")
        _carry(earlier.get_submodule("neck"), branch.get_submodule("neck"))
    if type(before.head) is type(after.head) and old.description.method != "untrained":
        _carry(before.head, after.head)
    if before.image_gate and after.image_gate:
        _carry(before.image_gate, after.image_gate)
    if before.class_projection and after.class_projection:
        _carry(before.class_projection, after.class_projection)


def _carry(old: nn.Module, new: nn.Module) -> bool:
    """Whether they fit."""
    old_shapes, shapes = ({key: one.shape for key, one in module.state_dict().items()} for module in (old, new))
    if old_shapes == shapes:
        new.load_state_dict(old.state_dict())
    return old_shapes == shapes
