"""The objectives that learn only from labels: `metric`, `proxy` and `classifier`."""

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

_SIMILARITY_ERROR_WEIGHT = 4


class LossOptions(Settings):
    """The options of an objective that uses a metric loss and a miner."""

    loss: dict[str, Any] = Field(default={"name": "margin"})
    miner: dict[str, Any] | None = None
    loss_rate: PositiveFloat | None = None
    """The learning rate for the learned parameters of the loss, such as class boundaries or proxies."""


def group_without_decay(module: nn.Module, rate: float | None) -> list[dict[str, Any]]:
    """Return a list with one optimiser group for the module's trainable parameters, without weight decay.

    The group learns at `rate`, if that is given. The list is empty if the module has no trainable parameters.
    """
    parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
    return [{"params": parameters, "weight_decay": 0.0} | ({"lr": rate} if rate else {})] if parameters else []


def diversity_loss(subspaces: list[Tensor]) -> Tensor:
    """Return the diversity loss, which penalises similarity between different subspaces of the same image.

    It is eq. 4 of the A-grouping paper. As in the authors' code, whose constants it uses, the sum over pairs of the P
    subspaces is divided by P − 1.
    """
    stacked = torch.stack(subspaces, dim=1)
    penalties = softplus(2 * 25 * (stacked @ stacked.transpose(1, 2) - 0.5)).mean(dim=0)
    return penalties.triu(diagonal=1).sum() / (len(subspaces) - 1)


@OBJECTIVES.register("metric")
class MetricObjective(Objective):
    """Applies a metric loss to each subspace that a step trains, and optionally a diversity loss between subspaces."""

    class Options(LossOptions):
        diversity: float = Field(0.0, ge=0)

    takes_findings = True

    def __init__(self, options: Options, context: ObjectiveContext) -> None:
        super().__init__(options, context)
        sizes = context.trainable.sizes
        if options.diversity and (context.grows or len(set(sizes)) > 1):
            raise LookalikeError(
                "The diversity loss needs subspaces of equal size, but the subspaces of this training differ in size "
                "or will be split. Set objective.diversity = 0, or use a fixed number of subspaces that divides the "
                "size of the embedding."
            )
        # Each subspace gets a separate loss module, and the last module is for the concatenated embedding. If the
        # subspaces can be split, they all share one module.
        dims = [sum(sizes)] if context.grows or len(sizes) == 1 else [*sizes, sum(sizes)]
        losses = [MinedLoss.built_for(context, options.loss, options.miner, dim) for dim in dims]
        losses[0].check_batches(context.batch, context.class_count)
        if context.grows and losses[0].depends_on_size:
            raise LookalikeError(
                f"The loss {options.loss['name']} has learned parameters as wide as a subspace, but this schedule "
                "changes the width of the subspaces. Choose a loss without such parameters, or a schedule with a "
                "fixed number of subspaces."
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
        return group_without_decay(self.losses, self.options.loss_rate)


@OBJECTIVES.register("proxy")
class ProxyObjective(MetricObjective):
    """A metric loss, plus a classification loss on the cosine similarities to one learned proxy vector per class."""

    class Options(MetricObjective.Options):
        weight: PositiveFloat = 1.0
        scale: PositiveFloat = 10.0
        emphasis: float = Field(0.0, ge=0)
        """How strongly the finished model stretches an image's embedding towards the proxies of its likely classes. 0
        switches the stretching off."""
        sharpness: PositiveFloat = 20.0
        """The factor that turns cosine similarities to the proxies into logits, when the model estimates an image's
        likely classes for `emphasis`."""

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
        # A ranking loss is satisfied even if all similarities lie between 0.9 and 1, and the appearance subspace would
        # then outweigh such small differences. So the similarities are also pulled towards the relevance.
        return loss + _SIMILARITY_ERROR_WEIGHT * batch.relations.similarity_error(batch.output.joined())

    def parameter_groups(self) -> list[dict[str, Any]]:
        rate = self.options.loss_rate
        return super().parameter_groups() + ([{"params": [self.proxies], "lr": rate}] if rate else [])

    @torch.no_grad()
    def inherit_weights(self, earlier: Network, classes: list[str]) -> None:
        """Copy the proxy of each class that the earlier model also had, from that model's emphasis layer."""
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


@OBJECTIVES.register("classifier")
class ClassifierObjective(Objective):
    """Trains a linear classifier on the embedding with cross-entropy. The classifier exists only during training."""

    class Options(Settings):
        label_smoothing: float = Field(0.0, ge=0, lt=1)

    needs_every_subspace = takes_findings = True

    def __init__(self, options: Options, context: ObjectiveContext) -> None:
        super().__init__(options, context)
        self.logits = nn.Linear(sum(context.trainable.sizes), context.class_count)

    def forward(self, batch: Batch) -> Tensor:
        return batch.relations.loss_of(self.logits(batch.output.raw), self.options.label_smoothing)
