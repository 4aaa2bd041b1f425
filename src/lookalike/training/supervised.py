"""The training loop for one network with one loss, which trains the U-Net and the classifiers that it is compared
with."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor, nn

from lookalike.config.effort import seconds_of
from lookalike.config.segmenter import VALIDATIONS, SegmentSettings, segmenter_budget
from lookalike.config.settings import OptimiserSettings
from lookalike.networks.devices import Runtime, seeded
from lookalike.networks.distributed import ProcessGroup
from lookalike.training.loop import Deadline, Loop, OpenRound
from lookalike.training.optimiser import build_optimiser


class SupervisedLoop(Loop):
    advice = "Start again with a lower learning rate, which you can set with --set rate=NUMBER."

    def __init__(
        self,
        name: str,
        model: nn.Module,
        pretrained: nn.Module | None,
        loss_of: Callable[[Any, np.random.Generator], Tensor],
        settings: SegmentSettings,
        rates: OptimiserSettings,
        images: int,
        runtime: Runtime,
        validate: Callable[[int], dict[str, float]] | None = None,
    ) -> None:
        """Prepare to train `model`, of which the submodule `pretrained` learns at the backbone's rate.

        `loss_of(model, rng)` draws a batch and returns its loss. `validate(steps_done)` returns the validation metrics,
        which must include `score`.
        """
        super().__init__(segmenter_budget(settings, images), rates, settings.seed, ProcessGroup(), runtime)
        self.step_purpose, self.model, self._loss_of, self._validate = name, model, loss_of, validate
        pretrained_parameters = dict.fromkeys(pretrained.parameters() if pretrained else ())
        new_parameters = [parameter for parameter in model.parameters() if parameter not in pretrained_parameters]
        self.optimiser = build_optimiser(
            rates, [{"params": list(pretrained_parameters), "lr": rates.backbone_rate}, {"params": new_parameters}]
        )

    def deadline(self, at: float) -> Deadline | None:
        """Return a deadline at the time `at`, or None if the training has no time limit.

        The duration of a step is measured on a copy of the model.
        """
        if not self.budget.is_timed:
            return None
        model_copy = copy.deepcopy(self.model).train()

        def step() -> Tensor:
            (loss := self._loss_of(model_copy, rng)).backward()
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
