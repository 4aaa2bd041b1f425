"""Choosing the image size, the trainable stages, the augmentation and the learners that a time budget allows.

The choice rests on the backbone's speed, which is measured on the machine at hand. A run's `config.toml` records the
outcome, so repeating a run needs no clock.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from lookalike.config.backbone import choose_backbone, frozen_stages, used_stages
from lookalike.config.learners import (
    CONVOLUTION_STRIDE,
    DEFAULT_LEARNER,
    FEWEST_USEFUL_STEPS,
    LEARNER_BATCH,
    adds_learners_by_default,
    is_available,
    most_steps,
)
from lookalike.config.settings import Config
from lookalike.console import note
from lookalike.data.views import Views, ViewSettings, fitting_size, round_size
from lookalike.errors import LookalikeError
from lookalike.inference.description import BackboneSettings
from lookalike.networks.backbones.family import Stages, build_stages
from lookalike.networks.backbones.sources import Source
from lookalike.networks.building import fallback_of
from lookalike.networks.devices import TOO_LARGE_FOR_THE_GPU, Runtime, is_out_of_memory, seeded
from lookalike.networks.network import Network
from lookalike.settings import updated

_IMAGES_TO_MEASURE, _MOST_CALLS, _SECONDS_TO_MEASURE = 16, 5, 0.6
# The largest share of the time budget that one pass of all images through the network may take.
_SHARE_FOR_PASSES, _SHARE_FOR_PASSES_ON_UNSEEN_CLASSES = 0.4, 0.7
_FEWEST_STEPS_OF_AN_EPOCH = 30
_UNTRAINED_SIDE = 168
# A training step on an image costs about as much as this many forward passes.
_PASSES_OF_A_STEP = 3.3
# The approximate shares of all images that are trained on, and that the untrained baseline embeds. The baseline embeds
# the test and validation splits and a part of the training split.
_SHARE_IN_TRAINING, _SHARE_IN_THE_BASELINE = 0.7, 0.4
_LEAST_SIDE_IN_A_CASE = 56
# These costs for one image are multiples of one pass through the whole of the first backbone: an added learner's
# training step, all the passes of an added learner outside its steps, and all those of the first learner. The ratios
# hold roughly with and without bfloat16. They only choose among the levels, and a learner is timed before it trains.
_LEARNER_STEP, _PASSES_OF_A_LEARNER, _PASSES_OF_THE_FIRST = 2.3, 1.1, 1.0
_SECONDS_WITHOUT_A_NETWORK = 60
# The steps that each added learner must get before another learner or larger images are worth more than further steps.
_STEPS_BEFORE_MORE, _STEPS_AT_THE_USUAL_SIZE = 600, 250
# With added learners, the time that remains after the passes goes to them by this share.
_SHARE_FOR_LEARNERS = 0.8
_MOST_ENLARGEMENT = 1.15


@dataclass(frozen=True)
class Speeds:
    """The measured time that each part of a network takes, in seconds per image."""

    frozen: float
    trainable: float
    training: float
    """The seconds per image of a forward and a backward pass through the trainable stages."""


@torch.no_grad()
def operations_by_layer(network: Network) -> list[int]:
    """Count the floating-point operations for one image in the stem, in each stage, and in the layers after the stages.

    The network must have no frozen stages.
    """
    views, counts = network.views, []
    values = network.frozen(torch.zeros(1, views.height, views.width, 3, dtype=torch.uint8))
    for layer in network.trainable.requires_grad_(False).branches[0].get_submodule("layers").children():
        with FlopCounterMode(display=False) as counter:
            values = layer(values)
        counts.append(counter.get_total_flops())
    return counts


@seeded(0, "measuring")
def measure_speeds(network: Network, runtime: Runtime, training: bool = False) -> Speeds:
    """Move the network to the device, and time its frozen and trainable stages.

    With `training`, a training step is timed too. Pass a copy of the network in that case, because the step changes its
    BatchNorm statistics.
    """
    count = _IMAGES_TO_MEASURE if runtime.device.type == "cpu" else 4 * _IMAGES_TO_MEASURE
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
    """Time a few calls of `work` and return the shortest duration, because the first call includes warming up."""
    times: list[float] = []
    while len(times) < 2 or (len(times) < _MOST_CALLS and sum(times) < _SECONDS_TO_MEASURE):
        started = time.perf_counter()
        work().sum().item()
        times.append(time.perf_counter() - started)
    return min(times)


@dataclass(frozen=True)
class Effort:
    """One level of computing cost for a training: an image size, a share of trainable stages, a kind of augmentation
    and a number of added learners."""

    side: int
    """The image size, given as the side in pixels of a square that has the same area as the image."""
    tuned_share: float = 0
    """The share of the backbone's used stages that are trained. At least one stage is trained even if this is 0."""
    live_views: bool = False
    epochs: int = 8
    """The number of epochs that must fit into the time budget for this level to be chosen. If fewer fit, a cheaper
    level with more steps gives better validation results."""
    learners: int = 0
    steps: int = _STEPS_BEFORE_MORE
    """The number of steps that must fit for each added learner, unless half of its whole length is less."""

    def as_asked(self, request: Config) -> "Effort":
        """Return this effort with the user's setting of `live_views`, if the user gave one."""
        return self if request.budget.live_views is None else replace(self, live_views=request.budget.live_views)


