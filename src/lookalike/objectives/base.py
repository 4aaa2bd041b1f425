"""The base class of objectives, and the descriptions of a batch and of a training that an objective receives."""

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


@dataclass(frozen=True)
class Relations:
    """How similar each pair of the B images in a batch should be, according to their labels.

    Losses and miners read these relations instead of comparing labels, so that they work with every kind of label.
    """

    classes: Tensor
    """The class number of each image, with shape (B,)."""
    relevance: Tensor
    """How similar each pair of images should be, from 0 to 1, with shape (B, B). It is 0 where `known` is false."""
    known: Tensor
    """Whether the labels determine the relevance of each pair of images, with shape (B, B)."""
    targets: Tensor
    """The targets for a classification loss: class numbers (B,), probabilities of the C grades (B, C), or integer
    indicators of the C findings (B, C)."""
    kind: LabelKind

    @classmethod
    def of(cls, labels: Tensor) -> "Relations":
        """Build the relations for plain class numbers (B,): two images are relevant only if their classes are equal."""
        same = labels[:, None] == labels
        return cls(labels, same.float(), torch.ones_like(same), labels, Classes())

    @classmethod
    def among(cls, labels: Labels, class_count: int, send: Callable[[np.ndarray], Tensor]) -> "Relations":
        """Build the relations between the images of a batch, for any kind of label.

        `send` copies an array to the device.
        """
        relevance, targets = labels.relevance(labels), labels.kind.targets(labels, class_count)
        parts = labels.numbers, np.nan_to_num(relevance), ~np.isnan(relevance), targets
        classes, relevance_sent, known, targets_sent = (send(np.ascontiguousarray(part)) for part in parts)
        return cls(classes, relevance_sent, known, targets_sent, labels.kind)

    @cached_property
    def to_others(self) -> Tensor:
        """The relevance matrix (B, B) with a zero diagonal, so that no image counts as relevant to itself."""
        return self.relevance.clone().fill_diagonal_(0)

    def partners(self) -> tuple[Tensor, Tensor]:
        """Return two Boolean masks (B, B), which mark the positives and the negatives of each anchor image.

        The positives are the other images with the highest relevance to the anchor, and the negatives are known to be
        less relevant.
        """
        best = self.to_others.amax(dim=1, keepdim=True).clamp(min=1e-6)
        return self.to_others >= best, self.known & (self.relevance < best)

    def log_negative_weights(self) -> Tensor:
        """Return log(1 − relevance), the log-weight (B, B) with which an image is sampled as a negative for an anchor.

        An image whose label is close to the anchor's is thus seldom pushed away.
        """
        return (1 - self.relevance).log()

    def similarity_error(self, embeddings: Tensor) -> Tensor:
        """Return the mean squared difference between the embeddings' similarity and the relevance, over pairs of
        images."""
        counted = self.known.clone().fill_diagonal_(False)
        return ((embeddings @ embeddings.T - self.relevance).square() * counted).sum() / counted.sum().clamp(min=1)

    def loss_of(self, logits: Tensor, label_smoothing: float = 0) -> Tensor:
        """Return the classification loss of the logits (B, C) against the targets.

        It is binary cross-entropy for findings, and cross-entropy for classes and grades.
        """
        return _LOSSES[self.kind.loss](logits, self.targets, label_smoothing=label_smoothing)


def _binary_cross_entropy(logits: Tensor, indicators: Tensor, label_smoothing: float) -> Tensor:
    """Return the binary cross-entropy, summed over the findings that are known and averaged over the images."""
    targets = indicators.clamp(min=0) * (1 - label_smoothing) + label_smoothing / 2
    terms = binary_cross_entropy_with_logits(logits.float(), targets.float(), reduction="none")
    return (terms * (indicators != UNKNOWN)).sum(dim=1).mean()


_LOSSES: dict[str, Callable[..., Tensor]] = {
    "cross_entropy": cross_entropy,
    "binary_cross_entropy": _binary_cross_entropy,
}


@dataclass(frozen=True)
class ObjectiveContext:
    """The network, the number of classes and the batch settings of the training that an objective is built for."""

    trainable: TrainableStages
    """The part of the network that is trained: the backbone's trainable stages and the head."""
    class_count: int
    batch: BatchSettings
    grows: bool = False
    """Whether the schedule may split subspaces during the training, which changes their number and their sizes."""
    _kind: LabelKind = field(default_factory=Classes)
    _images: int = 0
    """The number of images in the data set, over all splits."""


