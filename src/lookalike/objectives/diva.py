"""DiVA: a task for each subspace, decorrelated from the discriminative subspace."""

import copy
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
from lookalike.objectives.supervised import LossOptions, own_group
from lookalike.settings import updated

# --- DiVA's sample-specific task: tell another view of an image from a queue of other images.

_FARTHEST = 1.4


def contrastive_estimation(
    anchors: Tensor, keys: Tensor, queue: Tensor, temperature: float, weighted: bool, capped: bool = True
) -> Tensor:
    """DiVA eq. 6 if `weighted`, else eq. 5, both with the positive in the denominator. (B, D), (B, D) and (Q, D).

    `capped` weights have a mean of 1 before they are cut at λ = 1. A higher λ would make spreading out cost more than
    staying collapsed. Otherwise they sum to 1, as in the released code, and collapse costs no more than perfection.
    """
    negatives = anchors @ queue.T
    if weighted:
        distance = distances(anchors.detach(), queue)
        near = distance <= _FARTHEST
        # Normalised over the queue. The fill is finite, so that a row with no near entry gives zeros, not NaN.
        log_weights = log_inverse_density(distance, anchors.shape[1]).masked_fill(~near, -1e30)
        weights = log_weights.softmax(dim=1) * near
        negatives = negatives * ((len(queue) * weights).clamp(max=1) if capped else weights)
    logits = torch.cat([(anchors * keys).sum(dim=1, keepdim=True), negatives], dim=1) / temperature
    return -logits.log_softmax(dim=1)[:, 0].mean()


class Memory(nn.Module):
    """A running average of the network, and a queue of its latest embeddings."""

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
        for own, trained in zip(self.network.parameters(), trainable.parameters(), strict=True):
            own.lerp_(trained, 1 - self._momentum)
        # BatchNorm's statistics are copied: where they train, stale ones would not fit the averaged weights.
        for buffer, current in zip(self.network.buffers(), trainable.buffers(), strict=True):
            buffer.copy_(current)


# --- DiVA's decorrelation of two subspaces, by gradient reversal.

_HIDDEN = 512


def reverse_gradient(tensor: Tensor) -> Tensor:
    """The same values, with the gradient's sign turned."""
    return 2 * tensor.detach() - tensor


class Correlation(nn.Module):
    """c of DiVA §3.2. Lowering −c teaches the mapping to raise c and, by the reversal, the subspaces to lower it."""

    def __init__(self, reference_size: int, other_size: int) -> None:
        super().__init__()
        self.mapping = nn.Sequential(nn.Linear(other_size, _HIDDEN), nn.ReLU(), nn.Linear(_HIDDEN, reference_size))

    def forward(self, reference: Tensor, other: Tensor) -> Tensor:
        # A mean over dimensions of a unit mapping, as in the code, which is what the published weights assume.
        mapped = nn.functional.normalize(self.mapping(reverse_gradient(other)))
        return (reverse_gradient(reference) * mapped).square().mean()


# --- DiVA: a task for each subspace, decorrelated from the discriminative one.

Task = Literal["discriminative", "shared", "intra", "dance", "nce", "rotnet", "deepcluster", "instance"]
_WITH_A_QUEUE = ("dance", "nce")
_TRIPLET_BASED = ("margin", "triplet", "contrastive")