UNTIMED_ON_A_CPU, UNTIMED_ON_A_GPU = Effort(144), Effort(224)
# Each list begins with the most expensive level. Training two fifths of the stages leaves the stages frozen from which
# the appearance subspace reads its features.
_EFFORTS_WITH_MORE_STAGES = (
    Effort(224, 1, True, 40),
    Effort(224, 0.4, True, 20),
    Effort(168, 0.4, True, 14),
    Effort(144, 0.4, True),
    Effort(144, 0.25),
)
_EFFORTS_WITH_ONE_STAGE = tuple(map(Effort, (144, 128, 112, 84)))
_EFFORTS_WITH_ONE_STAGE_ON_A_GPU = (Effort(224), Effort(168), *_EFFORTS_WITH_ONE_STAGE)
_USUAL_WITH_LEARNERS = Effort(152, learners=1, steps=_STEPS_AT_THE_USUAL_SIZE)
_EFFORTS_WITH_LEARNERS = (
    *(Effort(side, learners=count) for count, side in ((3, 224), (3, 192), (2, 224), (2, 192), (2, 152))),
    _USUAL_WITH_LEARNERS,
    Effort(116, learners=1, steps=FEWEST_USEFUL_STEPS),
)
# On unseen classes, larger images help more than further steps, and training more stages does more harm than good.
_EFFORTS_FOR_UNSEEN_CLASSES = tuple(map(Effort, (224, 196, 168, 144, 112, 84)))


@dataclass(frozen=True)
class BackboneCost:
    """The time that a backbone takes for each pixel of an image."""

    by_layer: list[float]
    """The seconds per pixel in the backbone's stem, followed by the seconds per pixel in each stage."""
    used: int
    drops_patches: bool


