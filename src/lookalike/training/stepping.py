"""One step of metric learning. Nothing in it waits for a GPU."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lookalike.models.appearance import pooled
from lookalike.models.feature_cache import FeatureCache
from lookalike.models.feature_map import FeatureMap
from lookalike.models.network import Network
from lookalike.models.randomness import reseed_torch
from lookalike.models.trainable_stages import Output, TrainableStages
from lookalike.objectives import Batch, Objective
from lookalike.schedules import Lesson

_EarlyFeatures = Callable[[Tensor, Tensor | None], tuple[FeatureMap, Tensor]]


class Stepper:
    def __init__(self, network: Network, objective: Objective, features: FeatureCache, labels: np.ndarray) -> None:
        trainable = network.trainable
        self._trainable, self._objective, self._features, self._labels = trainable, objective, features, labels
        self._process_group = features.process_group
        # A static graph may leave parameters unused, as a cut backbone does, and needs no search for them at each step.
        self._shared: nn.Module = _Tensors(trainable, network.early_features if objective._anchors else None)
        if self._process_group.connected:
            self._shared = DistributedDataParallel(self._shared, static_graph=True)

    def backward(self, lesson: Lesson, rng: np.random.Generator) -> tuple[Tensor, Batch]:
        """Leave the gradients of the lesson's loss in the parameters. Returns that loss, and the batch."""
        output, send = self._pass(self._shared, lesson.rows, rng), self._features.runtime.send
        output.raw.retain_grad()
        labels, images = send(self._labels[lesson.rows]), send(lesson.rows)
        batch = Batch(
            output, labels, images, lesson.learner, lesson.joined, lambda net: self.embed(net, lesson.rows, rng)
        )
        loss = self._objective(batch)
        loss.backward()
        # Equal already, but for the order in which a GPU adds.
        self._process_group.all_reduce_mean([own.grad for own in self._objective.parameters() if own.grad is not None])
        return loss.detach(), batch

    @torch.no_grad()
    def embed(self, network: TrainableStages, rows: np.ndarray, rng: np.random.Generator) -> Output:
        return self._pass(_Tensors(network), rows, rng)

    def _pass(self, network: nn.Module, rows: np.ndarray, rng: np.random.Generator) -> Output:
        """Random draws cover the global batch, so results don't depend on the world size, except through dropout."""
        process_group, runtime = self._process_group, self._features.runtime
        process_group.check_can_shard(len(rows), "a batch")
        shard, patches = process_group.shard(len(rows)), self._trainable.choose_patches(len(rows))
        inputs, seed = self._features.training(rows, rng, shard), int(rng.integers(2**62))
        reseed_torch(seed + 1 + process_group.rank)
        with runtime.autocast():
            own = network(inputs, None if patches is None else patches[shard])
        reseed_torch(seed)
        raw, feature, *more = (process_group.all_gather(part, len(rows)) for part in own)
        attention, under_attention, *_ = *more, None, None
        return replace(Output.of(raw, self._trainable.sizes, feature, attention), under_attention=under_attention)


class _Tensors(nn.Module):
    """DDP does not look inside a dataclass, and would silently leave the first step's gradients unshared."""

    def __init__(self, trainable: TrainableStages, early_features: _EarlyFeatures | None = None) -> None:
        super().__init__()
        self.trainable, self._early_features = trainable, early_features

    def forward(self, inputs: Tensor, patches: Tensor | None) -> list[Tensor]:
        last, early = (
            self._early_features(inputs, patches)
            if self._early_features
            else (self.trainable.features(inputs, patches), None)
        )
        output = self.trainable.pool(last)
        if output.attention is None:
            return [output.raw, output.feature]
        if early is None:
            return [output.raw, output.feature, output.attention]
        seen = output.attention if last.kept is None else output.attention * last.kept.unflatten(1, (1, *last.shape))
        return [output.raw, output.feature, output.attention, pooled(early.detach(), seen)]
