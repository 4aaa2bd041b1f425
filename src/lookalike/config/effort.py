"""How fast this machine is, and how many pixels and tuned stages a time budget therefore buys."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from joblib import cpu_count
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from lookalike.config.backbone import choose_backbone, frozen_stages, used_stages
from lookalike.config.settings import Config
from lookalike.console import note
from lookalike.data.views import Views, ViewSettings, fitting_size, round_size
from lookalike.errors import LookalikeError
from lookalike.inference.description import BackboneSettings
from lookalike.networks.backbones.family import Stages, build_stages
from lookalike.networks.backbones.sources import Source
from lookalike.networks.building import fallback_of
from lookalike.networks.devices import TOO_LARGE_FOR_THE_GPU, Runtime, cpu_has, is_out_of_memory, seeded
from lookalike.networks.network import Network
from lookalike.settings import updated

# --- How fast this machine runs a network, as a rule and right now, to fit a run into its minutes.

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


# --- How much a time budget buys: pixels, tuned stages and live augmentation.
#
# It counts operations and reads no clock, so that a machine which is busy for a moment chooses the same.


@dataclass(frozen=True)
class Effort:
    side: int
    """That of a square of the image's area."""
    tuned_share: float = 0
    """Of the stages used. One is always tuned."""
    live_views: bool = False
    epochs: int = 8
    """That the time must allow. With fewer, more steps of a smaller effort validate better."""

    def as_asked(self, request: Config) -> "Effort":
        return self if request.budget.live_views is None else replace(self, live_views=request.budget.live_views)


UNTIMED_ON_A_CPU, UNTIMED_ON_A_GPU = Effort(144), Effort(224)
# From the richest. Tuning two fifths leaves the features frozen that the appearance subspace reads.
_DEEP = (
    Effort(224, 1, True, 40),
    Effort(224, 0.4, True, 20),
    Effort(168, 0.4, True, 14),
    Effort(144, 0.4, True),
    Effort(144, 0.25),
)
_SHALLOW = tuple(map(Effort, (144, 128, 112, 84)))
_SHALLOW_ON_A_GPU = (Effort(224), Effort(168), *_SHALLOW)
# On new classes pixels bring more than steps do, and tuning costs more than it brings.
_FOR_UNSEEN_CLASSES = tuple(map(Effort, (224, 196, 168, 144, 112, 84)))
_SHARE_FOR_PASSES, _SHARE_FOR_PASSES_ON_UNSEEN_CLASSES = 0.4, 0.7
_FEWEST_STEPS_OF_AN_EPOCH = 30
_UNTRAINED_SIDE = 168
_PASSES_OF_A_STEP = 3.3
# The untrained baseline passes the test and validation splits, and part of the training split.
_SHARE_IN_TRAINING, _SHARE_IN_THE_BASELINE = 0.7, 0.4


@dataclass(frozen=True)
class Operations:
    """Of one image of one pixel."""

    by_layer: list[float]
    """The stem, and then each stage."""
    used: int
    drops_patches: bool


def choose_effort(request: Config, operations: Operations, images: int, runtime: Runtime, grows: bool) -> Effort:
    """The richest that leaves enough of the request's minutes for training."""
    affordable = 60 * (request.budget.minutes or 0) * usual_speed(runtime)
    # The plain views, and so the gallery's vectors, are computed in float32.
    exact_pass = usual_speed(runtime) / usual_speed(runtime.exact())
    unseen, layers, used = request.data.unseen_classes, operations.by_layer, operations.used
    grows = grows and not unseen and request.backbone.pretrained and request.recipe == "default"
    shallow = _SHALLOW if runtime.device.type == "cpu" else _SHALLOW_ON_A_GPU
    efforts = _FOR_UNSEEN_CLASSES if unseen else (*(_DEEP if grows else ()), *shallow)
    if not request.trains:
        efforts = tuple(effort for effort in _FOR_UNSEEN_CLASSES if runtime.is_cuda or effort.side <= _UNTRAINED_SIDE)
    wanted = max(_SHARE_IN_TRAINING * images, _FEWEST_STEPS_OF_AN_EPOCH * request.batch.images)

    def fits(effort: Effort) -> bool:
        height, width = request.views.image_size or (effort.side, effort.side)
        count, budget = frozen_stages(request, used, effort.tuned_share), affordable / (height * width)
        cut = count + 1 if count else 0
        frozen, tuned = sum(layers[:cut]), sum(layers[cut : used + 1])
        baseline = _SHARE_IN_THE_BASELINE * sum(layers[cut:])
        passes = images * (exact_pass * (frozen + tuned) + baseline)
        if effort not in _DEEP:
            return passes <= budget * (
                _SHARE_FOR_PASSES_ON_UNSEEN_CLASSES if unseen or not request.trains else _SHARE_FOR_PASSES
            )
        share = request.backbone.token_share if cut and operations.drops_patches else 1
        draws = wanted * effort.epochs * (2 if request.budget.refit else 1)
        training = draws * (_PASSES_OF_A_STEP * share * tuned + frozen * effort.as_asked(request).live_views)
        return passes <= budget * _SHARE_FOR_PASSES and passes + training <= budget

    return next(filter(fits, efforts), efforts[-1])