def choose_effort_with_learners(request: Config, cost: BackboneCost, images: int, source_side: float) -> Effort | None:
    """Return the most expensive level with added learners that fits the time budget, or None if none fits.

    `source_side` is the side of a square with the area of a typical image file. If the user named the learners, only
    the image size is chosen.
    """
    seconds = 60 * (request.budget.minutes or 0) - _SECONDS_WITHOUT_A_NETWORK
    efforts = [
        replace(effort, learners=len(request.learners)) if request.learners else effort
        for effort in _EFFORTS_WITH_LEARNERS
        if effort.side <= max(_USUAL_WITH_LEARNERS.side, _MOST_ENLARGEMENT * source_side)
    ]

    def fits(effort: Effort) -> bool:
        height, width = request.views.image_size or (effort.side, effort.side)
        whole_pass = height * width * sum(cost.by_layer)
        steps = min(effort.steps, most_steps(int(_SHARE_IN_TRAINING * images)) // 2)
        passes = images * whole_pass * (_PASSES_OF_THE_FIRST + effort.learners * _PASSES_OF_A_LEARNER)
        draws = effort.learners * steps * LEARNER_BATCH * (2 if request.budget.refit else 1)
        return draws * _LEARNER_STEP * whole_pass <= _SHARE_FOR_LEARNERS * (seconds - passes)

    return next(filter(fits, efforts), efforts[-1] if request.learners else None)


def choose_effort(request: Config, cost: BackboneCost, images: int, runtime: Runtime, may_tune_more: bool) -> Effort:
    """Return the most expensive level of effort for one network that leaves enough of the time budget for training."""
    affordable = 60 * (request.budget.minutes or 0)
    unseen, layers, used = request.data.unseen_classes, cost.by_layer, cost.used
    may_tune_more = may_tune_more and not unseen and request.backbone.pretrained and request.recipe == "default"
    one_stage = _EFFORTS_WITH_ONE_STAGE if runtime.device.type == "cpu" else _EFFORTS_WITH_ONE_STAGE_ON_A_GPU
    efforts = (
        _EFFORTS_FOR_UNSEEN_CLASSES if unseen else (*(_EFFORTS_WITH_MORE_STAGES if may_tune_more else ()), *one_stage)
    )
    if not request.trains:
        efforts = tuple(
            effort for effort in _EFFORTS_FOR_UNSEEN_CLASSES if runtime.is_cuda or effort.side <= _UNTRAINED_SIDE
        )
    images_per_epoch = max(_SHARE_IN_TRAINING * images, _FEWEST_STEPS_OF_AN_EPOCH * request.batch.images)

    def fits(effort: Effort) -> bool:
        height, width = request.views.image_size or (effort.side, effort.side)
        frozen_count, budget = frozen_stages(request, used, effort.tuned_share), affordable / (height * width)
        cut = frozen_count + 1 if frozen_count else 0
        frozen, tuned = sum(layers[:cut]), sum(layers[cut : used + 1])
        baseline = _SHARE_IN_THE_BASELINE * sum(layers[cut:])
        passes = images * (frozen + tuned + baseline)
        if effort not in _EFFORTS_WITH_MORE_STAGES:
            return passes <= budget * (
                _SHARE_FOR_PASSES_ON_UNSEEN_CLASSES if unseen or not request.trains else _SHARE_FOR_PASSES
            )
        share = request.backbone.token_share if cut and cost.drops_patches else 1
        draws = images_per_epoch * effort.epochs * (2 if request.budget.refit else 1)
        training = draws * (_PASSES_OF_A_STEP * share * tuned + frozen * effort.as_asked(request).live_views)
        return passes <= budget * _SHARE_FOR_PASSES and passes + training <= budget

    return next(filter(fits, efforts), efforts[-1])


class ImageSizeRule:
    """Chooses the size of the images that the network sees, and the level of effort that goes with it.

    The rule can be asked repeatedly, at first with a guess at the sizes of the image files. It locates and times the
    backbone only once.
    """

    def __init__(self, request: Config, runtime: Runtime, grows: bool = True) -> None:
        """If `grows` is false, only one stage of one network is trained, however large the time budget is."""
        self._request, self._runtime, self._may_tune_more = request, runtime, grows
        self._unlabelled, self._has_few_labels, self.has_cases = 0, False, False

    def expect(self, unlabelled: int, has_few_labels: bool) -> None:
        """Tell the rule how many unlabelled images there are, and whether the labels are few.

        Unlabelled images take time to embed for the gallery, and with few labels only one stage is trained.
        """
        self._unlabelled, self._has_few_labels = unlabelled, has_few_labels

    @property
    def can_train_learners(self) -> bool:
        """Whether the data suit added learners, which need single images and a validation split."""
        return not (self.has_cases or self._has_few_labels)

    @cached_property
    def backbone(self) -> tuple[str, Source]:
        return choose_backbone(self._request)

    @cached_property
    def _has_default_learner(self) -> bool:
        return is_available(DEFAULT_LEARNER, "The model gets no second learner, and will probably be less accurate.")

    @cached_property
    def asked(self) -> Views | None:
        """The views at the image size that the user gave, rounded to whole patches, or None if the user gave no
        size."""
        views, architecture = self._request.views, self.backbone[1].architecture
        if not views.image_size:
            return None
        # Only a patch embedding drops the pixels beyond the last whole patch. A convolution pads the image instead.
        size = round_size(views.image_size, architecture.multiple) if architecture.cuts_patches else views.image_size
        if size != views.image_size:
            note(
                f"Using images of {size[0]}×{size[1]} pixels, because the backbone needs sides that are multiples of "
                f"its patch size, {architecture.multiple} pixels."
            )
        return Views(updated(views, image_size=size))

    def effort(self, sizes: np.ndarray) -> Effort:
        """Return the level of effort for a data set whose images have the given widths and heights (N, 2)."""
        request, images, effort = self._request, len(sizes) + self._unlabelled, None
        by_default = self._may_tune_more and adds_learners_by_default(request)
        if self.can_train_learners and (request.learners or by_default):
            if request.budget.is_timed:
                effort = choose_effort_with_learners(request, self._cost, images, _typical_side(sizes))
            else:
                side = (_USUAL_WITH_LEARNERS if self._runtime.device.type == "cpu" else UNTIMED_ON_A_GPU).side
                effort = Effort(side, learners=len(request.learners or ()) or 1)
        if effort and not (request.learners or self._has_default_learner):
            effort = None
        if effort is None and request.budget.is_timed:
            may_tune_more = self._may_tune_more and not self._has_few_labels
            effort = choose_effort(request, self._cost, images, self._runtime, may_tune_more)
        return (effort or self._untimed).as_asked(request)

    def choose(self, sizes: np.ndarray) -> Views:
        """Return the views at the size that suits a data set whose images have the given widths and heights (N, 2)."""
        if self.asked:
            return self.asked
        side = (effort := self.effort(sizes)).side
        # Cases often consist of many small images, and enlarging them would use up the time budget.
        if self.has_cases:
            side = min(side, max(_LEAST_SIDE_IN_A_CASE, int(_typical_side(sizes))))
        return self._views(sizes.tolist(), side, CONVOLUTION_STRIDE if effort.learners else None)

    def stages(self, views: ViewSettings) -> Stages:
        """Return the backbone's stages without pretrained weights, from which to read their number and their kind."""
        if self._request.budget.is_timed:
            return self._counted_stages
        assert views.image_size
        with torch.device("meta"):
            return build_stages(self.backbone[1].architecture, views.image_size, None)

    @cached_property
    def _counted_views(self) -> Views:
        """The views at whose size the operations are counted.

        One size is enough, because the count is roughly proportional to the image's area.
        """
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
    def _cost(self) -> BackboneCost:
        """The backbone's measured time, divided among its layers by their numbers of operations."""
        (name, source), views = self.backbone, self._counted_views
        network = fallback_of(self._counted_stages, source, BackboneSettings(), views.settings, [])
        *operations, _ = operations_by_layer(network)
        seconds = measure_speeds(network, self._runtime).trainable / (views.height * views.width)
        network.cpu()
        layers = [seconds * count / max(1, sum(operations)) for count in operations]
        return BackboneCost(layers, used_stages(self._request, name, len(layers) - 1), network.can_drop_patches)

    def _views(self, shapes: list[tuple[int, int]], side: int, stride: int | None = None) -> Views:
        """Return views of about this size. With a `stride`, their sides are also near multiples of that stride."""
        multiple = self.backbone[1].architecture.multiple
        size = round_size(fitting_size(shapes, side, stride or multiple), multiple)
        return Views(updated(self._request.views, image_size=size))


def _typical_side(sizes: np.ndarray) -> float:
    return float(np.median(np.sqrt(sizes.prod(axis=1))))
