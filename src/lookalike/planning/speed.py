"""How fast this machine runs a network, as a rule and right now, to fit a run into its minutes."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from joblib import cpu_count
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from lookalike.errors import LookalikeError
from lookalike.models.devices import TOO_LARGE_FOR_THE_GPU, Runtime, cpu_has, is_out_of_memory
from lookalike.models.network import Network
from lookalike.models.randomness import seeded

_IMAGES, _MOST_CALLS, _SECONDS_TO_MEASURE = 16, 5, 0.6
# Operations a second. Measured on Zen 3, Zen 5 and Emerald Rapids; the others are cautious guesses.
_SPEED_OF_A_CORE, _SPEED_OF_ANOTHER_CORE = {"AVX2": 50e9, "AVX512": 60e9}, 30e9
_SPEED_OF_A_CORE_WITH = {
    "amx_bf16": {"bfloat16": 280e9, "float32": 90e9},
    "avx512_bf16": {"bfloat16": 145e9, "float32": 105e9},
}
_SPEED_OF_A_GPU = {"bfloat16": 8e12, "float16": 5e12, "float32": 2e12}
# Small batches keep many cores only partly busy.
_GAIN_FROM_CORES = 0.75


@dataclass(frozen=True)
class Speeds:
    """Seconds per image."""

    frozen: float
    trainable: float
    training: float
    """Forward and backward through the trainable stages."""


def usual_speed(runtime: Runtime) -> float:
    """Floating-point operations a second, by the kind of hardware alone."""
    if runtime.device.type != "cpu":
        return _SPEED_OF_A_GPU[runtime.precision]
    # joblib knows a container's quota, which PyTorch's number of threads ignores.
    cores = min(torch.get_num_threads(), cpu_count())
    speed = _SPEED_OF_A_CORE.get(torch.backends.cpu.get_cpu_capability(), _SPEED_OF_ANOTHER_CORE)
    speed = next(
        (own.get(runtime.precision, speed) for name, own in _SPEED_OF_A_CORE_WITH.items() if cpu_has(name)), speed
    )
    return speed * min(cores, 2 * (cores / 2) ** _GAIN_FROM_CORES)


@torch.no_grad()
def operations_by_layer(network: Network) -> list[int]:
    """For one image, through a network with nothing frozen: the stem, each stage, and what follows them."""
    views, counts = network.views, []
    values = network.frozen(torch.zeros(1, views.height, views.width, 3, dtype=torch.uint8))
    for layer in network.trainable.requires_grad_(False).branches[0].get_submodule("layers").children():
        with FlopCounterMode(display=False) as counter:
            values = layer(values)
        counts.append(counter.get_total_flops())
    return counts


@seeded(0, "measuring")
def measure_speeds(network: Network, runtime: Runtime, training: bool = False) -> Speeds:
    """The network moves to the device. With `training` it must be a spare copy, since that changes its statistics."""
    count = _IMAGES if runtime.device.type == "cpu" else 4 * _IMAGES
    while True:
        try:
            return _speeds_of_a_batch(network, runtime, training, count)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            if not (count := count // 2):
                raise LookalikeError(TOO_LARGE_FOR_THE_GPU) from error
        torch.cuda.empty_cache()


def _speeds_of_a_batch(network: Network, runtime: Runtime, training: bool, count: int) -> Speeds:
    views = network.views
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
