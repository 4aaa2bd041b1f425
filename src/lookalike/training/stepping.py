"""One training step of metric learning, and loading the next step's batch in advance.

A step never makes the CPU wait for the GPU.
"""

import threading
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from lookalike.console import warn
from lookalike.data.labels import Labels
from lookalike.errors import LookalikeError
from lookalike.networks.devices import TOO_LARGE_FOR_THE_GPU, Runtime, is_out_of_memory, reseed_torch
from lookalike.networks.feature_cache import FeatureCache
from lookalike.networks.stages import Output, TrainableStages
from lookalike.objectives import Batch, Objective
from lookalike.objectives.base import Relations
from lookalike.schedules import BatchSpec, Schedule
from lookalike.training.case_sampling import CaseSampler, DrawnImages


@dataclass(frozen=True)
class LoadedBatch:
    """The network's inputs for one training step."""

    count: int
    """The number of cases in the whole batch, over all processes."""
    images: DrawnImages
    """The images that were drawn from the cases of the whole batch."""
    inputs: Tensor
    """The frozen stages' output for this process's share of the batch. If `quarters` is set, each image is followed by
    a rotated view of it."""
    quarters: np.ndarray | None
    """The number of quarter turns of each image's rotated view, or None if the objective needs no rotated views."""
    seed: int

    @property
    def views(self) -> int:
        return 1 if self.quarters is None else 2