@dataclass(frozen=True)
class TrainingSet:
    """The pooled features and the subspace embeddings of all training images, computed without augmentation.

    All are unit vectors on the CPU, in the order of `rows`.
    """

    rows: Tensor
    features: Tensor
    subspaces: list[Tensor]


@dataclass(frozen=True)
class Batch:
    """The network's output for the B images of a training step, with their labels."""

    output: Output
    labels: Tensor
    """The class number of each image, with shape (B,)."""
    images: Tensor
    """The row number of each image in the data set, with shape (B,). An image of a small class can occur twice."""
    learner: int | None = None
    """The index of the only subspace that this step trains, or None if the step trains all subspaces."""
    joined: bool = False
    """Whether this step trains the concatenated subspaces as one embedding."""
    embed_other_view: Callable[[TrainableStages], Output] | None = None
    """A function that passes a new augmented view of each image through a given network, without gradients."""
    _relations: Relations | None = None
    _turned: tuple[Output, Tensor] | None = None
    """The network's output for a rotated view of each image, and each view's number of quarter turns (B,). It is set
    only if the objective has `needs_turned_views`."""

    @cached_property
    def relations(self) -> Relations:
        """How similar each pair of the batch's images should be, according to their labels."""
        return self._relations or Relations.of(self.labels)

    def embeddings(self) -> list[Tensor]:
        """Return the unit embeddings that this step's loss should be computed on.

        The list holds the one subspace that the schedule chose, or every subspace, or the concatenation of all
        subspaces.
        """
        if self.joined:
            return [self.output.joined()]
        return self.output.subspaces if self.learner is None else [self.output.subspaces[self.learner]]


class Objective(nn.Module):
    """The base class of objectives. A subclass implements `forward`, which returns the loss of a batch."""

    class Options(PartSettings):
        pass

    needs_every_subspace = False
    """True if the objective trains all subspaces at every step, and so rules out a schedule that trains only one."""
    takes_findings = False
    """True if the objective learns from `batch.relations`, and so supports images with several findings. For such an
    image, `batch.labels` names only the rarest finding."""
    needs_turned_views = False
    """True if each step must also embed a view of every image that is rotated by a random multiple of 90 degrees."""

    def __init__(self, options: Any, context: ObjectiveContext) -> None:
        super().__init__()
        self.options = options

    @classmethod
    def subspace_count(cls, options: Any, class_count: int) -> int | None:
        """Return the number of subspaces that the objective requires, or None if it works with any number."""
        return None

    @classmethod
    def options_for_data(cls, options: Any, class_count: int, kind: LabelKind) -> Any:
        """Return the objective's options, after filling in the defaults that depend on the labels.

        The run's `config.toml` records the result.
        """
        return options

    @classmethod
    def needs_emphasis(cls, options: Any) -> bool:
        """Return whether the network needs an `Emphasis` layer, which stretches embeddings towards their likely
        classes.

        If so, the objective must set that layer's weights in `before_validation`.
        """
        return False

    def forward(self, batch: Batch) -> Tensor:
        raise NotImplementedError

    def start(self, embed_a_batch: Callable[[TrainableStages], Output]) -> None:
        """Called once before the first training step. It is not called again when a training is resumed."""

    def inherit_weights(self, earlier: Network, classes: list[str]) -> None:
        """Called if the training starts from an earlier model, so that the objective can copy weights from that model.

        `classes` holds the class names of the new training.
        """

    def before_round(self, index: int, embed: Callable[[], TrainingSet], rng: np.random.Generator) -> list[Tensor]:
        """Called before each round.

        Return any tensors that this call may have changed. In a distributed training, the other processes then copy
        these tensors from rank 0.
        """
        return []

    def after_step(self, trainable: TrainableStages) -> None:
        """Called after the optimiser has updated the weights in each training step."""

    def before_validation(self, trainable: TrainableStages) -> None:
        """Called after the last step of each round. Any change that it makes to the network is validated and saved."""

    def parameter_groups(self) -> list[dict[str, Any]]:
        """Return optimiser groups for the objective's parameters that need a special learning rate or weight decay."""
        return []

    def weightings(self) -> list[list[float]]:
        """Return candidate weightings of the subspaces, from which validation chooses the best.

        A weighting lists each subspace's share of the similarity. If there are no candidates, the subspaces count
        equally.
        """
        return []


OBJECTIVES: Registry[Objective] = Registry("objective", Objective)
