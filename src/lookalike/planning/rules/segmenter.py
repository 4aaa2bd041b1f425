"""A segmenter's image size, encoder, optimiser and budget."""

import math
from itertools import pairwise

from lookalike.data.views import fitting_size
from lookalike.errors import LookalikeError
from lookalike.inference.description import Description
from lookalike.models.backbones.portable import Source
from lookalike.models.backbones.sources import locate
from lookalike.models.devices import Runtime
from lookalike.planning.config import BudgetSettings, OptimiserSettings
from lookalike.planning.segmenter import DEFAULT_ENCODER, NO_ENCODER, SegmentSettings
from lookalike.settings import updated

VALIDATIONS, SHARE_OF_THE_TIME_FOR_MAPS = 4, 0.35
_SECONDS_AFTERWARDS = 20
# A timed training looks at the clock after each round, so it has more rounds than validations.
_TIMED_ROUNDS = 3 * VALIDATIONS
_SIDE_ON_A_CPU, _SIDE_ON_A_GPU, _MULTIPLE = 112, 224, 16
_MOST_EPOCHS, _FEWEST_STEPS = 40, 300
_PRETRAINED_RATE_SHARE = 0.3


def resolve_segmenter(request: SegmentSettings, network: Description, runtime: Runtime) -> SegmentSettings:
    assert network.views.image_size
    shape = network.views.image_size[::-1]
    side = min(_SIDE_ON_A_CPU if runtime.device.type == "cpu" else _SIDE_ON_A_GPU, math.sqrt(math.prod(shape)))
    return updated(
        request,
        background_class=network.label_kind.background_class(request.background_class, network.classes),
        image_size=request.image_size or fitting_size([shape], side, _MULTIPLE),
        # A run that downloaded nothing may be on a machine that cannot.
        encoder=request.encoder or (DEFAULT_ENCODER if network.backbone.pretrained else NO_ENCODER),
    )


def segmenter_budget(settings: SegmentSettings, images: int) -> BudgetSettings:
    epoch = math.ceil(images / settings.batch)
    asked = filter(None, (settings.steps, (settings.epochs or 0) * epoch))
    steps = min(asked, default=max(_FEWEST_STEPS, _MOST_EPOCHS * epoch))
    if settings.minutes:
        return BudgetSettings(minutes=settings.minutes, steps=steps, rounds=min(steps, _TIMED_ROUNDS))
    ends = sorted({math.ceil(steps * index / VALIDATIONS) for index in range(VALIDATIONS + 1)})
    return BudgetSettings(steps=steps, rounds=len(ends) - 1, round_steps=tuple(b - a for a, b in pairwise(ends)))


def segmenter_optimiser(settings: SegmentSettings) -> OptimiserSettings:
    usual = OptimiserSettings(rate=settings.rate, backbone_rate=_PRETRAINED_RATE_SHARE * settings.rate)
    return updated(usual, course="constant", warm_up=0, weight_decay=0) if settings.recipe == "paper" else usual


def find_encoder(settings: SegmentSettings) -> Source | None:
    assert settings.encoder
    if settings.encoder.casefold() == NO_ENCODER:
        return None
    try:
        return locate(settings.encoder, pretrained=True)
    except LookalikeError as error:
        cause = str(error).split(". ")[0].rstrip(".")
        raise LookalikeError(
            f"The U-Net's encoder is not to be had. {cause}. Give --encoder a timm name, a folder of weights, or none."
        ) from error


def seconds_for_training(settings: SegmentSettings) -> float:
    """The others are for the report."""
    return settings.seconds - min(_SECONDS_AFTERWARDS, settings.seconds / 10)
