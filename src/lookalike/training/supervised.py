"""One network and one loss on the loop: the U-Net, and the classifiers that it is compared with."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor, nn

from lookalike.config.effort import seconds_of
from lookalike.config.segmenter import VALIDATIONS, SegmentSettings, segmenter_budget, segmenter_optimiser
from lookalike.networks.devices import Runtime, seeded
from lookalike.networks.distributed import ProcessGroup
from lookalike.training.loop import Deadline, Loop, OpenRound
from lookalike.training.optimiser import build_optimiser


class SupervisedLoop(Loop):
    advice = "Lower the rate with --set rate=…."

    def __init__(
        self,
        name: str,
        model: nn.Module,
        pretrained: nn.Module | None,
        loss_of: Callable[[Any, np.random.Generator], Tensor],
        settings: SegmentSettings,
        images: int,
        runtime: Runtime,
        validate: Callable[[int], dict[str, float]] | None = None,
    ) -> None:
        """`loss_of` takes the model, and draws a batch. `validate` takes the steps so far, and gives a `score`."""
        rates = segmenter_optimiser(settings)
        super().__init__(segmenter_budget(settings, images), rates, settings.seed, ProcessGroup(), runtime)
        self.step_purpose, self.model, self._loss_of, self._validate = name, model, loss_of, validate
        gentle = dict.fromkeys(pretrained.parameters() if pretrained else ())
        fresh = [parameter for parameter in model.parameters() if parameter not in gentle]
        self.optimiser = build_optimiser(
            rates, [{"params": list(gentle), "lr": rates.backbone_rate}, {"params": fresh}]
        )

    def deadline(self, at: float) -> Deadline | None:
        """With the time of a step, measured on a copy."""
        if not self.budget.is_timed:
            return None
        spare = copy.deepcopy(self.model).train()

        def step() -> Tensor:
            (loss := self._loss_of(spare, rng)).backward()
            return loss

        with seeded(self.seed, "measuring") as rng:
            return Deadline(at, seconds_of(step), 0)

    def _step(self, number: int, rng: np.random.Generator) -> Tensor:
        self.scaler.scale(loss := self._loss_of(self.model, rng)).backward()
        self._update_weights()
        return loss.detach()

    def _progress(self, index: int, current: OpenRound) -> float:
        if self.budget.round_steps:
            return max(self.steps_done, 0.5) / sum(self.budget.round_steps)
        return super()._progress(index, current)

    def _end_round(self, index: int) -> dict[str, Any]:
        rounds_left, metrics = self.rounds - 1 - index, {}
        kept = rounds_left == 0
        if self._validate and rounds_left % max(1, self.rounds // VALIDATIONS) == 0:
            metrics = self._validate(self.steps_done)
            kept = all(metrics["score"] >= past.metrics["score"] for past in self.history if past.kept)
        if kept:
            self._keep_weights()
        return {"metrics": metrics, "kept": kept}
