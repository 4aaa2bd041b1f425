"""Schedules, which decide when subspaces are added and which images each subspace trains on.

As in the DCML and ADSL papers, a subspace that trains on one cluster of the images is called a learner here. That is
not one of a model's added learners, which are whole networks.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, Literal

import numpy as np
import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from scipy.optimize import linear_sum_assignment

from lookalike.data.sampling import BalancedSampler, BatchSettings
from lookalike.metrics.embedding import kmeans
from lookalike.networks.stages import TrainableStages
from lookalike.objectives import Batch
from lookalike.registry import Registry
from lookalike.settings import PartSettings, Settings, updated

# At most this many images are clustered. The limit is high enough for the papers' largest training set.
_MOST_CLUSTERED = 60_000
# The learner number of an image that was left out of the last clustering.
_NO_LEARNER = -1
# By default the images are clustered about this many times in a training.
_CLUSTERINGS = 3
# A subspace is split only if both parts get at least this many neurons.
_FEWEST_NEURONS = 5
# The default patience, as a share of all rounds. The ADSL paper waits for 10 of its 300 epochs.
_PATIENCE_SHARE = 10 / 300
# A split resets neurons, so the score first falls. By default it has this many times the patience to recover.
_PATIENCES_TO_RECOVER = 2


@dataclass(frozen=True)
class ScheduleContext:
    """The network, optimiser and data of the training that a schedule controls."""

    trainable: TrainableStages
    """The part of the network that is trained: the backbone's trainable stages and the head."""
    optimiser: torch.optim.Optimizer
    rows: np.ndarray
    """The row numbers of the training images in the data set."""
    labels: np.ndarray
    """The class number of every image in the data set, indexed by row number."""
    batch: BatchSettings
    rounds: int
    features: Callable[..., np.ndarray]
    """A function that returns the pooled features (N, C) of the given rows, scaled to unit length. Called with no
    argument, it returns the features of all training images."""
    score: Callable[[dict[str, float]], float] = itemgetter("nmi")
    """A function that turns a round's validation metrics into the score by which the best round is chosen."""


@dataclass(frozen=True)
class BatchSpec:
    """The images of one training step, and the subspaces that the step trains.

    By default the step trains every subspace, each with a separate loss.
    """

    rows: np.ndarray
    learner: int | None = None
    """The index of the only subspace to train in this step, or None to train all subspaces."""
    joined: bool = False
    """Whether to train the concatenated subspaces as one embedding."""


class Schedule:
    """The base class of schedules, which choose the images and the subspaces of each training step."""

    class Options(PartSettings):
        pass

    adds_subspaces = False
    """True if the schedule may split a subspace in two, which requires a head that can add subspaces."""
    trains_one_at_a_time = False
    """True if the schedule may train only one of the subspaces in a step."""
    reads_features = True
    """Whether the schedule calls `context.features`. If it does not, a training that augments its images live can skip
    caching the features of the training images."""
    draws_ahead = False
    """True if `next_batch` does not depend on the previous step, so that the next batch can be loaded in advance while
    a GPU computes the current step."""
    fewest_rounds: int | None = 12
    """The number of rounds that the schedule needs, if time allows. It is None for a schedule that changes nothing
    between rounds, for which a few rounds are enough."""

    @classmethod
    def options_for_length(cls, options: Any, rounds: int) -> Any:
        """Return the schedule's options, after filling in the defaults that depend on the number of rounds."""
        return options

    @classmethod
    def reason_for_no_split(cls, options: Any, metrics: list[dict[str, float]]) -> str | None:
        """Explain to the user why a training never split its embedding, given each round's validation metrics.

        Return None if the schedule was not expected to split the embedding.
        """
        return None

    def __init__(self, options: Any, context: ScheduleContext) -> None:
        self.options, self.context = options, context
        self.sampler = BalancedSampler(context.rows, context.labels, context.batch)
        self.phase = "training"
        """The name of the current phase of the training, which the history records for each round."""

    def start_round(self, index: int, rng: np.random.Generator) -> None:
        """Called before the first step of each round."""

    def next_batch(self, step: int, rng: np.random.Generator) -> BatchSpec:
        """Choose the images of a training step. By default they are a class-balanced batch of training images."""
        return BatchSpec(self.sampler.draw(rng))

    def after_backward(self, batch: Batch) -> None:
        """Called after each backward pass, when `batch.output.raw.grad` holds the gradient of the loss."""

    def end_round(self, index: int, metrics: dict[str, float], rng: np.random.Generator) -> None:
        """Called at the end of each round, with the metrics that the model reached on the validation split."""

    def may_be_kept(self, index: int) -> bool:
        """Return whether the weights at the end of round `index` are eligible to become the final model."""
        return True

    def state_dict(self) -> dict[str, Any]:
        """Return the state to save in a checkpoint. It may hold numbers, text, lists, dicts, arrays and tensors."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the state that `state_dict` returned."""


