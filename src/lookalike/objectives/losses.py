"""The built-in metric losses and triplet miners, which all take embeddings of unit length.

The number of triplets that a miner returns depends only on the size of the batch, so the CPU never has to wait for the
GPU. With findings or grades, the images that are most relevant to an anchor count as its class.
"""

from dataclasses import dataclass
from typing import Any

import torch
from pydantic import PositiveFloat
from torch import Tensor, nn
from torch.nn.functional import relu, softplus

from lookalike.objectives.base import Relations
from lookalike.settings import Settings

# Miners do not favour a negative for being nearer than this, because the gradient of so near a pair is mostly noise.
_MIN_MINED_DISTANCE = 0.5


def distances(first: Tensor, second: Tensor) -> Tensor:
    """Return the Euclidean distances (M, N) between two sets of unit vectors, (M, D) and (N, D).

    A small constant keeps the gradient finite at a distance of 0.
    """
    return ((2 - 2 * first @ second.T).clamp(min=0) + 1e-8).sqrt()


def log_inverse_density(distance: Tensor, dim: int) -> Tensor:
    """Return ln(1/q(d)) up to a constant, where q is the density of the distance d between random unit vectors.

    Sampling negatives with these log-weights makes all distances equally likely (DiVA §3.2).
    """
    distance = distance.clamp(min=_MIN_MINED_DISTANCE)
    return -(dim - 2) * distance.log() - (dim - 3) / 2 * torch.log((1 - distance**2 / 4).clamp(min=1e-8))


@dataclass(frozen=True)
class Triplets:
    """T triplets of an anchor, a positive and a negative, as three tensors (T,) of indices into the batch."""

    anchors: Tensor
    positives: Tensor
    negatives: Tensor
    valid: Tensor
    """Whether each triplet counts in the loss. It is false if the batch had no positive or no negative for the
    anchor."""


def draw(log_weights: Tensor, allowed: Tensor) -> Tensor:
    """Sample one allowed column in each row, with a probability in proportion to its weight, and return the indices.

    It uses the Gumbel-max trick, because a softmax of the log-weights could underflow.
    """
    noise = -torch.log(-torch.log(torch.rand_like(log_weights).clamp(1e-20, 1 - 1e-7)))
    return (log_weights + noise).masked_fill(~allowed, -torch.inf).argmax(dim=1)


def distance_weighted(embeddings: Tensor, relations: Relations) -> Triplets:
    """Give each anchor a random positive, and a negative that is sampled so that all distances are equally likely."""
    is_positive, is_negative = relations.partners()
    weights = _inverse_density(embeddings) + relations.log_negative_weights()
    return _triplets(draw(torch.zeros_like(weights), is_positive), draw(weights, is_negative), is_positive, is_negative)


def semi_hard(embeddings: Tensor, relations: Relations) -> Triplets:
    """Give each anchor a random positive, and the nearest negative that is farther away than that positive.

    If no negative is farther away, the farthest negative is used.
    """
    is_positive, is_negative = relations.partners()
    distance = distances(embeddings, embeddings).detach()
    positives = draw(torch.zeros_like(distance), is_positive)
    beyond = distance > distance.gather(1, positives[:, None])
    preference = torch.where(beyond, 5 - distance, distance).masked_fill(~is_negative, -torch.inf)
    return _triplets(positives, preference.argmax(dim=1), is_positive, is_negative)


def uniform(embeddings: Tensor, relations: Relations) -> Triplets:
    """Give each anchor a random positive and a random negative, regardless of their distances."""
    is_positive, is_negative = relations.partners()
    equal_weights = embeddings.new_zeros(is_positive.shape)
    return _triplets(
        draw(equal_weights, is_positive), draw(relations.log_negative_weights(), is_negative), is_positive, is_negative
    )


