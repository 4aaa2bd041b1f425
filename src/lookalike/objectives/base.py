"""What every objective provides."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor, nn

from lookalike.data.labels import Classes, LabelKind
from lookalike.data.sampling import BatchSettings
from lookalike.models.network import Network
from lookalike.models.trainable_stages import Output, TrainableStages
from lookalike.objectives.relations import Relations
from lookalike.registry import Registry
from lookalike.settings import PartSettings


@dataclass(frozen=True)
class ObjectiveContext:
    """What an objective is built for."""

    trainable: TrainableStages
    """The stages after the frozen ones, with the head."""
    class_count: int
    batch: BatchSettings
    grows: bool = False
    """Whether subspaces will be added and change their size."""
    _kind: LabelKind = field(default_factory=Classes)
    _images: int = 0
    """How many image numbers there are, of all splits."""


@dataclass(frozen=True)
class TrainingSet:
    """The evaluation views of all training images, as unit vectors on the CPU."""

    rows: Tensor
    features: Tensor
    subspaces: list[Tensor]


@dataclass(frozen=True)
class Batch:
    output: Output
    labels: Tensor
    """(B,) class numbers."""
    images: Tensor
    """(B,) image numbers; an image of a small class can occur twice."""
    learner: int | None = None
    """The one subspace that this step trains, if the schedule chose one."""
    joined: bool = False
    """Whether this step trains the subspaces as one embedding."""
    embed_other_view: Callable[[TrainableStages], Output] | None = None
    """Passes another view of the same images through the given network, with no gradient."""
    _relations: Relations | None = None
    _turned: tuple[Output, Tensor] | None = None
    """If the objective asked: the output for a turned view of each image, and by how many quarters (B,)."""

    @cached_property
    def relations(self) -> Relations:
        """How alike each two images should be, for any kind of label."""
        return self._relations or Relations.of(self.labels)

    def embeddings(self) -> list[Tensor]:
        """The unit vectors that this step should teach: one subspace, each of them, or all joined."""
        if self.joined:
            return [self.output.joined()]
        return self.output.subspaces if self.learner is None else [self.output.subspaces[self.learner]]


class Objective(nn.Module):
    class Options(PartSettings):
        pass

    needs_every_subspace = False
    """True if it cannot work with a schedule that trains one subspace at a time."""
    takes_findings = False
    """True if it learns from `batch.relations`. With several findings, `batch.labels` names only the rarest."""
    needs_turned_views = False
    """True if each step must also pass every image through the network turned by a random number of quarters."""

    def __init__(self, options: Any, context: ObjectiveContext) -> None:
        super().__init__()
        self.options = options

    @classmethod
    def subspace_count(cls, options: Any, class_count: int) -> int | None:
        """How many subspaces it needs, if that is fixed."""
        return None

    @classmethod
    def options_for_data(cls, options: Any, class_count: int, kind: LabelKind) -> Any:
        """The options, with those values filled in that depend on the labels. `config.toml` records the result."""
        return options

    @classmethod
    def needs_emphasis(cls, options: Any) -> bool:
        """Whether the network needs an `Emphasis` layer, which the objective then fills in `before_validation`."""
        return False

    def forward(self, batch: Batch) -> Tensor:
        raise NotImplementedError

    def start(self, embed_a_batch: Callable[[TrainableStages], Output]) -> None:
        """Called before the first step, and not on resuming."""

    def inherit_weights(self, earlier: Network, classes: list[str]) -> None:
        """Called if the training starts from an earlier model. `classes` are the class names of the new training."""

    def before_round(self, index: int, embed: Callable[[], TrainingSet], rng: np.random.Generator) -> list[Tensor]:
        """Called before each round. Returns the tensors that it may have changed, which all ranks copy from rank 0."""
        return []

    def after_step(self, trainable: TrainableStages) -> None:
        """Called after the optimiser's step."""

    def before_validation(self, trainable: TrainableStages) -> None:
        """Called after the last step of each round. What it writes into the network is validated and saved with it."""

    def parameter_groups(self) -> list[dict[str, Any]]:
        """Optimiser groups for any parameters that need a rate or a decay of their own."""
        return []

    def weightings(self) -> list[list[float]]:
        """Shares of the subspaces in the similarity, for validation to choose from. With none, they are equal."""
        return []


OBJECTIVES: Registry[Objective] = Registry("objective", Objective)
