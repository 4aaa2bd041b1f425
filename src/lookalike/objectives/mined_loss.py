"""A loss with its miner, each either ours or pytorch-metric-learning's."""

from typing import Any

import torch
from torch import Tensor, nn

from lookalike.data.sampling import BatchSettings
from lookalike.errors import LookalikeError
from lookalike.objectives import pml
from lookalike.objectives.base import ObjectiveContext, Relations
from lookalike.objectives.losses import LOSSES, MINERS, TripletBasedLoss, Triplets
from lookalike.settings import Table, parse_settings


def build_own_loss(table: Table, class_count: int) -> Any:
    kind = LOSSES[table["name"]]
    options = parse_settings(kind.Options, {key: table[key] for key in table if key != "name"}, "objective.loss")
    return kind(options, class_count)


def batch_classes(context: ObjectiveContext) -> int:
    """How many class numbers a batch can hold."""
    return context._kind.batch_class_count(context.class_count)


class MinedLoss(nn.Module):
    def __init__(self, loss: Table, miner: Table | None, class_count: int, dim: int) -> None:
        super().__init__()
        name = str(loss.get("name"))
        self.is_own, self.depends_on_size = name in LOSSES, False
        if self.is_own:
            self.loss = build_own_loss(loss, class_count)
        else:
            kind = pml.find("loss", name, LOSSES)
            self.loss, self.depends_on_size = pml.build(kind, loss, class_count, dim), pml.depends_on_size(kind)

        if miner and self.is_own and not isinstance(self.loss, TripletBasedLoss):
            raise LookalikeError(f"The {name} loss uses every pair of a batch, so it takes no miner. Leave that out.")
        self.miner: Any = miner and _build_miner(miner, class_count, dim)

    @classmethod
    def built_for(cls, context: ObjectiveContext, loss: Table, miner: Table | None, dim: int) -> "MinedLoss":
        built, kind = cls(loss, miner, batch_classes(context), dim), context._kind
        if kind.is_graded and (not built.is_own or isinstance(built.miner, nn.Module)):
            raise LookalikeError(
                f"pytorch-metric-learning's losses and miners know only whether two classes are equal, so they cannot "
                f"learn {kind.name}. Choose a loss from {', '.join(LOSSES)}, and a miner from {', '.join(MINERS)}."
            )
        return built

    def check_batches(self, batch: BatchSettings, class_count: int) -> None:
        """Refuse now what the first step would."""
        pml.check_batches(self.loss, batch, class_count)

    def forward(self, embeddings: Tensor, relations: Relations) -> Tensor:
        labels = relations.classes  # All that pytorch-metric-learning's parts can take.
        of_loss = relations if self.is_own else labels
        pml.check_batch(self.loss, labels)
        if not self.miner:
            return self._loss(embeddings, of_loss)
        try:
            mined = self.miner(embeddings, labels if isinstance(self.miner, nn.Module) else relations)
        except (AssertionError, NotImplementedError) as error:
            raise LookalikeError(
                f"{type(self.miner).__name__} cannot mine these batches. Choose another miner."
            ) from error
        if isinstance(mined, Triplets) and not self.is_own:
            mined = tuple(rows[mined.valid] for rows in (mined.anchors, mined.positives, mined.negatives))
        elif self.is_own and not isinstance(mined, Triplets):
            from pytorch_metric_learning.utils.loss_and_miner_utils import convert_to_triplets

            anchors, positives, negatives = convert_to_triplets(mined, labels, t_per_anchor="all")
            mined = Triplets(anchors, positives, negatives, torch.ones_like(anchors, dtype=torch.bool))
        return self._loss(embeddings, of_loss, mined)

    def _loss(self, embeddings: Tensor, *arguments: Any) -> Tensor:
        try:
            # With nothing to learn from, some of pytorch-metric-learning's losses return a plain 0.
            return self.loss(embeddings, *arguments) + 0 * embeddings.sum()
        except (NotImplementedError, TypeError, ValueError) as error:
            raise LookalikeError(
                f"{type(self.loss).__name__} cannot learn from one batch of labelled embeddings "
                f"{'with this miner ' if self.miner else ''}({error}). Choose another loss."
            ) from error


def _build_miner(table: Table, class_count: int, dim: int) -> Any:
    name = str(table.get("name"))
    if name not in MINERS:
        return pml.build(pml.find("miner", name, MINERS), table, class_count, dim)
    if len(table) > 1:
        raise LookalikeError(f"The {name} miner has no options. Remove them from objective.miner.")
    return MINERS[name]
