"""The objective of DiVA, which trains each subspace on a different task.

The auxiliary subspaces are also decorrelated from the discriminative subspace, which learns to separate the classes.
"""

import copy
import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import torch
from pydantic import Field, PositiveFloat
from torch import Tensor, nn

from lookalike.data.labels import LabelKind
from lookalike.errors import LookalikeError
from lookalike.networks.stages import Output, TrainableStages
from lookalike.objectives import losses
from lookalike.objectives.base import OBJECTIVES, Batch, Objective, ObjectiveContext, TrainingSet
from lookalike.objectives.losses import distances, log_inverse_density
from lookalike.objectives.mined_loss import MinedLoss, batch_classes, build_own_loss
from lookalike.objectives.self_supervised import TASKS, SelfSupervised
from lookalike.objectives.supervised import LossOptions, group_without_decay
from lookalike.settings import updated

_MAX_NEGATIVE_DISTANCE = 1.4
# The authors' code raises a negative's weight to at least 1e-45 of the largest weight.
_LEAST_LOG_WEIGHT = math.log(1e-45)
_MAPPING_WIDTH = 512
DanceWeights = Literal["capped", "over-batch", "sum-to-1"]
Task = Literal["discriminative", "shared", "intra", "dance", "nce", "rotnet", "deepcluster", "instance"]
_QUEUE_TASKS = ("dance", "nce")
_TRIPLET_LOSSES = ("margin", "triplet", "contrastive")


def contrastive_estimation(
    anchors: Tensor, keys: Tensor, queue: Tensor, temperature: float, weights: DanceWeights | None
) -> Tensor:
    """Return the contrastive loss that tells another view of each image from a queue of other images.

    `anchors` and `keys` (B, D) embed two views of the same images, and `queue` (Q, D) holds the negatives. The loss is
    DiVA's eq. 6 if the negatives have `weights`, and otherwise eq. 5, both with the positive in the denominator.
    """
    negatives = anchors @ queue.T
    if weights:
        negatives = negatives * _weights_by_distance(anchors.detach(), queue, weights)
    logits = torch.cat([(anchors * keys).sum(dim=1, keepdim=True), negatives], dim=1) / temperature
    return -logits.log_softmax(dim=1)[:, 0].mean()


def _weights_by_distance(anchors: Tensor, queue: Tensor, form: DanceWeights) -> Tensor:
    """Return the weight (B, Q) of each negative for each anchor."""
    distance = distances(anchors, queue)
    near, log_weights = distance <= _MAX_NEGATIVE_DISTANCE, log_inverse_density(distance, anchors.shape[1])
    if form == "over-batch":
        # Because of the floor, a negative that is near no anchor weighs 1 / B for each of them.
        relative = (log_weights - log_weights.max()).masked_fill(~near, -torch.inf)
        return relative.clamp(min=_LEAST_LOG_WEIGHT).softmax(dim=0)
    # The fill value is finite, so that an anchor with no near negative gets zeros instead of NaN.
    weights = log_weights.masked_fill(~near, -1e30).softmax(dim=1) * near
    # The cap is λ = 1, since a higher λ would favour a collapsed embedding.
    return (len(queue) * weights).clamp(max=1) if form == "capped" else weights


class Memory(nn.Module):
    """A copy of the network whose weights are a moving average, and a queue of the latest embeddings from that copy."""

    def __init__(self, trainable: TrainableStages, dim: int, length: int, momentum: float) -> None:
        super().__init__()
        self.network = copy.deepcopy(trainable).requires_grad_(False).eval()
        self._momentum = momentum
        self.queue: Tensor
        self.register_buffer("queue", torch.zeros(length, dim))

    def train(self, mode: bool = True) -> "Memory":
        return super().train(False)

    def push(self, keys: Tensor) -> None:
        self.queue = torch.cat([self.queue, keys])[-len(self.queue) :]

    @torch.no_grad()
    def follow(self, trainable: TrainableStages) -> None:
        """Move the averaged weights towards the current weights of the trained network."""
        for averaged, trained in zip(self.network.parameters(), trainable.parameters(), strict=True):
            averaged.lerp_(trained, 1 - self._momentum)
        # BatchNorm's statistics are copied, because statistics from the start would no longer fit the averaged weights.
        for buffer, current in zip(self.network.buffers(), trainable.buffers(), strict=True):
            buffer.copy_(current)


def reverse_gradient(tensor: Tensor) -> Tensor:
    """Return a tensor with the same values, through which gradients flow back with the opposite sign."""
    return 2 * tensor.detach() - tensor


