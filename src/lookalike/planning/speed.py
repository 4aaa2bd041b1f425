"""Measuring how fast this machine runs a network, to fit a run into its minutes."""

import copy
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from lookalike.models.devices import Runtime
from lookalike.models.network import Network

_IMAGES, _MOST_CALLS, _SECONDS_TO_MEASURE = 16, 5, 0.6


@dataclass(frozen=True)
class Speeds:
    """Seconds per image."""

    frozen: float
    trainable: float
    training: float
    """Forward and backward through the rest."""


def measure_speeds(network: Network, runtime: Runtime, training: bool = False) -> Speeds:
    count = _IMAGES if runtime.device.type == "cpu" else 4 * _IMAGES
    pixels = torch.zeros(count, network.views.height, network.views.width, 3, dtype=torch.uint8, device=runtime.device)
    with torch.no_grad(), runtime.autocast():
        inputs = network.frozen(pixels)
        frozen, trainable = _seconds(lambda: network.frozen(pixels)), _seconds(lambda: network.trainable(inputs).raw)
    if not training:
        return Speeds(frozen / count, trainable / count, 0)

    # A copy, since a pass in training mode moves BatchNorm's statistics.
    trained = copy.deepcopy(network.trainable).train()

    def learn() -> Tensor:
        with runtime.autocast():
            total = trained(inputs, trained.choose_patches(count)).raw.sum()
        total.backward()
        return total

    return Speeds(frozen / count, trainable / count, _seconds(learn) / count)


def _seconds(work: Callable[[], Tensor]) -> float:
    """The quickest of a few calls, since the first also pays for warming up."""
    times: list[float] = []
    while len(times) < 2 or (len(times) < _MOST_CALLS and sum(times) < _SECONDS_TO_MEASURE):
        started = time.perf_counter()
        work().sum().item()
        times.append(time.perf_counter() - started)
    return min(times)
