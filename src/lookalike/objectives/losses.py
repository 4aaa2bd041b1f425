"""The metric losses and miners of the papers, on unit vectors."""

from dataclasses import dataclass
from typing import Any

import torch
from pydantic import PositiveFloat
from torch import Tensor, nn
from torch.nn.functional import relu, softplus

from lookalike.objectives.base import Relations
from lookalike.settings import Settings

# --- Distances between unit vectors.

_NEAREST = 0.5


def distances(first: Tensor, second: Tensor) -> Tensor:
    """(M, D) and (N, D) to (M, N). The small constant keeps the gradient finite at 0."""
    return ((2 - 2 * first @ second.T).clamp(min=0) + 1e-8).sqrt()


def log_inverse_density(distance: Tensor, dim: int) -> Tensor:
    """ln 1/q(d), up to a constant, where q is the density of distances between random unit vectors (DiVA §3.2)."""
    distance = distance.clamp(min=_NEAREST)
    return -(dim - 2) * distance.log() - (dim - 3) / 2 * torch.log((1 - distance**2 / 4).clamp(min=1e-8))


# --- Choosing triplets. Every shape is fixed, so that a GPU never has to wait for the CPU.
#
# With findings or grades, an anchor's classmates are the most relevant images of its batch.


@dataclass(frozen=True)
class Triplets:
    """Rows of the batch, each (T,)."""

    anchors: Tensor
    positives: Tensor
    negatives: Tensor
    valid: Tensor
    """False where the anchor had no positive or no negative to choose from."""


def draw(log_weights: Tensor, allowed: Tensor) -> Tensor:
    """One allowed column per row, in proportion to its weight. The Gumbel trick cannot underflow, as a softmax can."""
    noise = -torch.log(-torch.log(torch.rand_like(log_weights).clamp(1e-20, 1 - 1e-7)))
    return (log_weights + noise).masked_fill(~allowed, -torch.inf).argmax(dim=1)


def distance_weighted(embeddings: Tensor, relations: Relations) -> Triplets:
    """A random classmate, and a negative drawn so that all distances are equally likely."""
    classmates, others = relations.partners()
    weights = _inverse_density(embeddings) + relations.log_unlikeness()
    return _triplets(draw(torch.zeros_like(weights), classmates), draw(weights, others), classmates, others)


def semi_hard(embeddings: Tensor, relations: Relations) -> Triplets:
    """A random classmate, and the nearest negative beyond it, or else the farthest one."""
    classmates, others = relations.partners()
    distance = distances(embeddings, embeddings).detach()
    positives = draw(torch.zeros_like(distance), classmates)
    beyond = distance > distance.gather(1, positives[:, None])
    preference = torch.where(beyond, 5 - distance, distance).masked_fill(~others, -torch.inf)
    return _triplets(positives, preference.argmax(dim=1), classmates, others)


def uniform(embeddings: Tensor, relations: Relations) -> Triplets:
    classmates, others = relations.partners()
    even = embeddings.new_zeros(classmates.shape)
    return _triplets(draw(even, classmates), draw(relations.log_unlikeness(), others), classmates, others)


def class_shared(embeddings: Tensor, relations: Relations) -> Triplets:
    """Three different classes, both partners drawn by distance (DiVA eq. 3)."""
    _, others = relations.partners()
    weights = _inverse_density(embeddings)
    negatives = draw(weights, others)
    third_class = others & others[negatives]
    return _triplets(draw(weights, third_class), negatives, third_class, others)


def intra_class(embeddings: Tensor, relations: Relations, images: Tensor) -> Triplets:
    """Three different images of one class, at random (DiVA eq. 4)."""
    different = images[:, None] != images
    classmates = relations.partners()[0] & different
    even = embeddings.new_zeros(classmates.shape)
    positives = draw(even, classmates)
    third_image = classmates & different[positives]
    return _triplets(positives, draw(even, third_image), classmates, third_image)


MINERS = {"distance-weighted": distance_weighted, "semi-hard": semi_hard, "random": uniform}


def _inverse_density(embeddings: Tensor) -> Tensor:
    return log_inverse_density(distances(embeddings, embeddings).detach(), embeddings.shape[1])


def _triplets(positives: Tensor, negatives: Tensor, may_be_positive: Tensor, may_be_negative: Tensor) -> Triplets:
    anchors = torch.arange(len(positives), device=positives.device)
    return Triplets(anchors, positives, negatives, may_be_positive.any(dim=1) & may_be_negative.any(dim=1))


# --- The papers' four metric losses and the default one, on unit vectors.