class Correlation(nn.Module):
    """Measures how well a small learned mapping predicts one subspace from another, which is c in DiVA §3.2.

    Minimising −c trains the mapping to raise the correlation. Because the gradient is reversed, it also trains the
    subspaces to lower the correlation.
    """

    def __init__(self, reference_size: int, other_size: int) -> None:
        super().__init__()
        self.mapping = nn.Sequential(
            nn.Linear(other_size, _MAPPING_WIDTH), nn.ReLU(), nn.Linear(_MAPPING_WIDTH, reference_size)
        )

    def forward(self, reference: Tensor, other: Tensor) -> Tensor:
        # As in the authors' code, the mapping is normalised and the mean includes the dimensions. The published loss
        # weights assume this scale.
        mapped = nn.functional.normalize(self.mapping(reverse_gradient(other)))
        return (reverse_gradient(reference) * mapped).square().mean()


@OBJECTIVES.register("diva")
class DivaObjective(Objective):
    """Trains each subspace on one of DiVA's tasks, and decorrelates the other subspaces from the discriminative one."""

    class Options(LossOptions):
        tasks: list[Task] | None = Field(None, min_length=1)
        """The task of each subspace. Listing `discriminative` several times trains an ensemble of subspaces."""
        auxiliary_weight: float = Field(0.3, ge=0)
        decorrelation: float = Field(100.0, ge=0)
        decorrelation_dim: int = Field(128, ge=1)
        """The subspace size for which the weight `decorrelation` is given. The weight is rescaled for other sizes."""
        shared_triplets: Literal["three-classes", "shuffled-labels"] = "three-classes"
        """How the shared task draws its triplets: as the paper describes, or as the published runs did."""
        intra_triplets: Literal["three-images", "with-repeats"] = "three-images"
        """How the intra-class task draws its triplets: as the paper describes, or as the published runs did."""
        dance_weights: DanceWeights = "capped"
        """How the DaNCE task normalises the weights of its negatives. `capped` scales each anchor's weights to a mean
        of 1 and clips them at 1. With `over-batch`, as in the published runs, each negative's weights sum to 1. With
        `sum-to-1`, the authors' later correction, each anchor's do, which does not penalise a collapsed embedding."""
        temperature: PositiveFloat = 0.1
        momentum: float = Field(0.9, ge=0, lt=1)
        queue_batches: int = Field(30, ge=1)
        auxiliary_scales: list[PositiveFloat] = Field(default=[0.25, 0.5, 2 / 3, 1, 5 / 3, 2, 3], min_length=1)
        """Candidate lengths of an auxiliary subspace's vector, relative to the discriminative subspace's vector.
        Validation chooses the best candidate."""

    needs_every_subspace = takes_findings = True

    @classmethod
    def subspace_count(cls, options: Options, class_count: int) -> int:
        return len(options.tasks or ())

    @classmethod
    def options_for_data(cls, options: Options, class_count: int, kind: LabelKind) -> Options:
        shared = ["shared"] if class_count >= 3 else []
        return updated(options, tasks=options.tasks or ["discriminative", *shared, "intra", "dance"])

    def __init__(self, options: Options, context: ObjectiveContext) -> None:
        super().__init__(options, context)
        assert options.tasks
        self.tasks = options.tasks
        _check_tasks(self.tasks, options, context)
        sizes = context.trainable.sizes
        self.memory: Memory | None = None
        self._keys: Tensor | None = None
        self.losses = nn.ModuleDict()
        for index, task in enumerate(self.tasks):
            if task == "discriminative":
                loss = self.losses[str(index)] = MinedLoss.built_for(context, options.loss, options.miner, sizes[index])
                loss.check_batches(context.batch, context.class_count)
            elif task in _QUEUE_TASKS:
                self._queue_subspace = index
                length = options.queue_batches * context.batch.size
                self.memory = Memory(context.trainable, sizes[index], length, options.momentum)
            elif task in TASKS:
                self.losses[str(index)] = TASKS[task](index, sizes[index], context._images, options.temperature)
            else:
                ranking = options.loss if options.loss.get("name") in _TRIPLET_LOSSES else {"name": "margin"}
                self.losses[str(index)] = build_own_loss(ranking, batch_classes(context))
        self._self_supervised = [module for module in self.losses.values() if isinstance(module, SelfSupervised)]
        self.needs_turned_views = "rotnet" in self.tasks
        self._reference = self.tasks.index("discriminative") if "discriminative" in self.tasks else 0
        auxiliary = [index for index in range(len(sizes)) if index != self._reference and options.decorrelation]
        self.correlations = nn.ModuleDict({str(i): Correlation(sizes[self._reference], sizes[i]) for i in auxiliary})
        # The correlation measure falls with the square of a subspace's size, so its weight is scaled to make up for
        # that.
        self._decorrelation = options.decorrelation * (sizes[self._reference] / options.decorrelation_dim) ** 2

    def start(self, embed_a_batch: Callable[[TrainableStages], Output]) -> None:
        if self.memory:
            for _ in range(self.options.queue_batches):
                self.memory.push(embed_a_batch(self.memory.network).subspaces[self._queue_subspace])

    def before_round(self, index: int, embed: Callable[[], TrainingSet], rng: np.random.Generator) -> list[Tensor]:
        for task in self._self_supervised:
            task.start_round(index, embed, rng)
        return [buffer for task in self._self_supervised for buffer in task.buffers()]

    def forward(self, batch: Batch) -> Tensor:
        """Return the weighted sum of the tasks' losses and the decorrelation terms (DiVA eq. 7)."""
        subspaces = batch.output.subspaces
        terms = [
            (1 if task == "discriminative" else self.options.auxiliary_weight) * self._task_loss(index, batch)
            for index, task in enumerate(self.tasks)
        ]
        terms += [
            -self._decorrelation * correlation(subspaces[self._reference], subspaces[int(index)])
            for index, correlation in self.correlations.items()
        ]
        return torch.stack(terms).sum()

    def _task_loss(self, index: int, batch: Batch) -> Tensor:
        task, embeddings, relations = self.tasks[index], batch.output.subspaces[index], batch.relations
        if task == "discriminative":
            return self.losses[str(index)](embeddings, relations)
        if task in ("shared", "intra"):
            return self.losses[str(index)](embeddings, relations, self._triplets(task, embeddings, batch))
        if task in TASKS:
            return self.losses[str(index)](batch)
        assert self.memory and batch.embed_other_view
        self._keys = batch.embed_other_view(self.memory.network).subspaces[index]
        weights = self.options.dance_weights if task == "dance" else None
        return contrastive_estimation(embeddings, self._keys, self.memory.queue, self.options.temperature, weights)

    def _triplets(self, task: Task, embeddings: Tensor, batch: Batch) -> losses.Triplets:
        if task == "shared":
            is_shuffled = self.options.shared_triplets == "shuffled-labels"
            return (losses.with_shuffled_labels if is_shuffled else losses.class_shared)(embeddings, batch.relations)
        if self.options.intra_triplets == "with-repeats":
            return losses.intra_class_with_repeats(embeddings, batch.relations)
        return losses.intra_class(embeddings, batch.relations, batch.images)

    def after_step(self, trainable: TrainableStages) -> None:
        if self.memory and self._keys is not None:
            self.memory.follow(trainable)
            self.memory.push(self._keys)
        for task in self._self_supervised:
            task.after_step()

    def parameter_groups(self) -> list[dict[str, Any]]:
        return group_without_decay(self.losses, self.options.loss_rate) + group_without_decay(self.correlations, None)

    def weightings(self) -> list[list[float]]:
        if len({task == "discriminative" for task in self.tasks}) < 2:
            return []
        # A subspace's share of the similarity is proportional to the square of its length.
        squares = [
            [1.0 if task == "discriminative" else scale**2 for task in self.tasks]
            for scale in self.options.auxiliary_scales
        ]
        return [[value / sum(row) for value in row] for row in squares]


def _check_tasks(tasks: list[Task], options: DivaObjective.Options, context: ObjectiveContext) -> None:
    if "shared" in tasks and min(context.class_count, context.batch.classes) < 3:
        raise LookalikeError(
            "DiVA's task 'shared' needs at least three classes in a batch. Remove it from objective.tasks."
        )
    if "intra" in tasks and options.intra_triplets == "three-images" and context.batch.per_class < 3:
        raise LookalikeError(
            "DiVA's task 'intra' needs at least three images of each class in a batch. Set batch.per_class to 3 or "
            "more."
        )
    if "rotnet" in tasks and context.batch.images_per_case:
        raise LookalikeError(
            "DiVA's task 'rotnet' works only on single images, and these data have cases of several images. Remove it "
            "from objective.tasks."
        )
    if sum(task in _QUEUE_TASKS for task in tasks) > 1:
        raise LookalikeError(
            "DiVA's tasks 'dance' and 'nce' need a queue of past embeddings, and there is only one queue. List at "
            "most one of these tasks in objective.tasks."
        )
