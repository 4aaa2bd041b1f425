"""The papers' four metric losses and the default one, on unit vectors."""

from typing import Any

import torch
from pydantic import PositiveFloat
from torch import Tensor, nn
from torch.nn.functional import relu, softplus

from lookalike.objectives.mining import Triplets
from lookalike.objectives.relations import Relations
from lookalike.objectives.sphere import distances
from lookalike.settings import Settings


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
