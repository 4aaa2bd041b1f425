"""Choosing triplets. Every shape is fixed, so that a GPU never has to wait for the CPU.

With findings or grades, an anchor's classmates are the most relevant images of its batch.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from lookalike.objectives.relations import Relations
from lookalike.objectives.sphere import distances, log_inverse_density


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