class Stepper:
    """Loads a batch, passes it through the network and the objective, and computes the gradients."""

    def __init__(
        self,
        trainable: TrainableStages,
        objective: Objective,
        features: FeatureCache,
        sampler: CaseSampler,
        labels: Labels,
        class_count: int,
        scaler: torch.amp.GradScaler,
        images_per_pass: int,
    ) -> None:
        self._trainable, self._objective, self._features, self._labels = trainable, objective, features, labels
        self._process_group, self._class_count = features.process_group, class_count
        self._sampler, self._scaler, self._reading = sampler, scaler, threading.Lock()
        # With a static graph, DDP allows unused parameters, which a truncated backbone has, without searching for them
        # at each step.
        self._local = _TensorOutputs(trainable, images_per_pass)
        self._synchronised: nn.Module = self._local
        if self._process_group.connected:
            self._synchronised = DistributedDataParallel(self._synchronised, static_graph=True)

    def draw(self, rows: np.ndarray, rng: np.random.Generator) -> LoadedBatch:
        """Load the network's inputs for the given rows. It is safe to call this from another thread."""
        return self._draw(rows, rng, self._objective.needs_turned_views)

    def backward(self, spec: BatchSpec, drawn: LoadedBatch, rng: np.random.Generator) -> tuple[Tensor, Batch]:
        """Compute the batch's loss and store its gradients in the parameters.

        Return the loss and the `Batch`. If the GPU runs out of memory, the step is repeated with fewer images in each
        pass.
        """
        patches, state = self._patches(drawn), rng.bit_generator.state
        while True:
            try:
                return self._backward(spec, drawn, patches, rng)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                self._halve_passes(len(drawn.inputs), error)
            self._trainable.zero_grad()
            self._objective.zero_grad()
            # Release PyTorch's cached memory, because cuBLAS and cuDNN allocate their memory outside that cache.
            torch.cuda.empty_cache()
            rng.bit_generator.state = state

    def _backward(
        self, spec: BatchSpec, drawn: LoadedBatch, patches: Tensor | None, rng: np.random.Generator
    ) -> tuple[Tensor, Batch]:
        (output, *turned_outputs), send = self._forward(self._synchronised, drawn, patches), self._features.runtime.send
        output.raw.retain_grad()
        if (scores := self._local.image_scores) is not None:
            self._sampler.remember(drawn.images, self._process_group.all_gather(scores, drawn.count))
        labels, other_view = self._labels[spec.rows], partial(self.embed, rows=spec.rows, rng=rng)
        relations = Relations.among(labels, self._class_count, send)
        turned = None if drawn.quarters is None else (turned_outputs[0], send(drawn.quarters))
        batch = Batch(
            output,
            send(labels.numbers),
            send(spec.rows),
            spec.learner,
            spec.joined,
            other_view,
            relations,
            turned,
        )
        loss = self._objective(batch)
        self._scaler.scale(loss).backward()
        if self._scaler.is_enabled() and output.raw.grad is not None:
            # Undo the loss scaling on this gradient, because schedules read it.
            output.raw.grad /= self._scaler.scale(torch.ones_like(loss))
        # All processes computed the same gradients for the objective, apart from rounding. Averaging keeps them
        # identical.
        self._process_group.all_reduce_mean(
            [parameter.grad for parameter in self._objective.parameters() if parameter.grad is not None]
        )
        return loss.detach(), batch

    def _halve_passes(self, images: int, error: Exception) -> None:
        half = min(self._local.images_per_pass or images, images) // 2
        if not half:
            raise LookalikeError(TOO_LARGE_FOR_THE_GPU) from error
        # The other processes are waiting inside this step, and cannot repeat it.
        if self._process_group.connected:
            raise LookalikeError(
                f"A GPU ran out of memory. Start again with --set hardware.images_per_pass={half}, or fewer."
            ) from error
        warn(
            "The GPU ran out of memory. Training continues with the same batches, but passes them through the network "
            f"in smaller parts (hardware.images_per_pass = {half})."
        )
        self._local.images_per_pass = half

    @torch.no_grad()
    def embed(self, network: TrainableStages, rows: np.ndarray, rng: np.random.Generator) -> Output:
        """Pass newly drawn training views of the given rows through `network`, without gradients."""
        drawn, tensors = self._draw(rows, rng), _TensorOutputs(network, self._local.images_per_pass)
        return self._forward(tensors, drawn, self._patches(drawn))[0]

    def _draw(self, rows: np.ndarray, rng: np.random.Generator, turned: bool = False) -> LoadedBatch:
        """Load this process's share of a batch.

        Random numbers are drawn for the whole batch, so the results do not depend on the number of processes, except
        through dropout.
        """
        self._process_group.check_can_shard(len(rows), "a batch")
        shard = self._process_group.shard(len(rows))
        with self._reading:
            images = self._sampler.draw(rows, rng)
            inputs, quarters = self._features.training(images.numbers, rng, shard), None
            if turned:
                quarters = rng.integers(4, size=len(rows))
                inputs = torch.stack([inputs, self._features.turned(rows, quarters, rng, shard)], dim=1).flatten(0, 1)
        return LoadedBatch(len(rows), images, inputs, quarters, int(rng.integers(2**62)))

    def _patches(self, drawn: LoadedBatch) -> Tensor | None:
        patches = self._trainable.choose_patches(drawn.count * drawn.views * self._sampler.per_case)
        shard = self._process_group.shard(drawn.count)
        return None if patches is None else patches.unflatten(0, (drawn.count, -1))[shard].flatten(0, 1)

    def _forward(self, network: nn.Module, drawn: LoadedBatch, patches: Tensor | None) -> list[Output]:
        """Run the network and gather its output from all processes.

        Return the output for the batch, followed by the output for the rotated views if there are any.
        """
        process_group, count, views = self._process_group, drawn.count, drawn.views
        reseed_torch(drawn.seed + 1 + process_group.rank)
        runtime, log_weights = self._features.runtime, drawn.images.log_weights[process_group.shard(count)]
        with runtime.autocast():
            local_tensors = network(
                drawn.inputs, patches, runtime.send(log_weights) if log_weights[0, 1:].size else None
            )
        reseed_torch(drawn.seed)
        gathered = (
            [process_group.all_gather(part[view::views], count) for part in local_tensors] for view in range(views)
        )
        return [
            Output.of(raw, self._trainable.sizes, feature, next(iter(attention), None))
            for raw, feature, *attention in gathered
        ]


