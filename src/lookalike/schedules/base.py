"""What every schedule provides, and the fixed schedule, which adds nothing to that."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from lookalike.data.sampling import BalancedSampler, BatchSettings
from lookalike.models.trainable_stages import TrainableStages
from lookalike.objectives import Batch
from lookalike.registry import Registry
from lookalike.settings import PartSettings


@dataclass(frozen=True)
class ScheduleContext:
    """The training that a schedule steers."""

    trainable: TrainableStages
    """The stages after the frozen ones, with the head."""
    optimiser: torch.optim.Optimizer
    rows: np.ndarray
    """The training images."""
    labels: np.ndarray
    """Class numbers, by row."""
    batch: BatchSettings
    rounds: int
    features: Callable[..., np.ndarray]
    """Computes the unit pooled feature of each of `rows`, or of those that it is given."""


@dataclass(frozen=True)
class BatchSpec:
    """One step: its images, and what they teach. By default that is every subspace on its own."""

    rows: np.ndarray
    learner: int | None = None
    joined: bool = False


class Schedule:
    class Options(PartSettings):
        pass

    adds_subspaces = False
    """True if it may split a subspace, so that the head must be able to grow."""
    trains_one_at_a_time = False
    """True if a step may teach a single subspace."""
    reads_features = True
    """False if it never calls `context.features`, so that a training on live views need not cache them."""
    draws_ahead = False
    """True if `next_batch` does not depend on the step before it, so that a GPU can read the next batch in advance."""
    fewest_rounds: int | None = 12
    """How many rounds it needs if time allows. None if it changes nothing between rounds, so that a few will do."""

    @classmethod
    def options_for_length(cls, options: Any, rounds: int) -> Any:
        """The options, with those values filled in that depend on the number of rounds."""
        return options

    @classmethod
    def reason_for_no_split(cls, options: Any, metrics: list[dict[str, float]]) -> str | None:
        """Why a training with these validation metrics never split its embedding. None if no split was expected."""
        return None

    def __init__(self, options: Any, context: ScheduleContext) -> None:
        self.options, self.context = options, context
        self.sampler = BalancedSampler(context.rows, context.labels, context.batch)
        self.phase = "training"
        """Names the current round in the history."""

    def start_round(self, index: int, rng: np.random.Generator) -> None:
        pass

    def next_batch(self, step: int, rng: np.random.Generator) -> BatchSpec:
        return BatchSpec(self.sampler.draw(rng))

    def after_backward(self, batch: Batch) -> None:
        """Here `batch.output.raw.grad` holds the gradient of the loss."""

    def end_round(self, index: int, metrics: dict[str, float], rng: np.random.Generator) -> None:
        """`metrics` are the metrics of the validation split."""

    def may_be_kept(self, index: int) -> bool:
        """Whether this round's weights can become the final model."""
        return True

    def state_dict(self) -> dict[str, Any]:
        """All that must survive from one step to the next: numbers, text, lists, dicts, arrays and tensors."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


SCHEDULES: Registry[Schedule] = Registry("schedule", Schedule)


@SCHEDULES.register("fixed")
class FixedSchedule(Schedule):
    """Every step teaches all subspaces, on a balanced batch from all training images."""

    reads_features, draws_ahead, fewest_rounds = False, True, None
