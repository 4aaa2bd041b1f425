"""Building a network from its description, with published weights or with the weights of an earlier network.

The seed fixes every weight that is newly initialised.
"""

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


class Networks:
    """The networks that planning and training share. Each is built once, when it is first needed."""

    def __init__(self, build: Callable[[], Network], build_baseline: Callable[[], Network]) -> None:
        self._build, self._build_baseline = build, build_baseline

    @cached_property
    def to_train(self) -> Network:
        """The network that will be trained. It has its initial weights until the training changes them in place."""
        return self._build()

    @cached_property
    def baseline(self) -> Network:
        """A separate model of what the training starts from, to compare the result with. It is never trained."""
        return self._build_baseline()


def build_network(description: Description, weights: Path | None, seed: int = 0) -> Network:
    """Build the described network. `weights` is the file of the backbone's weights, or None for random weights."""
    stages = _seeded_stages(
        Source(description.architecture, weights), description.views, seed, description.head is None
    )
    return _checked_network(description, stages, seed)


def build_untrained(source: Source, like: BackboneSettings, views: ViewSettings, seed: int = 0) -> Network:
    """Build a network that is the whole untrained backbone, with the pooling that the backbone was published with.

    Where possible it freezes as many stages as the settings `like` do, so that both networks share cached features.
    """
    stages = _seeded_stages(source, views, seed, own_pooling=True)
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
    return _checked_network(description, stages, seed)


def build_fallback(source: Source, like: BackboneSettings, views: ViewSettings, classes: list[str]) -> Network:
    """Build the untrained backbone in a form that can explain its matches.

    The embedding is the class token if the backbone has one, and otherwise the mean of its last feature map.
    """
    return fallback_of(_seeded_stages(source, views, 0, own_pooling=False), source, like, views, classes)


def fallback_of(
    stages: Stages, source: Source, like: BackboneSettings, views: ViewSettings, classes: list[str]
) -> Network:
    """Build the same explainable, untrained network as `build_fallback`, from stages that are already built."""
    count, has_class_token = len(stages.stages), bool(stages.tokens and stages.tokens.has_class_token)
    # The class token is traced through the last block, so that block cannot be frozen.
    frozen = min(like.frozen or 0, count - has_class_token)
    description = Description(
        architecture=source.architecture,
        backbone=BackboneSettings(name=like.name, stage=count, frozen=frozen, class_token=has_class_token, copies=1),
        views=views,
        head=HEADS.complete({"name": "average", "bias": False}),
        first_sizes=[stages.channels[-1]],
        classes=classes,
        method="untrained",
    )
    network = _checked_network(description, stages, 0)
    project_content(network, torch.eye(stages.channels[-1]))
    return network


@torch.no_grad()
def project_content(network: Network, matrix: Tensor) -> None:
    """Set an untrained network's head so that the embedding is the backbone's features times `matrix` (C, C).

    The features are the class token if the network uses one, and otherwise the mean of the last feature map.
    """
    (projection,) = network.trainable.head.row_layers()
    target = (network.trainable.class_projection or projection).weight
    projection.weight.zero_()
    target.zero_()[: len(matrix)] = matrix.T[: len(target)]


def _seeded_stages(source: Source, views: ViewSettings, seed: int, own_pooling: bool) -> Stages:
    assert views.image_size
    with seeded(seed, "backbone"):
        return build_stages(source.architecture, views.image_size, source.weights, own_pooling)


def _checked_network(description: Description, stages: Stages, seed: int) -> Network:
    """Build the network with a seeded head, and check that it runs at its image size."""
    with seeded(seed, "head"):
        network = Network(description, stages)
        network.check_runs()
    return network


def carry_weights(old: Network, new: Network) -> None:
    """Copy the weights of the `old` network into the `new` network.

    The whole backbone is copied, even if the two networks freeze different numbers of stages. The neck and the head are
    copied only if their shapes agree.
    """
    before, after = old.trainable, new.trainable
    for index, branch in enumerate(after.branches):
        earlier = before.branches[index % len(before.branches)]
        *old_stages, old_finish = [*old.frozen.layers, *earlier.get_submodule("layers").children()]
        *stages, finish = [*new.frozen.layers, *branch.get_submodule("layers").children()]
        if len(stages) > len(old_stages):
            raise LookalikeError(
                f"The model given with --start-from has only {len(old_stages) - 1} backbone stages, and this run "
                "asks for more. Leave out --stage."
            )
        if not all(map(_copy_weights, [*old_stages[: len(stages)], old_finish], [*stages, finish])):
            raise LookalikeError(
                "The model given with --start-from was made for another image size or backbone stage, so its weights "
                "do not fit. Leave out --image-size and --stage."
            )
        _copy_weights(earlier.get_submodule("neck"), branch.get_submodule("neck"))
    if type(before.head) is type(after.head) and old.description.method != "untrained":
        # A gate's detectors belong to the classes, so they may differ. The training fits them again.
        _copy_weights(before.head, after.head, may_differ=("detectors.",))
    if before.image_gate and after.image_gate:
        _copy_weights(before.image_gate, after.image_gate)
    if before.class_projection and after.class_projection:
        _copy_weights(before.class_projection, after.class_projection)


def _copy_weights(old: nn.Module, new: nn.Module, may_differ: tuple[str, ...] = ()) -> bool:
    """Copy the weights of `old` into `new` if all their names and shapes agree, and return whether they did.

    Weights whose names begin with one of `may_differ` need not agree, and are then left out.
    """
    old_shapes, shapes = ({(key, tensor.shape) for key, tensor in module.state_dict().items()} for module in (old, new))
    if agree := all(key.startswith(may_differ) for key, _ in old_shapes ^ shapes):
        shared = {key: tensor for key, tensor in old.state_dict().items() if (key, tensor.shape) in shapes}
        new.load_state_dict(shared, strict=False)
    return agree