@OBJECTIVES.register("diva")
class DivaObjective(Objective):
    class Options(LossOptions):
        tasks: list[Task] | None = Field(None, min_length=1)
        """One for each subspace. Repeat `discriminative` for an ensemble."""
        auxiliary_weight: float = Field(0.3, ge=0)
        decorrelation: float = Field(100.0, ge=0)
        decorrelation_dim: int = Field(128, ge=1)
        """The size of subspace that `decorrelation` is meant for, from which it is scaled."""
        dance_weights: Literal["capped", "sum-to-1"] = "capped"
        """The paper's recipe has the weights of the released code, which sum to 1 and do not penalise a collapse."""
        temperature: PositiveFloat = 0.1
        momentum: float = Field(0.9, ge=0, lt=1)
        queue_batches: int = Field(30, ge=1)
        auxiliary_scales: list[PositiveFloat] = Field(default=[0.25, 0.5, 2 / 3, 1, 5 / 3, 2, 3], min_length=1)
        """Lengths of an auxiliary subspace against a discriminative one, for validation to choose from."""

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
        _check(self.tasks, context)
        sizes = context.trainable.sizes
        self.memory: Memory | None = None
        self._keys: Tensor | None = None
        self.losses = nn.ModuleDict()
        for index, task in enumerate(self.tasks):
            if task == "discriminative":
                loss = self.losses[str(index)] = MinedLoss.built_for(context, options.loss, options.miner, sizes[index])
                loss.check_batches(context.batch, context.class_count)
            elif task in _WITH_A_QUEUE:
                self._remembered = index
                length = options.queue_batches * context.batch.size
                self.memory = Memory(context.trainable, sizes[index], length, options.momentum)
            elif task in TASKS:
                self.losses[str(index)] = TASKS[task](index, sizes[index], context._images, options.temperature)
            else:
                ranking = options.loss if options.loss.get("name") in _TRIPLET_BASED else {"name": "margin"}
                self.losses[str(index)] = build_own_loss(ranking, batch_classes(context))
        self._self_supervised = [one for one in self.losses.values() if isinstance(one, SelfSupervised)]
        self.needs_turned_views = "rotnet" in self.tasks
        self._reference = self.tasks.index("discriminative") if "discriminative" in self.tasks else 0
        others = [index for index in range(len(sizes)) if index != self._reference and options.decorrelation]
        self.correlations = nn.ModuleDict({str(i): Correlation(sizes[self._reference], sizes[i]) for i in others})
        # The correlation of unit vectors falls with the square of their size.
        self._decorrelation = options.decorrelation * (sizes[self._reference] / options.decorrelation_dim) ** 2

    def start(self, embed_a_batch: Callable[[TrainableStages], Output]) -> None:
        if self.memory:
            for _ in range(self.options.queue_batches):
                self.memory.push(embed_a_batch(self.memory.network).subspaces[self._remembered])

    def before_round(self, index: int, embed: Callable[[], TrainingSet], rng: np.random.Generator) -> list[Tensor]:
        for task in self._self_supervised:
            task.start_round(index, embed, rng)
        return [buffer for task in self._self_supervised for buffer in task.buffers()]

    def forward(self, batch: Batch) -> Tensor:
        """Eq. 7."""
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
        if task == "shared":
            return self.losses[str(index)](embeddings, relations, losses.class_shared(embeddings, relations))
        if task == "intra":
            triplets = losses.intra_class(embeddings, relations, batch.images)
            return self.losses[str(index)](embeddings, relations, triplets)
        if task in TASKS:
            return self.losses[str(index)](batch)
        assert self.memory and batch.embed_other_view
        self._keys = batch.embed_other_view(self.memory.network).subspaces[index]
        temperature, capped = self.options.temperature, self.options.dance_weights == "capped"
        return contrastive_estimation(embeddings, self._keys, self.memory.queue, temperature, task == "dance", capped)

    def after_step(self, trainable: TrainableStages) -> None:
        if self.memory and self._keys is not None:
            self.memory.follow(trainable)
            self.memory.push(self._keys)
        for task in self._self_supervised:
            task.after_step()

    def parameter_groups(self) -> list[dict[str, Any]]:
        return own_group(self.losses, self.options.loss_rate) + own_group(self.correlations, None)

    def weightings(self) -> list[list[float]]:
        if len({task == "discriminative" for task in self.tasks}) < 2:
            return []
        # A length counts squared in the similarity.
        squares = [
            [1.0 if task == "discriminative" else scale**2 for task in self.tasks]
            for scale in self.options.auxiliary_scales
        ]
        return [[value / sum(row) for value in row] for row in squares]


def _check(tasks: list[Task], context: ObjectiveContext) -> None:
    if "shared" in tasks and min(context.class_count, context.batch.classes) < 3:
        raise LookalikeError("The shared task needs three classes in a batch. Remove it from objective.tasks.")
    if "intra" in tasks and context.batch.per_class < 3:
        raise LookalikeError("The intra task needs three images of a class. Set batch.per_class to 3 or more.")
    if "rotnet" in tasks and context.batch.images_per_case:
        raise LookalikeError("The rotnet task turns single images, and these are cases. Choose another task.")
    if sum(task in _WITH_A_QUEUE for task in tasks) > 1:
        raise LookalikeError("There is one queue, so objective.tasks can hold only one of dance and nce.")
