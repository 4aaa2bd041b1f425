"""How alike the images of a batch should be. Losses and miners ask this, and compare no labels."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from lookalike.data.labels import UNKNOWN, Classes, LabelKind, Labels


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
