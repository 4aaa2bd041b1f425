"""A metric loss, and beside it cross-entropy on the cosines to one learned proxy for each class."""

from typing import Any

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor, nn
from torch.nn.functional import normalize

from lookalike.data.labels import LabelKind
from lookalike.models.network import Network
from lookalike.models.trainable_stages import TrainableStages
from lookalike.objectives.base import OBJECTIVES, Batch, ObjectiveContext
from lookalike.objectives.metric import MetricObjective
from lookalike.settings import updated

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
