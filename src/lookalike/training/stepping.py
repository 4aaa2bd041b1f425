"""One step of metric learning, and reading the next step's views in advance."""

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

# --- One step of metric learning. Nothing in it waits for a GPU.


@dataclass(frozen=True)
class Drawn:
    count: int
    """The rows of the global batch."""
    inputs: Tensor
    """The frozen features of this rank's shard. With `quarters`, a turned view follows each."""
    quarters: np.ndarray | None
    seed: int

    @property
    def views(self) -> int:
        return 1 if self.quarters is None else 2


class Stepper:
    def __init__(
        self,
        trainable: TrainableStages,
        objective: Objective,
        features: FeatureCache,
        labels: Labels,
        class_count: int,
        scaler: torch.amp.GradScaler,
        images_per_pass: int,
    ) -> None:
        self._trainable, self._objective, self._features, self._labels = trainable, objective, features, labels
        self._process_group, self._class_count = features.process_group, class_count
        self._scaler, self._reading = scaler, threading.Lock()
        # A static graph may leave parameters unused, as a cut backbone does, and needs no search for them at each step.
        self._own = _Tensors(trainable, features.per_case, images_per_pass)
        self._shared: nn.Module = self._own
        if self._process_group.connected:
            self._shared = DistributedDataParallel(self._shared, static_graph=True)

    def draw(self, rows: np.ndarray, rng: np.random.Generator) -> Drawn:
        """The views of a step. Another thread may call this."""
        return self._draw(rows, rng, self._objective.needs_turned_views)

    def backward(self, spec: BatchSpec, drawn: Drawn, rng: np.random.Generator) -> tuple[Tensor, Batch]:
        """Leave the gradients of the batch's loss in the parameters. Returns that loss, and the batch."""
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
            torch.cuda.empty_cache()  # cuBLAS and cuDNN allocate outside PyTorch's cache.
            rng.bit_generator.state = state

    def _backward(
        self, spec: BatchSpec, drawn: Drawn, patches: Tensor | None, rng: np.random.Generator
    ) -> tuple[Tensor, Batch]:
        (output, *others), send = self._pass(self._shared, drawn, patches), self._features.runtime.send
        output.raw.retain_grad()
        labels, other_view = self._labels[spec.rows], partial(self.embed, rows=spec.rows, rng=rng)
        relations = Relations.among(labels, self._class_count, send)
        turned = None if drawn.quarters is None else (others[0], send(drawn.quarters))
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
            output.raw.grad /= self._scaler.scale(torch.ones_like(loss))  # Schedules read it.
        # Equal already, but for the order in which a GPU adds.
        self._process_group.all_reduce_mean([own.grad for own in self._objective.parameters() if own.grad is not None])
        return loss.detach(), batch

    def _halve_passes(self, images: int, error: Exception) -> None:
        half = min(self._own.images_per_pass or images, images) // 2
        if not half:
            raise LookalikeError(TOO_LARGE_FOR_THE_GPU) from error
        if self._process_group.connected:  # The other ranks are waiting inside the step, and cannot repeat it.
            raise LookalikeError(
                f"A GPU ran out of memory. Start again with --set hardware.images_per_pass={half}, or fewer."
            ) from error
        warn(f"The GPU ran out of memory. Going on with the same batches, and hardware.images_per_pass = {half}.")
        self._own.images_per_pass = half

    @torch.no_grad()
    def embed(self, network: TrainableStages, rows: np.ndarray, rng: np.random.Generator) -> Output:
        drawn, tensors = self._draw(rows, rng), _Tensors(network, self._features.per_case, self._own.images_per_pass)
        return self._pass(tensors, drawn, self._patches(drawn))[0]

    def _draw(self, rows: np.ndarray, rng: np.random.Generator, turned: bool = False) -> Drawn:
        """Random draws cover the global batch, so results don't depend on the world size, except through dropout."""
        self._process_group.check_can_shard(len(rows), "a batch")
        shard = self._process_group.shard(len(rows))
        with self._reading:
            inputs, quarters = self._features.training(rows, rng, shard), None
            if turned:
                quarters = rng.integers(4, size=len(rows))
                inputs = torch.stack([inputs, self._features.turned(rows, quarters, rng, shard)], dim=1).flatten(0, 1)
        return Drawn(len(rows), inputs, quarters, int(rng.integers(2**62)))

    def _patches(self, drawn: Drawn) -> Tensor | None:
        patches = self._trainable.choose_patches(drawn.count * drawn.views * self._features.per_case)
        shard = self._process_group.shard(drawn.count)
        return None if patches is None else patches.unflatten(0, (drawn.count, -1))[shard].flatten(0, 1)

    def _pass(self, network: nn.Module, drawn: Drawn, patches: Tensor | None) -> list[Output]:
        """That of the batch, and then that of any turned views."""
        process_group, count, views = self._process_group, drawn.count, drawn.views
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

    def __init__(self, trainable: TrainableStages, per_case: int, images_per_pass: int) -> None:
        super().__init__()
        self.trainable, self._per_case, self.images_per_pass = trainable, per_case, images_per_pass

    def forward(self, inputs: Tensor, patches: Tensor | None) -> list[Tensor]:
        is_whole = not 0 < self.images_per_pass < len(inputs)
        output = self.trainable(inputs, patches) if is_whole else self._in_passes(inputs, patches)
        output = self.trainable.of_cases(output, self._per_case) if self._per_case > 1 else output
        return [part for part in (output.raw, output.feature, output.attention) if part is not None]

    def _in_passes(self, inputs: Tensor, patches: Tensor | None) -> Output:
        """The loss sees the whole batch. No activations are kept: the backward pass repeats one part at a time."""
        count = -(-len(inputs) // self.images_per_pass)
        parts = zip(
            inputs.tensor_split(count), [None] * count if patches is None else patches.tensor_split(count), strict=True
        )
        outputs = [checkpoint(self.trainable, *part, use_reentrant=False) for part in parts]
        raw, feature = torch.cat([one.raw for one in outputs]), torch.cat([one.feature for one in outputs])
        attention = None if outputs[0].attention is None else torch.cat([one.attention for one in outputs])
        return Output.of(raw, self.trainable.sizes, feature, attention)


# --- Reading the next step's views in a thread, while this step runs.


def gains_from_prefetch(runtime: Runtime, schedule: Schedule) -> bool:
    """Only on CUDA. A CPU needs every core for the step, and Apple's GPU aborts when two threads use it at once."""
    return runtime.is_cuda and schedule.draws_ahead


class Prefetcher:
    """A batch depends only on its step's generator, so it is the same whenever it is drawn."""

    def __init__(self, schedule: Schedule, stepper: Stepper, runtime: Runtime) -> None:
        self._schedule, self._stepper = schedule, stepper
        # Each thread has a current GPU of its own, at first number 0.
        gpu = torch.empty(0, device=runtime.device).device
        self._thread = ThreadPoolExecutor(
            1, initializer=lambda: torch.cuda.set_device(gpu) if runtime.is_cuda else None
        )
        self._ahead: dict[int, tuple[BatchSpec, Future[Drawn], np.random.Generator]] = {}

    def start(self, step: int, rng: np.random.Generator) -> None:
        spec = self._schedule.next_batch(step, rng)
        self._ahead[step] = spec, self._thread.submit(self._stepper.draw, spec.rows, rng), rng

    def take(self, step: int, rng: np.random.Generator) -> tuple[BatchSpec, Drawn, np.random.Generator]:
        """Drawn now from `rng`, unless it was started. The generator comes back as the drawing left it."""
        if step in self._ahead:
            spec, drawing, rng = self._ahead.pop(step)
            return spec, drawing.result(), rng
        spec = self._schedule.next_batch(step, rng)
        return spec, self._stepper.draw(spec.rows, rng), rng

    def wait(self) -> None:
        wait([drawing for _, drawing, _ in self._ahead.values()])
