"""What every objective provides, and what it is told about a batch."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from lookalike.data.labels import UNKNOWN, Classes, LabelKind, Labels
from lookalike.data.sampling import BatchSettings
from lookalike.networks.network import Network
from lookalike.networks.stages import Output, TrainableStages
from lookalike.registry import Registry
from lookalike.settings import PartSettings

# --- How alike the images of a batch should be. Losses and miners ask this, and compare no labels.


@dataclass(frozen=True)
class Relations:
    classes: Tensor
    """(B,) class numbers."""
    relevance: Tensor
    """(B, B) from 0 to 1, and 0 where it is not `known`."""
    known: Tensor
    targets: Tensor
    """Class numbers (B,), probabilities of grades (B, C), or whole-number marks of findings (B, C)."""
    kind: LabelKind

    @classmethod
    def of(cls, labels: Tensor) -> "Relations":
        """For the numbers (B,) of unrelated classes."""
        same = labels[:, None] == labels
        return cls(labels, same.float(), torch.ones_like(same), labels, Classes())

    @classmethod
    def among(cls, labels: Labels, class_count: int, send: Callable[[np.ndarray], Tensor]) -> "Relations":
        relevance, targets = labels.relevance(labels), labels.kind.targets(labels, class_count)
        parts = labels.numbers, np.nan_to_num(relevance), ~np.isnan(relevance), targets
        classes, relevance_sent, known, targets_sent = (send(np.ascontiguousarray(part)) for part in parts)
        return cls(classes, relevance_sent, known, targets_sent, labels.kind)

    @cached_property
    def to_others(self) -> Tensor:
        """The relevance, but 0 between an image and itself."""
        return self.relevance.clone().fill_diagonal_(0)

    def partners(self) -> tuple[Tensor, Tensor]:
        """(B, B) each: an anchor's positives, which are the most relevant others, and its negatives."""
        best = self.to_others.amax(dim=1, keepdim=True).clamp(min=1e-6)
        return self.to_others >= best, self.known & (self.relevance < best)

    def log_unlikeness(self) -> Tensor:
        """The weight of a negative. A near miss is seldom pushed away."""
        return (1 - self.relevance).log()

    def gap_to(self, embeddings: Tensor) -> Tensor:
        """The mean squared gap between two images' similarity and their relevance."""
        counted = self.known.clone().fill_diagonal_(False)
        return ((embeddings @ embeddings.T - self.relevance).square() * counted).sum() / counted.sum().clamp(min=1)

    def loss_of(self, logits: Tensor, label_smoothing: float = 0) -> Tensor:
        """The loss that the kind of label names, between logits (B, C) and the targets."""
        return _LOSSES[self.kind.loss](logits, self.targets, label_smoothing=label_smoothing)


def _binary_cross_entropy(logits: Tensor, marks: Tensor, label_smoothing: float) -> Tensor:
    """Summed over the columns whose mark is known, and averaged over the images."""
    wanted = marks.clamp(min=0) * (1 - label_smoothing) + label_smoothing / 2
    terms = binary_cross_entropy_with_logits(logits.float(), wanted.float(), reduction="none")
    return (terms * (marks != UNKNOWN)).sum(dim=1).mean()


_LOSSES: dict[str, Callable[..., Tensor]] = {
    "cross_entropy": cross_entropy,
    "binary_cross_entropy": _binary_cross_entropy,
}


# --- What every objective provides.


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
