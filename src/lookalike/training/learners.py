"""Training a model's learners one after another, and weighting them on the validation split. Every process runs it."""

import copy
import time
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lookalike.cache.images import images_of
from lookalike.config.learners import FEWEST_USEFUL_STEPS
from lookalike.config.plan import Plan
from lookalike.console import muted, note
from lookalike.data.dataset import Dataset
from lookalike.data.labels import Labels
from lookalike.data.views import Views
from lookalike.errors import LookalikeError, counted
from lookalike.inference.description import AddedLearner
from lookalike.networks.distributed import ProcessGroup
from lookalike.networks.network import Network
from lookalike.storage.cache import Cache
from lookalike.storage.manifest import Round
from lookalike.storage.run_folder import RunFolder
from lookalike.training.checkpoint import read_checkpoint
from lookalike.training.fitting import Fitting, reusing_memory
from lookalike.training.loop import best_round
from lookalike.training.trainer import in_words, score_noise, validate, validation_score, weighted_side_by_side

_LEAST_GAIN = 0.01
"""A learner that raises the validation score by less than this is not worth the slower search."""


@dataclass
class Trained:
    """The learners that a training has finished, beginning with the first one, and their weights."""

    networks: list[Network]
    histories: list[list[Round]]
    started: float
    """The `time.monotonic` at which the training began, moved back by the duration of any earlier attempts."""
    weights: list[float] = field(default_factory=lambda: [1.0])
    vectors: np.ndarray | None = None
    """The joined embeddings of the validation images before any refit, or None if no learner was added."""
    metrics: dict[str, float] | None = None
    """The validation metrics of `vectors`."""

    @property
    def kept_metrics(self) -> dict[str, float]:
        """The validation metrics of the learners together, or of the first one's best round if it is alone."""
        return self.metrics or self.histories[0][best_round(self.histories[0])].metrics

    def join(self, plan: Plan) -> None:
        """Add the other learners to the first one's network. A learner that was never trained gets no weight."""
        learners = [
            AddedLearner(description=network.description, weight=weight)
            for network, weight in zip(self.networks[1:], self.weights[1:], strict=True)
        ]
        kept = [network for network, learner in zip(self.networks[1:], learners, strict=True) if learner.weight]
        learners += [AddedLearner(description=unused.network, weight=0) for unused in plan.learners[len(learners) :]]
        self.networks[0].add_learners(learners, kept)


def train_learners(first: Fitting, run: RunFolder, started: float, checkpoint: dict[str, Any] | None) -> Trained:
    """Train the first learner and then each added one, until one of them adds nothing on the validation split."""
    network, history = first.fit(run, started, checkpoint)
    trained, ranks, vectors = Trained([network], [history], started), first.features.process_group, [first.validated]
    truth, groups = first.examples.truth[first.examples.val], first.examples.groups[first.examples.val]
    for plan in first.plan.learners:
        before = validation_score(trained.kept_metrics)
        if before > 1 - _LEAST_GAIN:
            note("The validation score leaves no room for a gain, so no further learner is trained.")
            break
        number, path, images = plan.number, run.checkpoint_of(plan.number), copy.copy(first.features.images)
        if checkpoint := ranks.broadcast(read_checkpoint(path) if ranks.is_rank_zero and path.exists() else None):
            trained.started = min(trained.started, time.monotonic() - checkpoint["seconds"])
        images.views = Views(plan.config.views)
        size = f"{images.views.height}×{images.views.width}"
        note(f"Learner {number + 1}: {plan.network.architecture.name} at {size} pixels.")
        fitting = Fitting(plan, plan.networks(), first.dataset, images, first.cache, ranks)
        network, history = fitting.fit(run, trained.started, checkpoint, trained.histories)
        trained.networks.append(network.cpu())
        trained.histories.append(history)
        vectors.append(fitting.validated)
        steps = sum(past.steps for past in history)
        is_continued = bool(plan.config.start_from)
        is_trained = is_continued or steps >= FEWEST_USEFUL_STEPS
        trained.metrics, trained.weights = ranks.broadcast(weigh(vectors, trained.weights, truth, groups, is_trained))
        trained.vectors = weighted_side_by_side(vectors, trained.weights)
        if not trained.weights[-1]:
            advice = f"It took only {counted(steps, 'step')}, so a longer training may help."
            note(
                f"Learner {number + 1} adds nothing on the validation split, so it is left out and the training ends. "
                + (advice if steps < FEWEST_USEFUL_STEPS else "A longer training is unlikely to help.")
            )
            break
        shares, after = " + ".join(f"{weight:.0%}" for weight in trained.weights), validation_score(trained.metrics)
        note(f"The learners together, with the weights {shares}: validation {in_words(trained.metrics)}.")
        note(f"Learner {number + 1} changes the validation score from {100 * before:.1f} to {100 * after:.1f}.")
        if after < before and not is_continued:
            note("So small a fall could be chance, so the learner is kept, but no more are added.")
            break
    return trained


def weigh(
    vectors: list[np.ndarray], earlier: list[float], truth: Labels, groups: np.ndarray, is_trained: bool
) -> tuple[dict[str, float], list[float]]:
    """Return the validation metrics and the learners' weights, once a new learner joins those with `earlier` weights.

    The new learner gets nothing, an equal share, or a larger one. A finer choice would only fit validation's noise.
    Another learner usually helps, so it gets nothing only if its gain is too small even when that noise is allowed for.
    That allowance is made only for a learner that `is_trained` for enough steps to be of use.
    """

    def best_of(*shares: float) -> tuple[dict[str, float], list[float]]:
        weightings = [[*((1 - share) * weight for weight in earlier), share] for share in shares]
        return validate(vectors, truth, groups, weightings)

    joined, without = best_of(1 / len(vectors), 1.5 / len(vectors)), best_of(0)
    gain = validation_score(joined[0]) - validation_score(without[0])
    allowance = score_noise(len(groups)) if is_trained else 0
    return joined if gain + allowance >= _LEAST_GAIN else without


@dataclass(frozen=True)
class Assignment:
    """The plan, data set and checkpoint that rank 0 sends to the other processes of a distributed training."""

    plan: Plan
    dataset: Dataset
    checkpoint: dict[str, Any] | None


def work(run: RunFolder, cache: Cache, process_group: ProcessGroup) -> None:
    """Train as a process other than rank 0 under `torchrun`: follow rank 0's plan, and write nothing into the run."""
    assignment: Assignment | None = process_group.broadcast(None)
    if assignment is None:
        return
    plan, cases = assignment.plan, assignment.dataset.cases
    with muted(), reusing_memory():
        images = images_of(cases, Views(plan.config.views), cache)
        if images.digests != [case.digest for case in cases]:
            source = plan.config.data.source
            raise LookalikeError(
                f"Process {process_group.rank} of the distributed training finds different images in {source} than "
                "process 0 does. Give every machine the same files."
            )
        fitting = Fitting(plan, plan.networks(), assignment.dataset, images, cache, process_group)
        train_learners(fitting, run, 0, assignment.checkpoint)