# --- How many pixels the network sees.

_LEAST_SIDE_IN_A_CASE = 56


class ImageSizeRule:
    """It can be asked early, with a guess at the images' sizes. It finds the backbone and counts its work once."""

    def __init__(self, request: Config, runtime: Runtime, grows: bool = True) -> None:
        """Unless it `grows`, more time never tunes more than one stage."""
        self._request, self._runtime, self._grows = request, runtime, grows
        self._unlabelled, self.has_cases = 0, False

    def expect(self, unlabelled: int, has_few_labels: bool) -> None:
        """Images that only the gallery gets cost time too, and a few labels cannot tune much."""
        self._unlabelled, self._grows = unlabelled, self._grows and not has_few_labels

    @cached_property
    def backbone(self) -> tuple[str, Source]:
        return choose_backbone(self._request)

    @cached_property
    def asked(self) -> Views | None:
        """The views, if the request has an image size."""
        views, architecture = self._request.views, self.backbone[1].architecture
        if not views.image_size:
            return None
        # Only a patch layer cuts off what is left over; a convolution pads.
        size = round_size(views.image_size, architecture.multiple) if architecture.cuts_patches else views.image_size
        if size != views.image_size:
            note(f"Using {size[0]}×{size[1]} pixels, since patches are {architecture.multiple} wide.")
        return Views(updated(views, image_size=size))

    def effort(self, images: int) -> Effort:
        request = self._request
        if not request.budget.is_timed:
            return self._untimed.as_asked(request)
        effort = choose_effort(request, self._operations, images + self._unlabelled, self._runtime, self._grows)
        return effort.as_asked(request)

    def choose(self, sizes: np.ndarray) -> Views:
        """For images of these widths and heights (N, 2)."""
        if self.asked:
            return self.asked
        side = self.effort(len(sizes)).side
        if self.has_cases:  # Their many small images would take the whole time if they were enlarged.
            side = min(side, max(_LEAST_SIDE_IN_A_CASE, int(np.median(np.sqrt(sizes.prod(axis=1))))))
        return self._views(sizes.tolist(), side)

    def stages(self, views: ViewSettings) -> Stages:
        """The backbone without its weights, which shows how many stages it has and of what kind they are."""
        if self._request.budget.is_timed:
            return self._counted_stages
        assert views.image_size
        with torch.device("meta"):
            return build_stages(self.backbone[1].architecture, views.image_size, None)

    @cached_property
    def _counted_views(self) -> Views:
        """Operations are counted at this one size, since they grow about as the area does."""
        return self.asked or self._views([(1, 1)], self._untimed.side)

    @cached_property
    def _counted_stages(self) -> Stages:
        size = self._counted_views.height, self._counted_views.width
        with seeded(0, "backbone"):
            return build_stages(self.backbone[1].architecture, size, None)

    @property
    def _untimed(self) -> Effort:
        return UNTIMED_ON_A_CPU if self._runtime.device.type == "cpu" else UNTIMED_ON_A_GPU

    @cached_property
    def _operations(self) -> Operations:
        (name, source), views = self.backbone, self._counted_views
        network = fallback_of(self._counted_stages, source, BackboneSettings(), views.settings, [])
        *layers, _ = (count / (views.height * views.width) for count in operations_by_layer(network))
        used = used_stages(self._request, name, len(layers) - 1)
        return Operations(layers, used, network.can_drop_patches)

    def _views(self, shapes: list[tuple[int, int]], side: int) -> Views:
        size = fitting_size(shapes, side, self.backbone[1].architecture.multiple)
        return Views(updated(self._request.views, image_size=size))