def nearest(embeddings: Tensor, relations: Relations) -> Triplets:
    """Pair each anchor's positives with its nearest negatives, both in the batch's order, as ADSL's and DCML's code do.

    An anchor gets as many negatives as the average anchor has positives. A negative that is nearer than 0.5 is taken
    only if there are too few others. In that case the authors' code may also take a classmate or the anchor itself.
    """
    is_positive, is_negative = relations.partners()
    distance, size = distances(embeddings, embeddings).detach(), len(embeddings)
    # No distance exceeds 2, so adding 2 puts the negatives that are too near behind all others.
    cost = (distance + 2 * (distance < _MIN_MINED_DISTANCE)).masked_fill(~is_negative, torch.inf)
    ranks = cost.argsort(dim=1, stable=True).argsort(dim=1)
    is_taken = is_negative & (ranks < (is_positive.sum() // size).clamp(min=1))
    positives, negatives = ((~mask).int().argsort(dim=1, stable=True) for mask in (is_positive, is_taken))
    valid = is_positive.gather(1, positives) & is_taken.gather(1, negatives)
    anchors = torch.arange(size, device=embeddings.device)[:, None].expand(size, size)
    return Triplets(anchors.flatten(), positives.flatten(), negatives.flatten(), valid.flatten())


def with_shuffled_labels(embeddings: Tensor, relations: Relations) -> Triplets:
    """Return the triplets of the shared task in DiVA's published runs, which mine by distance under shuffled labels.

    The positive is thus a random image, and the negative may be a classmate of the anchor.
    """
    order = torch.rand_like(embeddings[:, 0]).argsort()
    relevance, known = (pairs[order][:, order] for pairs in (relations.relevance, relations.known))
    shuffled = Relations(relations.classes[order], relevance, known, relations.targets[order], relations.kind)
    return distance_weighted(embeddings, shuffled)


def class_shared(embeddings: Tensor, relations: Relations) -> Triplets:
    """Return triplets of three different classes, whose partners are sampled by distance (DiVA eq. 3)."""
    _, is_negative = relations.partners()
    weights = _inverse_density(embeddings)
    negatives = draw(weights, is_negative)
    third_class = is_negative & is_negative[negatives]
    return _triplets(draw(weights, third_class), negatives, third_class, is_negative)


def intra_class(embeddings: Tensor, relations: Relations, images: Tensor) -> Triplets:
    """Return random triplets of three different images that all have the same class (DiVA eq. 4)."""
    different = images[:, None] != images
    is_positive = relations.partners()[0] & different
    equal_weights = embeddings.new_zeros(is_positive.shape)
    positives = draw(equal_weights, is_positive)
    third_image = is_positive & different[positives]
    return _triplets(positives, draw(equal_weights, third_image), is_positive, third_image)


def intra_class_with_repeats(embeddings: Tensor, relations: Relations) -> Triplets:
    """Return the triplets of the intra-class task in DiVA's published runs.

    Each triplet picks one of the batch's classes at random, and draws three of its images with replacement.
    """
    same_class = relations.partners()[0].fill_diagonal_(True)
    equal_weights = embeddings.new_zeros(same_class.shape)
    anchors = draw(equal_weights - same_class.sum(dim=1).log(), torch.ones_like(same_class))
    positives, negatives = (draw(equal_weights, same_class[anchors]) for _ in range(2))
    return Triplets(anchors, positives, negatives, torch.ones_like(anchors, dtype=torch.bool))


MINERS = {"distance-weighted": distance_weighted, "semi-hard": semi_hard, "nearest": nearest, "random": uniform}


def _inverse_density(embeddings: Tensor) -> Tensor:
    return log_inverse_density(distances(embeddings, embeddings).detach(), embeddings.shape[1])


def _triplets(positives: Tensor, negatives: Tensor, may_be_positive: Tensor, may_be_negative: Tensor) -> Triplets:
    anchors = torch.arange(len(positives), device=positives.device)
    return Triplets(anchors, positives, negatives, may_be_positive.any(dim=1) & may_be_negative.any(dim=1))


class TripletBasedLoss(nn.Module):
    """The base class of losses that average one term for each mined triplet."""

    def __init__(self, options: Any, class_count: int) -> None:
        super().__init__()
        self.options = options

    def forward(self, embeddings: Tensor, relations: Relations, triplets: Triplets) -> Tensor:
        distance = distances(embeddings, embeddings)
        near, far = distance[triplets.anchors, triplets.positives], distance[triplets.anchors, triplets.negatives]
        terms = self.terms(near, far, relations.classes[triplets.anchors]) * triplets.valid
        return terms.sum() / self.counted(terms, triplets.valid).sum().clamp(min=1)

    def terms(self, near: Tensor, far: Tensor, classes: Tensor) -> Tensor:
        """Return each triplet's loss, from the anchor's distances to the positive (`near`) and the negative (`far`)."""
        raise NotImplementedError

    def counted(self, terms: Tensor, valid: Tensor) -> Tensor:
        """Return a mask of the triplets that count in the denominator of the mean loss."""
        return valid


class ContrastiveLoss(TripletBasedLoss):
    """The contrastive loss, as table 1 of the A-grouping paper defines it."""

    class Options(Settings):
        margin: PositiveFloat = 1.0

    def terms(self, near: Tensor, far: Tensor, classes: Tensor) -> Tensor:
        return near + relu(self.options.margin - far)


class TripletLoss(TripletBasedLoss):
    """The triplet loss (DiVA eq. 1). It uses squared distances, as the code of DiVA's authors does."""

    class Options(Settings):
        margin: PositiveFloat = 0.2

    def terms(self, near: Tensor, far: Tensor, classes: Tensor) -> Tensor:
        return relu(near**2 - far**2 + self.options.margin)


class MarginLoss(TripletBasedLoss):
    """The margin loss (ADSL eq. 4), averaged over the triplets whose loss is not zero."""

    class Options(Settings):
        margin: PositiveFloat = 0.2
        boundary: PositiveFloat = 1.2
        learn_boundary: bool = False
        """Whether to learn, for each class, the boundary distance that separates positives from negatives."""

    def __init__(self, options: Options, class_count: int) -> None:
        super().__init__(options, class_count)
        self.boundaries = nn.Parameter(torch.full((class_count,), options.boundary), options.learn_boundary)

    def terms(self, near: Tensor, far: Tensor, classes: Tensor) -> Tensor:
        boundary, margin = self.boundaries[classes], self.options.margin
        return relu(near - boundary + margin) + relu(boundary - far + margin)

    def counted(self, terms: Tensor, valid: Tensor) -> Tensor:
        return terms > 0


class BinomialLoss(nn.Module):
    """The binomial deviance loss over all pairs of images in a batch.

    It follows table 1 of the A-grouping paper, except that the table swaps the costs of positive and negative pairs by
    mistake.
    """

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
    """The supervised contrastive loss of Khosla et al. (2020), eq. 2, extended to graded relevance.

    Each positive is weighted by its relevance to the anchor, and competes only with images that are no more relevant,
    as in Rank-N-Contrast (Zha et al., 2023). For plain classes the result equals pytorch-metric-learning's loss, which
    is not used because it synchronises with the GPU.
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
    """Return the log-softmax (B, B) of each logit, taken over the entries of its row that have no higher relevance."""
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
