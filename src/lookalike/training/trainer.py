"""The training loop for metric learning, with its validation after each round and its TensorBoard log."""

from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from lookalike.config.learners import CONVOLUTION_STRIDE
from lookalike.config.settings import Config
from lookalike.data.labels import Labels
from lookalike.data.sampling import evenly_over_classes
from lookalike.errors import LookalikeError
from lookalike.metrics.retrieval import Embedded
from lookalike.metrics.scoring import summarise
from lookalike.metrics.summary import Summary
from lookalike.networks.devices import seeded, seeds_of
from lookalike.networks.encoder import TorchEncoder
from lookalike.networks.feature_cache import FeatureCache
from lookalike.networks.network import Network
from lookalike.networks.stages import Output
from lookalike.objectives import Objective
from lookalike.objectives.base import TrainingSet
from lookalike.schedules import SCHEDULES, ScheduleContext
from lookalike.settings import updated
from lookalike.storage.manifest import Round
from lookalike.training.case_sampling import CaseSampler
from lookalike.training.data import Examples
from lookalike.training.loop import Loop, best_round
from lookalike.training.optimiser import metric_learning_optimiser
from lookalike.training.stepping import Prefetcher, Stepper, gains_from_prefetch

_RECORDED = ("recall_at_1", "balanced_recall_at_1", "map_at_r", "nmi")
# A share that is measured on n images has a standard error of at most this number divided by √n.
_LARGEST_DEVIATION = 0.5
_IMAGES_FOR_THE_HEAD, _PIXELS_FOR_THE_HEAD = 600, 15_000_000


def history_metrics(summary: Summary, weights: np.ndarray | None = None) -> dict[str, float]:
    """Return the validation metrics that the history records, optionally with a weight for each query."""
    means = summary.means(weights)
    return {name: means[name] for name in (*_RECORDED, *summary.kind.relevance_metrics)}


def score_name(metrics: dict[str, float]) -> str:
    """Return the name of the `validation_score` of these metrics, for use in a message."""
    return "nDCG@10" if "ndcg_at_10" in metrics else "the mean of R@1, balanced R@1 and NMI"


def deciding(metrics: dict[str, float]) -> tuple[str, ...]:
    """Return the names of the metrics that are averaged into the validation score.

    Plain classes use three metrics, because any single metric is too noisy on a validation split of the usual size.
    """
    return ("ndcg_at_10",) if "ndcg_at_10" in metrics else ("recall_at_1", "balanced_recall_at_1", "nmi")


def validation_score(metrics: dict[str, float]) -> float:
    """Combine a round's validation metrics into the single score by which the best round is chosen."""
    return sum(metrics[name] for name in deciding(metrics)) / len(deciding(metrics))


def score_noise(validation_cases: int) -> float:
    """Return the largest standard error that a validation score can have on this many cases."""
    return _LARGEST_DEVIATION / validation_cases**0.5


def in_words(metrics: dict[str, float]) -> str:
    """Return the main validation metrics in percent, for a line of progress."""
    names = {"ndcg_at_10": "nDCG@10", "recall_at_1": "R@1", "balanced_recall_at_1": "balanced R@1", "nmi": "NMI"}
    return ", ".join(f"{title} {100 * metrics[name]:.1f}" for name, title in names.items() if name in metrics)


def weighted_side_by_side(parts: list[np.ndarray], weights: list[float]) -> np.ndarray:
    """Join unit vectors (N, size) so that the dot product of two rows is the weighted mean of the parts' products."""
    return np.hstack([weight**0.5 * part for weight, part in zip(weights, parts, strict=True)])


def validate(
    subspaces: list[np.ndarray],
    labels: Labels,
    groups: np.ndarray,
    weightings: list[list[float]],
    counted: np.ndarray | None = None,
) -> tuple[dict[str, float], list[float]]:
    """Score the validation embeddings under each weighting of the subspaces, and return the best metrics and weighting.

    `counted` is 1 for each image that counts as a query and 0 for the others. By default all images count.
    """
    results = []
    for weights in weightings:
        vectors = weighted_side_by_side(subspaces, weights)
        results.append((history_metrics(summarise(Embedded.of(vectors, labels, groups)), counted), weights))
    return max(results, key=lambda result: validation_score(result[0]))