SCHEDULES: Registry[Schedule] = Registry("schedule", Schedule)


@SCHEDULES.register("fixed")
class FixedSchedule(Schedule):
    """Trains all subspaces at every step, on a class-balanced batch drawn from all training images."""

    reads_features, draws_ahead, fewest_rounds = False, True, None


@SCHEDULES.register("clustered")
class ClusteredSchedule(Schedule):
    """The divide-and-conquer schedule of DCML.

    The training images are clustered, and each subspace trains on one cluster. A final fine-tuning phase trains the
    concatenated subspaces on all images.
    """

    class Options(Settings):
        recluster_rounds: PositiveInt | None = None
        """The number of rounds after which the images are clustered again."""
        fine_tune: float = Field(0.35, ge=0, le=1)
        """The share of the rounds, at the end, that train the concatenated subspaces on all images."""

        def learner_rounds(self, rounds: int) -> int:
            """Return how many of the rounds come before the fine-tuning phase."""
            return math.floor(rounds * (1 - self.fine_tune) + 1e-9)

    trains_one_at_a_time = draws_ahead = True

    @classmethod
    def options_for_length(cls, options: Any, rounds: int) -> Any:
        default = max(2, math.ceil(options.learner_rounds(rounds) / _CLUSTERINGS))
        return updated(options, recluster_rounds=options.recluster_rounds or default)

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
            indices = self._indices_to_cluster(rng)
            features = self.context.features(self.context.rows[indices])
            clusters = kmeans(features, count, seed=int(rng.integers(2**31)), most_restarts=1)
            previous, self._learners = self._learners[indices], np.full_like(self._learners, _NO_LEARNER)
            self._learners[indices] = match_clusters(clusters, previous, count)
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

    def _indices_to_cluster(self, rng: np.random.Generator) -> np.ndarray:
        """Return the indices into `context.rows` of the images to cluster: all images, or a sample if there are too
        many.

        Half of a sample comes from the previous sample, so that the new clusters can be matched to the learners.
        """
        if len(indices := np.arange(len(self._learners))) <= _MOST_CLUSTERED:
            return indices
        staying = rng.permutation(indices[self._learners != _NO_LEARNER])[: _MOST_CLUSTERED // 2]
        return np.union1d(staying, rng.permutation(np.delete(indices, staying))[: _MOST_CLUSTERED - len(staying)])

    def _build_samplers(self) -> None:
        self._samplers = [self._sampler_of(learner) for learner in range(len(self.context.trainable.sizes))]

    def _sampler_of(self, learner: int) -> BalancedSampler:
        rows = self.context.rows[self._learners == learner]
        # A cluster with only one class has no negative pairs, so its learner draws from all training images.
        if np.count_nonzero(np.bincount(self.context.labels[rows]) > 1) < 2:
            return self.sampler
        return BalancedSampler(rows, self.context.labels, self.context.batch)


def match_clusters(clusters: np.ndarray, learners: np.ndarray, count: int) -> np.ndarray:
    """Assign one cluster to each learner, and return the new learner of each image.

    `clusters` holds each image's new cluster, and `learners` its previous learner. The assignment leaves as many images
    as possible with their previous learner, and a newly added learner gets the remaining cluster.
    """
    overlap = np.bincount((clusters * count + learners)[learners != _NO_LEARNER], minlength=count**2).reshape(
        count, count
    )
    return linear_sum_assignment(overlap, maximize=True)[1][clusters]


@dataclass
class Plateau:
    """Detects when the validation score has not improved for `patience` rounds, which is ADSL's signal to split."""

    patience: int
    best: float = -1.0
    best_round: int = 0
    armed: bool = False

    def update(self, index: int, score: float) -> bool:
        """Record a round's score, and return whether the score is on a plateau that has not yet caused a split."""
        if score > self.best:
            self.best, self.best_round, self.armed = score, index, True
        return self.armed and index >= self.best_round + self.patience

    def disarm(self) -> None:
        """Report no plateau until the score reaches a new best.

        Otherwise every round after a split would split again.
        """
        self.armed = False


def _learned_tensors(context: ScheduleContext) -> dict[str, torch.Tensor]:
    """Return the tensors that training steps change: parameters, their optimiser state, and buffers."""
    optimiser, tensors = context.optimiser, dict(context.trainable.named_buffers())
    for number, parameter in enumerate(p for group in optimiser.param_groups for p in group["params"]):
        state = {"value": parameter} | optimiser.state.get(parameter, {})
        tensors |= {f"{number} {key}": tensor.detach() for key, tensor in state.items()}
    return tensors


@dataclass(frozen=True)
class BeforeSplit:
    """The state of a training just before a split, which is kept until validation has judged the split."""

    index: int
    score: float
    sizes: list[int]
    tensors: dict[str, torch.Tensor]
    clustering: dict[str, Any]


@SCHEDULES.register("dynamic")
class DynamicSchedule(ClusteredSchedule):
    """The schedule of ADSL, which adds a subspace whenever the validation NMI stops improving.

    The last subspace is then split: it keeps its useful neurons, and the other neurons are reset to form a new
    subspace. If the validation score does not recover from a split, the training returns to its state before that
    split, and splits no more.
    """

    class Options(ClusteredSchedule.Options):
        splitting: bool = True
        patience: PositiveInt | None = None
        """The number of rounds without a better validation NMI after which the last subspace is split."""
        neuron_score: Literal["abs-then-mean", "mean-then-abs", "random"] = "abs-then-mean"
        threshold: float = Field(0.5, gt=0, lt=1)
        """A neuron stays in its subspace if its score, rescaled to the range from 0 to 1, is above this value."""
        recovery_rounds: NonNegativeInt | None = None
        """A split is undone unless the validation score regains its level before the split within this many rounds,
        and before the fine-tuning. With 0, no split is undone."""

    adds_subspaces = True
    # This schedule needs more rounds, because a plateau in the validation score takes several rounds to show.
    fewest_rounds = 20

    @classmethod
    def options_for_length(cls, options: Any, rounds: int) -> Any:
        patience = options.patience or max(2, round(rounds * _PATIENCE_SHARE))
        recovery = _PATIENCES_TO_RECOVER * patience if options.recovery_rounds is None else options.recovery_rounds
        return updated(super().options_for_length(options, rounds), patience=patience, recovery_rounds=recovery)

    @classmethod
    def reason_for_no_split(cls, options: Options, metrics: list[dict[str, float]]) -> str | None:
        if not options.splitting:
            return None
        assert options.patience
        plateau, eligible_rounds = (
            Plateau(options.patience),
            metrics[: max(0, options.learner_rounds(len(metrics)) - 1)],
        )
        if any(plateau.update(index, round_metrics["nmi"]) for index, round_metrics in enumerate(eligible_rounds)):
            return (
                f"The validation score reached a plateau, but a split needs at least {_FEWEST_NEURONS} neurons on each "
                "side of schedule.threshold, the score that separates useful neurons from the others. Change that "
                "setting, or raise --dim."
            )
        return (
            "The embedding is split when the validation score stops improving, and the score reached no plateau "
            "before the final fine-tuning began. Train for longer, or use a fixed number of subspaces with --method "
            "dcml."
        )

    def __init__(self, options: Options, context: ScheduleContext) -> None:
        super().__init__(options, context)
        assert options.patience
        self._plateau = Plateau(options.patience)
        self._neuron_scores = torch.zeros(0)
        self._before_split: BeforeSplit | None = None
        self._may_split = options.splitting

    def start_round(self, index: int, rng: np.random.Generator) -> None:
        super().start_round(index, rng)
        trainable = self.context.trainable
        self._neuron_scores = torch.zeros(trainable.sizes[-1], device=next(trainable.parameters()).device)

    def after_backward(self, batch: Batch) -> None:
        raw = batch.output.raw
        if batch.learner == len(self.context.trainable.sizes) - 1 and raw.grad is not None:
            # ADSL eq. 3 scores a neuron by z ∂L/∂z. The product before the normalisation equals the product after it,
            # if the gradient is taken along the unit sphere.
            effects = (raw.detach() * raw.grad)[:, -len(self._neuron_scores) :]
            self._neuron_scores += (effects if self.options.neuron_score == "mean-then-abs" else effects.abs()).sum(
                dim=0
            )

    def end_round(self, index: int, metrics: dict[str, float], rng: np.random.Generator) -> None:
        stalled, score = self._plateau.update(index, metrics["nmi"]), self.context.score(metrics)
        if before := self._before_split:
            if score >= before.score:
                self._before_split = None
            elif index >= min(before.index + self.options.recovery_rounds, self.joined_from - 1):
                self._undo_split(before)
        # A new learner needs at least one round on its cluster before the fine-tuning begins.
        if not (stalled and self._may_split and not self._before_split and index + 1 < self.joined_from):
            return
        kept = useful_neurons(self._neuron_scores.abs().cpu(), self.options.threshold)
        if kept is not None:
            if self.options.neuron_score == "random":
                kept = torch.from_numpy(rng.permutation(len(self._neuron_scores))[: len(kept)])
            if self.options.recovery_rounds:
                tensors = {name: tensor.to("cpu", copy=True) for name, tensor in _learned_tensors(self.context).items()}
                sizes, clustering = list(self.context.trainable.sizes), super().state_dict()
                self._before_split = BeforeSplit(index, score, sizes, tensors, clustering)
            self.context.trainable.split_remainder(kept, self.context.optimiser)
            self._plateau.disarm()

    def _undo_split(self, before: BeforeSplit) -> None:
        for name, tensor in _learned_tensors(self.context).items():
            # The optimiser has no state for a parameter until its first gradient, and then starts from zeros.
            tensor.copy_(before.tensors.get(name, torch.zeros(())))
        self.context.trainable.set_layout(before.sizes)
        super().load_state_dict(before.clustering)
        # The rounds since the split are lost, so a second attempt could take most of a short training.
        self._before_split, self._may_split = None, False

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {
            "plateau": vars(self._plateau),
            "sums": self._neuron_scores.cpu(),
            "before_split": self._before_split and vars(self._before_split),
            "may_split": self._may_split,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._plateau = Plateau(**state["plateau"])
        # A checkpoint from an older release has neither of these keys.
        self._before_split = BeforeSplit(**before) if (before := state.get("before_split")) else None
        self._may_split = state.get("may_split", self.options.splitting)
        self._neuron_scores = state["sums"].to(next(self.context.trainable.parameters()).device)


def useful_neurons(scores: torch.Tensor, threshold: float) -> torch.Tensor | None:
    """Return the indices of the neurons that score above the threshold, best first.

    The scores are first rescaled to the range from 0 to 1. Return None if too few neurons lie above the threshold, or
    too few below it, to form a subspace.
    """
    count = int((scores - scores.min() > threshold * (scores.max() - scores.min())).sum())
    if len(scores) <= 2 * _FEWEST_NEURONS or min(count, len(scores) - count) < _FEWEST_NEURONS:
        return None
    return scores.argsort(descending=True, stable=True)[:count]
