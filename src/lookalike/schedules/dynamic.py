"""ADSL's schedule: when validation stalls, the last subspace keeps its useful neurons and the rest start anew."""

from typing import Any, Literal

import numpy as np
import torch
from pydantic import Field, PositiveInt

from lookalike.objectives import Batch
from lookalike.schedules.base import SCHEDULES, ScheduleContext
from lookalike.schedules.clustered import ClusteredSchedule
from lookalike.schedules.plateau import Plateau
from lookalike.settings import updated

_FEWEST_NEURONS = 5
# ADSL waits for 10 of its 300 epochs.
_PATIENCE_SHARE = 10 / 300


@SCHEDULES.register("dynamic")
class DynamicSchedule(ClusteredSchedule):
    class Options(ClusteredSchedule.Options):
        splitting: bool = True
        patience: PositiveInt | None = None
        """Rounds without a better validation NMI that make a plateau."""
        neuron_score: Literal["abs-then-mean", "mean-then-abs", "random"] = "abs-then-mean"
        threshold: float = Field(0.5, gt=0, lt=1)

    adds_subspaces = True
    fewest_rounds = 20  # A plateau takes several rounds to show.

    @classmethod
    def options_for_length(cls, options: Any, rounds: int) -> Any:
        patience = options.patience or max(2, round(rounds * _PATIENCE_SHARE))
        return updated(super().options_for_length(options, rounds), patience=patience)

    @classmethod
    def reason_for_no_split(cls, options: Options, metrics: list[dict[str, float]]) -> str | None:
        if not options.splitting:
            return None
        assert options.patience
        plateau, chances = Plateau(options.patience), metrics[: max(0, options.learner_rounds(len(metrics)) - 1)]
        if any(plateau.update(index, of_round["nmi"]) for index, of_round in enumerate(chances)):
            return (
                f"Validation reached a plateau, but a split needs {_FEWEST_NEURONS} neurons on each side of "
                "schedule.threshold. Change that, or raise --dim."
            )
        return (
            "Validation reached no plateau before the fine-tuning. "
            "Train for longer, or fix the number of subspaces with --method dcml."
        )

    def __init__(self, options: Options, context: ScheduleContext) -> None:
        super().__init__(options, context)
        assert options.patience
        self._plateau = Plateau(options.patience)
        self._sums = torch.zeros(0)

    def start_round(self, index: int, rng: np.random.Generator) -> None:
        super().start_round(index, rng)
        trainable = self.context.trainable
        self._sums = torch.zeros(trainable.sizes[-1], device=next(trainable.parameters()).device)

    def after_backward(self, batch: Batch) -> None:
        raw = batch.output.raw
        if batch.learner == len(self.context.trainable.sizes) - 1 and raw.grad is not None:
            # Eq. 3. Before the normalisation this product equals z ∂L/∂z after it, with the gradient on the sphere.
            effects = (raw.detach() * raw.grad)[:, -len(self._sums) :]
            self._sums += (effects if self.options.neuron_score == "mean-then-abs" else effects.abs()).sum(dim=0)

    def end_round(self, index: int, metrics: dict[str, float], rng: np.random.Generator) -> None:
        stalled = self._plateau.update(index, metrics["nmi"])
        # A new learner needs at least one round of its own before the fine-tuning.
        if not (stalled and self.options.splitting and index + 1 < self.joined_from):
            return
        kept = useful_neurons(self._sums.abs().cpu(), self.options.threshold)
        if kept is not None:
            if self.options.neuron_score == "random":
                kept = torch.from_numpy(rng.permutation(len(self._sums))[: len(kept)])
            self.context.trainable.split_remainder(kept, self.context.optimiser)
            self._plateau.disarm()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"plateau": vars(self._plateau), "sums": self._sums.cpu()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._plateau = Plateau(**state["plateau"])
        self._sums = state["sums"].to(next(self.context.trainable.parameters()).device)


def useful_neurons(scores: torch.Tensor, threshold: float) -> torch.Tensor | None:
    """Those above the threshold on a scale of 0-1, best first; None if either side would be too small."""
    count = int((scores - scores.min() > threshold * (scores.max() - scores.min())).sum())
    if len(scores) <= 2 * _FEWEST_NEURONS or min(count, len(scores) - count) < _FEWEST_NEURONS:
        return None
    return scores.argsort(descending=True, stable=True)[:count]
