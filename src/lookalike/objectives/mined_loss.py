"""A metric loss combined with its miner. Each may be built in or come from pytorch-metric-learning."""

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
    """Build the built-in loss that a config table names, with the options in that table."""
    kind = LOSSES[table["name"]]
    options = parse_settings(kind.Options, {key: table[key] for key in table if key != "name"}, "objective.loss")
    return kind(options, class_count)


def batch_classes(context: ObjectiveContext) -> int:
    """Return how many different class numbers can occur in the batches of a training."""
    return context._kind.batch_class_count(context.class_count)


class MinedLoss(nn.Module):
    """A metric loss with an optional miner, which converts between the built-in forms and pytorch-metric-learning's."""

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
            raise LookalikeError(
                f"The {name} loss uses every pair of images in a batch, so it takes no miner. Leave out --miner."
            )
        self.miner: Any = miner and _build_miner(miner, class_count, dim)

    @classmethod
    def built_for(cls, context: ObjectiveContext, loss: Table, miner: Table | None, dim: int) -> "MinedLoss":
        """Build the loss and miner for a training, or raise an error if they cannot learn from its kind of label."""
        built, kind = cls(loss, miner, batch_classes(context), dim), context._kind
        if kind.is_graded and (not built.is_own or isinstance(built.miner, nn.Module)):
            raise LookalikeError(
                f"pytorch-metric-learning's losses and miners know only whether two classes are equal, so they cannot "
                f"learn {kind.name}. Choose a loss from {', '.join(LOSSES)}, and a miner from {', '.join(MINERS)}."
            )
        return built

    def check_batches(self, batch: BatchSettings, class_count: int) -> None:
        """Raise an error before the training starts if the loss cannot work with batches of this composition."""
        pml.check_batches(self.loss, batch, class_count)

    def forward(self, embeddings: Tensor, relations: Relations) -> Tensor:
        # The losses and miners of pytorch-metric-learning accept only class numbers.
        labels = relations.classes
        loss_targets = relations if self.is_own else labels
        pml.check_batch(self.loss, labels)
        if not self.miner:
            return self._loss(embeddings, loss_targets)
        try:
            mined = self.miner(embeddings, labels if isinstance(self.miner, nn.Module) else relations)
        except (AssertionError, NotImplementedError) as error:
            raise LookalikeError(
                f"The miner {type(self.miner).__name__} does not work with the batches of this training. Choose "
                "another --miner."
            ) from error
        if isinstance(mined, Triplets) and not self.is_own:
            mined = tuple(rows[mined.valid] for rows in (mined.anchors, mined.positives, mined.negatives))
        elif self.is_own and not isinstance(mined, Triplets):
            from pytorch_metric_learning.utils.loss_and_miner_utils import convert_to_triplets

            anchors, positives, negatives = convert_to_triplets(mined, labels, t_per_anchor="all")
            mined = Triplets(anchors, positives, negatives, torch.ones_like(anchors, dtype=torch.bool))
        return self._loss(embeddings, loss_targets, mined)

    def _loss(self, embeddings: Tensor, *arguments: Any) -> Tensor:
        try:
            # If a batch has no usable pair, some of pytorch-metric-learning's losses return the number 0. The added
            # term turns that into a tensor with a gradient.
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