class Trainer(Loop):
    """Trains a network by metric learning. The objective and the schedule supply all that is specific to a method."""

    def __init__(
        self,
        config: Config,
        network: Network,
        objective: Objective,
        features: FeatureCache,
        examples: Examples,
        replay: list[Round] | None = None,
    ) -> None:
        """Prepare a training.

        If `replay` holds the history of an earlier training, nothing is validated. The schedule then receives the
        earlier training's metrics, and the training stops at the earlier training's best round.
        """
        budget = config.budget
        if replay:
            budget = updated(budget, round_steps=[past.steps for past in replay], patience=0)
        super().__init__(budget, config.optimiser, config.seed, features.process_group, features.runtime)
        self.model = self.trainable = trainable = network.trainable
        self.objective, self.features, self.examples, self.replay = objective, features, examples, replay
        self.last_round = best_round(replay) + 1 if replay else self.rounds
        self.optimiser = metric_learning_optimiser(config.optimiser, trainable, objective)
        self.advice = f"Start again with a --learning-rate below {config.optimiser.rate:g}, or with another --loss."
        if features.runtime.precision == "float16":
            self.advice = (
                "The network's values may be too large for float16. Repeat the command with --resume --set "
                "hardware.precision=float32."
            )
        context = ScheduleContext(
            trainable,
            self.optimiser,
            examples.train,
            examples.labels,
            config.batch,
            self.rounds,
            self._pooled_features,
            validation_score,
        )
        with seeded(self.seed, "schedule"):
            self.schedule = SCHEDULES[config.schedule["name"]](SCHEDULES.options(config.schedule), context)
        classes, per_pass = len(network.description.classes), config.hardware.images_per_pass
        self.sampler = CaseSampler(features.images, config.batch.images_per_case or 1)
        self.stepper = Stepper(
            trainable, objective, features, self.sampler, examples.truth, classes, self.scaler, per_pass
        )
        self._batches = Prefetcher(self.schedule, self.stepper, features.runtime)
        self._encoder = TorchEncoder(network, features.runtime.precision)
        # The embeddings of the latest validation, and of the one whose weights were kept.
        self._latest_vectors: np.ndarray | None = None
        self._kept_vectors: np.ndarray | None = None

    def restore_best(self) -> None:
        super().restore_best()
        best = self.history[best_round(self.history)]
        self.trainable.set_layout(best.sizes, best.weights)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"sizes": self.trainable.sizes, "settled": self.trainable.head._has_settled}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.trainable.set_layout(state["sizes"])
        self.trainable.head._has_settled = state.get("settled", False)
        super().load_state_dict(state)
        if self._open:
            self.schedule.phase = self._open.phase

    def _parts(self) -> dict[str, Any]:
        return {
            "model": self.model,
            "objective": self.objective,
            "optimiser": self.optimiser,
            "schedule": self.schedule,
            "sampler": self.sampler,
        }

    def _start_round(self, index: int) -> str:
        self.sampler.start_round(index, self.rounds)
        with seeded(self.seed, "round start", index) as rng:
            self.schedule.start_round(index, rng)
            self._broadcast_schedule()
            if index == 0:
                self.objective.start(
                    lambda stages: self.stepper.embed(stages, self.schedule.next_batch(0, rng).rows, rng)
                )
            self.process_group.broadcast_tensors(self.objective.before_round(index, self._training_set, rng))
        return self.schedule.phase

    def _train_round(self, *arguments: Any) -> Round | None:
        self.features.shrink_augmented(self.budget.image_scale(len(self.history)), CONVOLUTION_STRIDE)
        try:
            return super()._train_round(*arguments)
        finally:
            self._batches.wait()

    def _step(self, number: int, rng: np.random.Generator) -> Tensor:
        assert self._open
        head, had_settled = self.trainable.head, self.trainable.head._has_settled
        head._begin_step(number, self._progress(len(self.history), self._open))
        if head._has_settled and not had_settled:
            self._settle_head()
        drawn = self._batches.take(number, rng)
        # Never load ahead into the next round, because the schedule may cluster the images again before it.
        if self._open.done + 1 < self._open.steps and gains_from_prefetch(self.features.runtime, self.schedule):
            self._batches.start(number + 1, seeds_of(self.seed, self.step_purpose, number + 1)[1])
        loss, batch = self.stepper.backward(*drawn)
        self.schedule.after_backward(batch)
        self._update_weights()
        self.objective.after_step(self.trainable)
        return loss

    def _settle_head(self) -> None:
        """Show the head a sample of the training images. The features are read only if the head uses them."""
        labels, views = self.examples.labels, self.features.images.views
        count = min(_IMAGES_FOR_THE_HEAD, _PIXELS_FOR_THE_HEAD // (views.height * views.width))
        rows = evenly_over_classes(count, self.examples.train, labels)
        batches = (self.trainable.frozen_only(inputs.float()) for inputs in self.features.batches(rows))
        self._batches.wait()
        self.trainable.head._settle(batches, torch.from_numpy(labels[rows]))
        self.process_group.broadcast_tensors(list(self.trainable.head.buffers()))

    def _end_round(self, index: int) -> dict[str, Any]:
        trainable, sizes = self.trainable, list(self.trainable.sizes)
        self.objective.before_validation(trainable)
        self.process_group.broadcast_tensors(list(trainable.buffers()))
        if self.replay:
            metrics, weights, kept = self.replay[index].metrics, self.replay[index].weights, self.replay[index].kept
        else:
            metrics, weights = self._validate()
            eligible, score = self.schedule.may_be_kept(index) or index == self.rounds - 1, validation_score(metrics)
            # A later round has had more steps at a lower rate, so with `patience` it wins unless it is clearly worse.
            noise = score_noise(len(self.examples.val)) if self.budget.patience else 0
            is_best = all(score + noise >= validation_score(past.metrics) for past in self.history if past.kept)
            # A fold always keeps its last round. Its images are too few to choose a round by, and choosing on them
            # would bias the metrics that they provide afterwards.
            kept = eligible and (is_best or self.examples.is_fold)
        weights = weights if len(weights) == len(sizes) else trainable.weights
        if kept:
            self._keep_weights()
            self._kept_vectors = self._latest_vectors
        self._broadcast_schedule()
        with seeded(self.seed, "round end", index) as rng:
            self.schedule.end_round(index, metrics, rng)
        changes = {"split": len(trainable.sizes) > len(sizes), "undone": len(trainable.sizes) < len(sizes)}
        return {"metrics": metrics, "sizes": sizes, "weights": weights, "kept": kept} | changes

    def _broadcast_schedule(self) -> None:
        """Copy the schedule's state from rank 0 to the other processes.

        Otherwise rounding differences between machines could give the processes different clusters or splits.
        """
        state = self.process_group.broadcast(self.schedule.state_dict()) if self.process_group.connected else None
        if state is not None and not self.process_group.is_rank_zero:
            self.schedule.load_state_dict(state)

    def _gather_outputs(self, rows: np.ndarray, pick: Callable[[Output], Tensor], what: str) -> Tensor:
        self.process_group.check_can_shard(len(rows), "a split")
        outputs = self._encoder.outputs(self.features, rows[self.process_group.shard(len(rows))])
        values = self.process_group.all_gather(torch.cat(list(map(pick, outputs))), len(rows))
        self._check_finite(values, what)
        return values.cpu()

    def _pooled_features(self, rows: np.ndarray | None = None) -> np.ndarray:
        rows = self.examples.train if rows is None else rows
        return self._gather_outputs(rows, lambda output: normalize(output.feature), "A feature").numpy()

    def _training_set(self) -> TrainingSet:
        rows, sizes = self.examples.train, self.trainable.sizes
        concatenated = self._gather_outputs(
            rows, lambda output: torch.cat([normalize(output.feature), *output.subspaces], dim=1), "A feature"
        )
        features, *subspaces = concatenated.split([concatenated.shape[1] - sum(sizes), *sizes], dim=1)
        return TrainingSet(torch.from_numpy(rows), features, subspaces)

    def validation_vectors(self) -> np.ndarray:
        """Return the validation images' embeddings under the kept weights, once the training has ended."""
        # A resumed training may have kept its weights before the interruption.
        return self._embedded(self.examples.val) if self._kept_vectors is None else self._kept_vectors

    def _embedded(self, rows: np.ndarray) -> np.ndarray:
        """Return these images' subspaces side by side, each as a unit vector."""
        return self._gather_outputs(rows, lambda output: torch.cat(output.subspaces, dim=1), "An embedding").numpy()

    def _validate(self) -> tuple[dict[str, float], list[float]]:
        rows, labels, groups = self.examples.val, self.examples.truth, self.examples.groups
        counted = None
        if self.examples.is_fold:
            rows = np.union1d(rows, self.examples.train)
            counted = np.isin(rows, self.examples.val).astype(float)
        self._latest_vectors = self._embedded(rows)
        subspaces = np.hsplit(self._latest_vectors, np.cumsum(self.trainable.sizes)[:-1])
        weightings = self.objective.weightings() or [self.trainable.weights]
        return self.process_group.broadcast(validate(subspaces, labels[rows], groups[rows], weightings, counted))


def check_tensorboard() -> None:
    if find_spec("tensorboard") is None:
        raise LookalikeError("--tensorboard needs TensorBoard. Install it with: pip install tensorboard")


class TensorBoardLog:
    """Writes the history of a training as TensorBoard event files."""

    def __init__(self, folder: Path) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # A resumed training logs all its rounds again, and `purge_step` hides the events of the interrupted attempt.
        self._writer, self._written = SummaryWriter(str(folder), purge_step=0), 0

    def catch_up(self, history: list[Round]) -> None:
        """Log the rounds of `history` that have not been logged yet."""
        for index, past in list(enumerate(history))[self._written :]:
            values = {f"validation/{name}": value for name, value in past.metrics.items()}
            values |= {"training/loss": past.loss, "training/subspaces": len(past.sizes)}
            for name, value in values.items():
                self._writer.add_scalar(name, value, sum(earlier.steps for earlier in history[: index + 1]))
        self._written = len(history)
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()
