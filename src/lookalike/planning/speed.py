"""Measuring how fast this machine runs a network, to fit a run into its minutes."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from lookalike.models.devices import Runtime
from lookalike.models.network import Network
from lookalike.models.randomness import seeded

_IMAGES, _MOST_CALLS, _SECONDS_TO_MEASURE = 16, 5, 0.6


@dataclass(frozen=True)
class Speeds:
    """Seconds per image."""

    frozen: float
    trainable: float
    training: float
    """Forward and backward through the trainable stages."""


@seeded(0, "measuring")
def measure_speeds(network: Network, runtime: Runtime, training: bool = False) -> Speeds:
    """The network must be a spare one: it moves to the device, and a pass in training moves its statistics."""
    count, views = _IMAGES if runtime.device.type == "cpu" else 4 * _IMAGES, network.views
    pixels = torch.zeros(count, views.height, views.width, 3, dtype=torch.uint8, device=runtime.device)
    frozen, trainable = network.to(runtime.device).frozen, network.trainable.eval()
    with torch.no_grad(), runtime.autocast():
        inputs = frozen(pixels)
        passes = seconds_of(lambda: frozen(pixels)) / count, seconds_of(lambda: trainable(inputs).raw) / count

    def learn() -> Tensor:
        with runtime.autocast():
            total = trainable.train()(inputs, trainable.choose_patches(count)).raw.sum()
        total.backward()
        return total

    return Speeds(*passes, seconds_of(learn) / count if training else 0)


def seconds_of(work: Callable[[], Tensor]) -> float:
    """The quickest of a few calls, since the first also pays for warming up."""
    times: list[float] = []
    while len(times) < 2 or (len(times) < _MOST_CALLS and sum(times) < _SECONDS_TO_MEASURE):
        started = time.perf_counter()
        work().sum().item()
        times.append(time.perf_counter() - started)
    return min(times)
