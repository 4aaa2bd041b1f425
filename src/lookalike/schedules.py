"""Schedules, which decide when subspaces appear and which images each subspace learns from."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from pydantic import Field, PositiveInt
from scipy.optimize import linear_sum_assignment

from lookalike.data.sampling import BalancedSampler, BatchSettings
from lookalike.metrics.embedding import kmeans
from lookalike.networks.stages import TrainableStages
from lookalike.objectives import Batch
from lookalike.registry import Registry
from lookalike.settings import PartSettings, Settings, updated

# --- What every schedule provides, and the fixed schedule, which adds nothing to that.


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


# --- Divide and conquer: each subspace learns on one cluster of the images, and at the end all learn together.

# No fewer, so that the papers' largest training set is clustered whole.
_MOST_CLUSTERED, _NO_LEARNER = 60_000, -1
_CLUSTERINGS = 3


@SCHEDULES.register("clustered")
class ClusteredSchedule(Schedule):
    class Options(Settings):
        recluster_rounds: PositiveInt | None = None
        fine_tune: float = Field(0.35, ge=0, le=1)
        """The last share of the training, which teaches the joined embedding on all images."""

        def learner_rounds(self, rounds: int) -> int:
            return math.floor(rounds * (1 - self.fine_tune) + 1e-9)

    trains_one_at_a_time = draws_ahead = True

    @classmethod
    def options_for_length(cls, options: Any, rounds: int) -> Any:
        usual = max(2, math.ceil(options.learner_rounds(rounds) / _CLUSTERINGS))
        return updated(options, recluster_rounds=options.recluster_rounds or usual)

    def __init__(self, options: Options, context: ScheduleContext) -> None:
        super().__init__(options, context)
        self.joined_from = options.learner_rounds(context.rounds)
        self._learners = np.zeros(len(context.rows), dtype=np.int64)
        self._clustered_at, self._cluster_count = 0, 1
        self._samplers: list[BalancedSampler] = []

    def start_round(self, index: int, rng: np.random.Generator) -> None:
        self.phase = "fine-tuning" if index >= self.joined_from else "learners"
        if self.phase == "fine-tuning":
            return
        count = len(self.context.trainable.sizes)
        if count > 1 and (count != self._cluster_count or index - self._clustered_at >= self.options.recluster_rounds):
            places = self._places_to_cluster(rng)
            features = self.context.features(self.context.rows[places])
            clusters = kmeans(features, count, seed=int(rng.integers(2**31)), most_restarts=1)
            before, self._learners = self._learners[places], np.full_like(self._learners, _NO_LEARNER)
            self._learners[places] = match_clusters(clusters, before, count)
            self._clustered_at, self._cluster_count = index, count
        self._build_samplers()

    def next_batch(self, step: int, rng: np.random.Generator) -> BatchSpec:
        if self.phase == "fine-tuning":
            return BatchSpec(self.sampler.draw(rng), joined=True)
        learner = step % len(self._samplers)
        return BatchSpec(self._samplers[learner].draw(rng), learner)

    def may_be_kept(self, index: int) -> bool:
        return index >= self.joined_from or not self.options.fine_tune

    def state_dict(self) -> dict[str, Any]:
        return {"learners": self._learners, "clustered_at": self._clustered_at, "clusters": self._cluster_count}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._learners, self._clustered_at, self._cluster_count = (
            state["learners"],
            state["clustered_at"],
            state["clusters"],
        )
        self._build_samplers()

    def _places_to_cluster(self, rng: np.random.Generator) -> np.ndarray:
        """All of `context.rows`, or a sample. Half of that was in the last one, to tell which cluster is whose."""
        if len(places := np.arange(len(self._learners))) <= _MOST_CLUSTERED:
            return places
        staying = rng.permutation(places[self._learners != _NO_LEARNER])[: _MOST_CLUSTERED // 2]
        return np.union1d(staying, rng.permutation(np.delete(places, staying))[: _MOST_CLUSTERED - len(staying)])

    def _build_samplers(self) -> None:
        self._samplers = [self._sampler_of(learner) for learner in range(len(self.context.trainable.sizes))]

    def _sampler_of(self, learner: int) -> BalancedSampler:
        rows = self.context.rows[self._learners == learner]
        # A cluster of one class has no negatives to learn from, so its learner draws from all images.
        if np.count_nonzero(np.bincount(self.context.labels[rows]) > 1) < 2:
            return self.sampler
        return BalancedSampler(rows, self.context.labels, self.context.batch)


def match_clusters(clusters: np.ndarray, learners: np.ndarray, count: int) -> np.ndarray:
    """Each image's new learner, such that learners keep most of their images. A new learner gets what is left."""
    overlap = np.bincount((clusters * count + learners)[learners != _NO_LEARNER], minlength=count**2).reshape(
        count, count
    )
    return linear_sum_assignment(overlap, maximize=True)[1][clusters]


# --- ADSL's rule for when to split.


@dataclass
class Plateau:
    patience: int
    best: float = -1.0
    best_round: int = 0
    armed: bool = False

    def update(self, index: int, score: float) -> bool:
        """Whether this round lies on a plateau that has not yet been acted on."""
        if score > self.best:
            self.best, self.best_round, self.armed = score, index, True
        return self.armed and index >= self.best_round + self.patience

    def disarm(self) -> None:
        """Until a new best score. Otherwise every later round would split too."""
        self.armed = False


# --- ADSL's schedule: when validation stalls, the last subspace keeps its useful neurons and the rest start anew.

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


# --- When subspaces appear, and which images each sees. Importing a schedule's module registers it.

__all__ = ["SCHEDULES", "BatchSpec", "Schedule", "ScheduleContext"]