class TripletBasedLoss(nn.Module):
    def __init__(self, options: Any, class_count: int) -> None:
        super().__init__()
        self.options = options

    def forward(self, embeddings: Tensor, relations: Relations, triplets: Triplets) -> Tensor:
        distance = distances(embeddings, embeddings)
        near, far = distance[triplets.anchors, triplets.positives], distance[triplets.anchors, triplets.negatives]
        terms = self.terms(near, far, relations.classes[triplets.anchors]) * triplets.valid
        return terms.sum() / self.counted(terms, triplets.valid).sum().clamp(min=1)

    def terms(self, near: Tensor, far: Tensor, classes: Tensor) -> Tensor:
        raise NotImplementedError

    def counted(self, terms: Tensor, valid: Tensor) -> Tensor:
        return valid


class ContrastiveLoss(TripletBasedLoss):
    """A-grouping, table 1."""

    class Options(Settings):
        margin: PositiveFloat = 1.0

    def terms(self, near: Tensor, far: Tensor, classes: Tensor) -> Tensor:
        return near + relu(self.options.margin - far)


class TripletLoss(TripletBasedLoss):
    """DiVA eq. 1, on squared distances as in its code."""

    class Options(Settings):
        margin: PositiveFloat = 0.2

    def terms(self, near: Tensor, far: Tensor, classes: Tensor) -> Tensor:
        return relu(near**2 - far**2 + self.options.margin)


class MarginLoss(TripletBasedLoss):
    """ADSL eq. 4, divided by the number of triplets that have an active term."""

    class Options(Settings):
        margin: PositiveFloat = 0.2
        boundary: PositiveFloat = 1.2
        learn_boundary: bool = False
        """Learn one for each class."""

    def __init__(self, options: Options, class_count: int) -> None:
        super().__init__(options, class_count)
        self.boundaries = nn.Parameter(torch.full((class_count,), options.boundary), options.learn_boundary)

    def terms(self, near: Tensor, far: Tensor, classes: Tensor) -> Tensor:
        boundary, margin = self.boundaries[classes], self.options.margin
        return relu(near - boundary + margin) + relu(boundary - far + margin)

    def counted(self, terms: Tensor, valid: Tensor) -> Tensor:
        return terms > 0


class BinomialLoss(nn.Module):
    """Binomial deviance over all pairs (A-grouping, table 1, whose two costs are printed the wrong way round)."""

    class Options(Settings):
        margin: float = 0.5
        scale: PositiveFloat = 2.0
        negative_cost: PositiveFloat = 25.0

    def __init__(self, options: Options, class_count: int) -> None:
        super().__init__()
        self.options = options

    def forward(self, embeddings: Tensor, relations: Relations, triplets: None = None) -> Tensor:
        excess = self.options.scale * (embeddings @ embeddings.T - self.options.margin)
        alike, unlike = relations.relevance, (1 - relations.relevance) * relations.known
        pull, push = softplus(-excess) * alike, softplus(self.options.negative_cost * excess) * unlike
        return pull.sum() / alike.sum() + push.sum() / unlike.sum().clamp(min=1)


class SupervisedContrastiveLoss(nn.Module):
    """Khosla et al. (2020), eq. 2. pytorch-metric-learning's has the same value, but makes a GPU wait.

    A partner counts by its relevance, and competes only with images that are no more relevant, as in Zha et al.'s
    Rank-N-Contrast (2023). For unrelated classes that is the same loss.
    """

    class Options(Settings):
        temperature: PositiveFloat = 0.1

    def __init__(self, options: Options, class_count: int) -> None:
        super().__init__()
        self.options = options

    def forward(self, embeddings: Tensor, relations: Relations, triplets: None = None) -> Tensor:
        weights, ignored = relations.to_others, (~relations.known).fill_diagonal_(True)
        logits = (embeddings @ embeddings.T / self.options.temperature).masked_fill(ignored, -1e9)
        logs = _among_no_more_relevant(logits, weights) if relations.kind.is_graded else logits.log_softmax(dim=1)
        terms = -(logs * weights).sum(dim=1) / weights.sum(dim=1).clamp(min=1)
        return terms.sum() / weights.any(dim=1).sum().clamp(min=1)


def _among_no_more_relevant(logits: Tensor, relevance: Tensor) -> Tensor:
    """(B, B): the log-softmax of each entry, over those of its row whose relevance is at most its own."""
    levels, order = relevance.sort(dim=1)
    last_of_level = torch.searchsorted(levels, relevance, right=True) - 1
    return logits - logits.float().gather(1, order).logcumsumexp(dim=1).gather(1, last_of_level)


LOSSES: dict[str, Any] = {
    "contrastive": ContrastiveLoss,
    "triplet": TripletLoss,
    "margin": MarginLoss,
    "binomial": BinomialLoss,
    "supcon": SupervisedContrastiveLoss,
}
