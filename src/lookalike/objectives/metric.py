"""A metric loss on each subspace being trained, and optionally A-grouping's diversity loss between them."""

from typing import Any

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor, nn
from torch.nn.functional import softplus

from lookalike.errors import LookalikeError
from lookalike.objectives.base import OBJECTIVES, Batch, Objective, ObjectiveContext
from lookalike.objectives.mined_loss import MinedLoss
from lookalike.settings import Settings


class LossOptions(Settings):
    loss: dict[str, Any] = Field(default={"name": "margin"})
    miner: dict[str, Any] | None = None
    loss_rate: PositiveFloat | None = None
    """The learning rate of a loss's own parameters, such as boundaries or proxies."""


def own_group(module: nn.Module, rate: float | None) -> list[dict[str, Any]]:
    """An optimiser group with no decay, at `rate` if one is given."""
    parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
    return [{"params": parameters, "weight_decay": 0.0} | ({"lr": rate} if rate else {})] if parameters else []


def diversity_loss(subspaces: list[Tensor]) -> Tensor:
    """A-grouping eq. 4, with its code's constants, summed over pairs and divided by P − 1 as there."""
    stacked = torch.stack(subspaces, dim=1)
    penalties = softplus(2 * 25 * (stacked @ stacked.transpose(1, 2) - 0.5)).mean(dim=0)
    return penalties.triu(diagonal=1).sum() / (len(subspaces) - 1)


@OBJECTIVES.register("metric")
class MetricObjective(Objective):
    class Options(LossOptions):
        diversity: float = Field(0.0, ge=0)

    takes_findings = True

    def __init__(self, options: Options, context: ObjectiveContext) -> None:
        super().__init__(options, context)
        sizes = context.trainable.sizes
        if options.diversity and (context.grows or len(set(sizes)) > 1):
            raise LookalikeError(
                "The diversity loss compares subspaces of equal size, and these differ or will be split. "
                "Set objective.diversity = 0, or use a fixed number of subspaces that divides the dimension."
            )
        # One for each subspace, and the last for the joined embedding. Growing subspaces all share one.
        dims = [sum(sizes)] if context.grows or len(sizes) == 1 else [*sizes, sum(sizes)]
        losses = [MinedLoss.built_for(context, options.loss, options.miner, dim) for dim in dims]
        losses[0].check_batches(context.batch, context.class_count)
        if context.grows and losses[0].depends_on_size:
            raise LookalikeError(
                f"The loss {options.loss['name']} has parameters as wide as a subspace, and this schedule changes "
                "that width. Use a loss without them, or a fixed number of subspaces."
            )
        self.losses = nn.ModuleList(losses)

    def forward(self, batch: Batch) -> Tensor:
        first = len(self.losses) - 1 if batch.joined or len(self.losses) == 1 else batch.learner or 0
        terms = [
            self.losses[min(first + index, len(self.losses) - 1)](embeddings, batch.relations)
            for index, embeddings in enumerate(batch.embeddings())
        ]
        loss = torch.stack(terms).mean()
        if self.options.diversity and len(batch.output.subspaces) > 1:
            loss = loss + self.options.diversity * diversity_loss(batch.output.subspaces)
        return loss

    def parameter_groups(self) -> list[dict[str, Any]]:
        return own_group(self.losses, self.options.loss_rate)
