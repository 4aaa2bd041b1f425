"""The objectives that learn from labels alone: metric, proxy and classifier."""

from typing import Any

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor, nn
from torch.nn.functional import normalize, softplus

from lookalike.data.labels import LabelKind
from lookalike.errors import LookalikeError
from lookalike.networks.network import Network
from lookalike.networks.stages import TrainableStages
from lookalike.objectives.base import OBJECTIVES, Batch, Objective, ObjectiveContext
from lookalike.objectives.mined_loss import MinedLoss
from lookalike.settings import Settings, updated

# --- A metric loss on each subspace being trained, and optionally A-grouping's diversity loss between them.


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


# --- A metric loss, and beside it cross-entropy on the cosines to one learned proxy for each class.

_WEIGHT_OF_THE_SCALE = 4


@OBJECTIVES.register("proxy")
class ProxyObjective(MetricObjective):
    class Options(MetricObjective.Options):
        weight: PositiveFloat = 1.0
        scale: PositiveFloat = 10.0
        emphasis: float = Field(0.0, ge=0)
        """How far the finished model stretches an embedding along the proxies of its likely classes."""
        sharpness: PositiveFloat = 20.0
        """The scale of the cosines when emphasis judges how likely a class is."""

    needs_every_subspace = True

    @classmethod
    def options_for_data(cls, options: Any, class_count: int, kind: LabelKind) -> Any:
        return updated(options, emphasis=kind.usable_emphasis(options.emphasis))

    @classmethod
    def needs_emphasis(cls, options: Options) -> bool:
        return options.emphasis > 0

    def __init__(self, options: Options, context: ObjectiveContext) -> None:
        super().__init__(options, context)
        dim = sum(context.trainable.sizes)
        self.proxies = nn.Parameter(torch.randn(context.class_count, dim) / dim**0.5)

    def forward(self, batch: Batch) -> Tensor:
        logits = self.options.scale * normalize(batch.output.raw) @ normalize(self.proxies).T
        loss = super().forward(batch) + self.options.weight * batch.relations.loss_of(logits)
        if not batch.relations.kind.is_graded:
            return loss
        # A ranking is content with similarities from 0.9 to 1, which the appearance subspace would drown.
        return loss + _WEIGHT_OF_THE_SCALE * batch.relations.gap_to(batch.output.joined())

    def parameter_groups(self) -> list[dict[str, Any]]:
        rate = self.options.loss_rate
        return super().parameter_groups() + ([{"params": [self.proxies], "lr": rate}] if rate else [])

    @torch.no_grad()
    def inherit_weights(self, earlier: Network, classes: list[str]) -> None:
        """Each class that the earlier model knew keeps its proxy, which that model stored in its emphasis layer."""
        if earlier.trainable.emphasis is None:
            return
        known = dict(zip(earlier.description.classes, earlier.trainable.emphasis.directions, strict=True))
        for proxy, name in zip(self.proxies, classes, strict=True):
            if name in known and known[name].shape == proxy.shape:
                proxy.copy_(known[name])

    def before_validation(self, trainable: TrainableStages) -> None:
        if trainable.emphasis is not None:
            strength, sharpness = torch.tensor([self.options.emphasis, self.options.sharpness])
            directions = normalize(self.proxies.detach())
            trainable.emphasis.load_state_dict({"directions": directions, "strength": strength, "sharpness": sharpness})


# --- Cross-entropy. The logits exist only in training; the embedding is the layer before them.


@OBJECTIVES.register("classifier")
class ClassifierObjective(Objective):
    class Options(Settings):
        label_smoothing: float = Field(0.0, ge=0, lt=1)

    needs_every_subspace = takes_findings = True

    def __init__(self, options: Options, context: ObjectiveContext) -> None:
        super().__init__(options, context)
        self.logits = nn.Linear(sum(context.trainable.sizes), context.class_count)

    def forward(self, batch: Batch) -> Tensor:
        return batch.relations.loss_of(self.logits(batch.output.raw), self.options.label_smoothing)
