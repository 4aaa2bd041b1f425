"""Reading the next step's views in a thread, while this step runs."""

from concurrent.futures import Future, ThreadPoolExecutor, wait

import numpy as np
import torch

from lookalike.models.devices import Runtime
from lookalike.schedules import BatchSpec, Schedule
from lookalike.training.stepping import Drawn, Stepper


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
