"""Divide and conquer: each subspace learns on one cluster of the images, and at the end all learn together."""

import math
from typing import Any

import numpy as np
from pydantic import Field, PositiveInt
from scipy.optimize import linear_sum_assignment

from lookalike.data.sampling import BalancedSampler
from lookalike.metrics.clustering import kmeans
from lookalike.schedules.base import SCHEDULES, BatchSpec, Schedule, ScheduleContext
from lookalike.settings import Settings, updated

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
