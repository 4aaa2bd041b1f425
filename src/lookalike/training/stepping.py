"""One step of metric learning. Nothing in it waits for a GPU."""

from dataclasses import dataclass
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


@dataclass(frozen=True)
class Drawn:
    count: int
    """The rows of the global batch."""
    inputs: Tensor
    """The frozen features of this rank's shard. With `quarters`, a turned view follows each."""
    quarters: np.ndarray | None
    seed: int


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

    def draw(self, rows: np.ndarray, rng: np.random.Generator) -> Drawn:
        """The views of a step."""
        return self._draw(rows, rng, self._objective._needs_turned_views)

    def backward(self, lesson: Lesson, drawn: Drawn, rng: np.random.Generator) -> tuple[Tensor, Batch]:
        """Leave the gradients of the lesson's loss in the parameters. Returns that loss, and the batch."""
        (output, *others), send = self._pass(self._shared, drawn), self._features.runtime.send
        output.raw.retain_grad()
        labels, other_view = self._labels[lesson.rows], partial(self.embed, rows=lesson.rows, rng=rng)
        graded = Relations.among(labels, self._class_count, send) if labels.is_graded else None
        turned = None if drawn.quarters is None else (others[0], send(drawn.quarters))
        batch = Batch(
            output, send(labels.numbers), send(lesson.rows), lesson.learner, lesson.joined, other_view, graded, turned
        )
        loss = self._objective(batch)
        loss.backward()
        # Equal already, but for the order in which a GPU adds.
        self._process_group.all_reduce_mean([own.grad for own in self._objective.parameters() if own.grad is not None])
        return loss.detach(), batch

    @torch.no_grad()
    def embed(self, network: TrainableStages, rows: np.ndarray, rng: np.random.Generator) -> Output:
        return self._pass(_Tensors(network, self._features.per_case), self._draw(rows, rng))[0]

    def _draw(self, rows: np.ndarray, rng: np.random.Generator, turned: bool = False) -> Drawn:
        """Random draws cover the global batch, so results don't depend on the world size, except through dropout."""
        self._process_group.check_can_shard(len(rows), "a batch")
        shard = self._process_group.shard(len(rows))
        inputs, quarters = self._features.training(rows, rng, shard), None
        if turned:
            quarters = rng.integers(4, size=len(rows))
            inputs = torch.stack([inputs, self._features.turned(rows, quarters, rng, shard)], dim=1).flatten(0, 1)
        return Drawn(len(rows), inputs, quarters, int(rng.integers(2**62)))

    def _pass(self, network: nn.Module, drawn: Drawn) -> list[Output]:
        """That of the batch, and then that of any turned views."""
        process_group, count, views = self._process_group, drawn.count, 1 if drawn.quarters is None else 2
        patches = self._trainable.choose_patches(count * views * self._features.per_case)
        if patches is not None:
            patches = patches.unflatten(0, (count, -1))[process_group.shard(count)].flatten(0, 1)
        reseed_torch(drawn.seed + 1 + process_group.rank)
        with self._features.runtime.autocast():
            own = network(drawn.inputs, patches)
        reseed_torch(drawn.seed)
        gathered = ([process_group.all_gather(part[view::views], count) for part in own] for view in range(views))
        return [
            Output.of(raw, self._trainable.sizes, feature, next(iter(rest), None)) for raw, feature, *rest in gathered
        ]


class _Tensors(nn.Module):
    """DDP does not look inside a dataclass, and would silently leave the first step's gradients unshared."""

    def __init__(self, trainable: TrainableStages, per_case: int) -> None:
        super().__init__()
        self.trainable, self._per_case = trainable, per_case

    def forward(self, inputs: Tensor, patches: Tensor | None) -> list[Tensor]:
        output = self.trainable(inputs, patches)
        output = self.trainable.of_cases(output, self._per_case) if self._per_case > 1 else output
        return [part for part in (output.raw, output.feature, output.attention) if part is not None]
