"""How much a time budget buys: pixels, tuned stages and live augmentation.

It counts operations and reads no clock, so that a machine which is busy for a moment chooses the same.
"""

from dataclasses import dataclass, replace

from lookalike.models.devices import Runtime
from lookalike.planning.config import Config
from lookalike.planning.rules.backbone import frozen_stages
from lookalike.planning.speed import usual_speed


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
