"""One step of metric learning. Nothing in it waits for a GPU."""

from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lookalike.data.labels import Labels
from lookalike.models.feature_cache import FeatureCache
from lookalike.models.randomness import reseed_torch
from lookalike.models.trainable_stages import Output, TrainableStages
from lookalike.objectives import Batch, Objective
from lookalike.objectives.relations import Relations
from lookalike.schedules import Lesson


class Stepper:
    def __init__(
        self, trainable: TrainableStages, objective: Objective, features: FeatureCache, labels: Labels, class_count: int
    ) -> None:
        self._trainable, self._objective, self._features, self._labels = trainable, objective, features, labels
        self._process_group, self._class_count = features.process_group, class_count
        # A static graph may leave parameters unused, as a cut backbone does, and needs no search for them at each step.
        self._shared: nn.Module = _Tensors(trainable, features.per_case)
        if self._process_group.connected:
            self._shared = DistributedDataParallel(self._shared, static_graph=True)

    def backward(self, lesson: Lesson, rng: np.random.Generator) -> tuple[Tensor, Batch]:
        """Leave the gradients of the lesson's loss in the parameters. Returns that loss, and the batch."""
        output, send = self._pass(self._shared, lesson.rows, rng), self._features.runtime.send
        output.raw.retain_grad()
        labels, other_view = self._labels[lesson.rows], partial(self.embed, rows=lesson.rows, rng=rng)
        graded = Relations.among(labels, self._class_count, send) if labels.is_graded else None
        batch = Batch(
            output, send(labels.numbers), send(lesson.rows), lesson.learner, lesson.joined, other_view, graded
        )
        loss = self._objective(batch)
        loss.backward()
        # Equal already, but for the order in which a GPU adds.
        self._process_group.all_reduce_mean([own.grad for own in self._objective.parameters() if own.grad is not None])
        return loss.detach(), batch

    @torch.no_grad()
    def embed(self, network: TrainableStages, rows: np.ndarray, rng: np.random.Generator) -> Output:
        return self._pass(_Tensors(network, self._features.per_case), rows, rng)

    def _pass(self, network: nn.Module, rows: np.ndarray, rng: np.random.Generator) -> Output:
        """Random draws cover the global batch, so results don't depend on the world size, except through dropout."""
        process_group, runtime = self._process_group, self._features.runtime
        process_group.check_can_shard(len(rows), "a batch")
        shard, per_case = process_group.shard(len(rows)), self._features.per_case
        patches = self._trainable.choose_patches(len(rows) * per_case)
        inputs, seed = self._features.training(rows, rng, shard), int(rng.integers(2**62))
        reseed_torch(seed + 1 + process_group.rank)
        with runtime.autocast():
            own = network(
                inputs, None if patches is None else patches.unflatten(0, (-1, per_case))[shard].flatten(0, 1)
            )
        reseed_torch(seed)
        raw, feature, *attention = (process_group.all_gather(part, len(rows)) for part in own)
        return Output.of(raw, self._trainable.sizes, feature, attention[0] if attention else None)


class _Tensors(nn.Module):
    """DDP does not look inside a dataclass, and would silently leave the first step's gradients unshared."""

    def __init__(self, trainable: TrainableStages, per_case: int) -> None:
        super().__init__()
        self.trainable, self._per_case = trainable, per_case

    def forward(self, inputs: Tensor, patches: Tensor | None) -> list[Tensor]:
        output = self.trainable(inputs, patches)
        output = self.trainable.of_cases(output, self._per_case) if self._per_case > 1 else output
        return [part for part in (output.raw, output.feature, output.attention) if part is not None]
