"""Cross-entropy. The logits exist only in training; the embedding is the layer before them."""

from pydantic import Field
from torch import Tensor, nn

from lookalike.objectives.base import OBJECTIVES, Batch, Objective, ObjectiveContext
from lookalike.settings import Settings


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