class _TensorOutputs(nn.Module):
    """Wraps the trainable stages so that they return a list of tensors instead of a dataclass.

    DistributedDataParallel does not look inside a dataclass, and would silently leave the first step's gradients
    unsynchronised.
    """

    def __init__(self, trainable: TrainableStages, images_per_pass: int) -> None:
        super().__init__()
        self.trainable, self.images_per_pass = trainable, images_per_pass
        self.image_scores: Tensor | None = None
        """(B, M): the gate's scores of the images in the latest call, or None if each case had one image."""

    def forward(self, inputs: Tensor, patches: Tensor | None, log_weights: Tensor | None) -> list[Tensor]:
        """Run the trainable stages. If `log_weights` (B, M) is given, pool each M consecutive images into a case."""
        is_whole = not 0 < self.images_per_pass < len(inputs)
        output = self.trainable(inputs, patches) if is_whole else self._in_passes(inputs, patches)
        if log_weights is not None:
            self.image_scores = self.trainable.image_scores(output.feature).detach().view_as(log_weights)
            output = self.trainable.of_cases(output, log_weights)
        return [part for part in (output.raw, output.feature, output.attention) if part is not None]

    def _in_passes(self, inputs: Tensor, patches: Tensor | None) -> Output:
        """Pass the batch through the network in several parts to save memory, and concatenate the outputs.

        The loss still sees the whole batch. No activations are kept, so the backward pass recomputes one part at a
        time.
        """
        count = -(-len(inputs) // self.images_per_pass)
        parts = zip(
            inputs.tensor_split(count), [None] * count if patches is None else patches.tensor_split(count), strict=True
        )
        outputs = [checkpoint(self.trainable, *part, use_reentrant=False) for part in parts]
        raw, feature = torch.cat([output.raw for output in outputs]), torch.cat([output.feature for output in outputs])
        attention = None if outputs[0].attention is None else torch.cat([output.attention for output in outputs])
        return Output.of(raw, self.trainable.sizes, feature, attention)


def gains_from_prefetch(runtime: Runtime, schedule: Schedule) -> bool:
    """Return whether to load the next batch in a background thread, which is done only on CUDA.

    A CPU needs all its cores for the step, and Apple's GPU aborts when two threads use it at once.
    """
    return runtime.is_cuda and schedule.draws_ahead


class Prefetcher:
    """Loads the next step's batch in a background thread while the current step runs.

    A batch depends only on the random generator of its step, so loading it early does not change it.
    """

    def __init__(self, schedule: Schedule, stepper: Stepper, runtime: Runtime) -> None:
        self._schedule, self._stepper = schedule, stepper
        # CUDA's current device is set for each thread, and a new thread starts with device 0.
        gpu = torch.empty(0, device=runtime.device).device
        self._thread = ThreadPoolExecutor(
            1, initializer=lambda: torch.cuda.set_device(gpu) if runtime.is_cuda else None
        )
        self._ahead: dict[int, tuple[BatchSpec, Future[LoadedBatch], np.random.Generator]] = {}

    def start(self, step: int, rng: np.random.Generator) -> None:
        spec = self._schedule.next_batch(step, rng)
        self._ahead[step] = spec, self._thread.submit(self._stepper.draw, spec.rows, rng), rng

    def take(self, step: int, rng: np.random.Generator) -> tuple[BatchSpec, LoadedBatch, np.random.Generator]:
        """Return a step's specification, its loaded batch, and its random generator in the state after the loading.

        If `start` was not called for this step, the batch is loaded now with `rng`.
        """
        if step in self._ahead:
            spec, drawing, rng = self._ahead.pop(step)
            return spec, drawing.result(), rng
        spec = self._schedule.next_batch(step, rng)
        return spec, self._stepper.draw(spec.rows, rng), rng

    def wait(self) -> None:
        wait([drawing for _, drawing, _ in self._ahead.values()])
