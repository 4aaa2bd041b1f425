"""A segmenter's settings, its recipes and its default rules."""

import math
from collections.abc import Mapping
from itertools import pairwise
from typing import Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from lookalike.config.settings import BudgetSettings, OptimiserSettings
from lookalike.data.views import ImageSize, fitting_size
from lookalike.errors import LookalikeError
from lookalike.inference.description import Description
from lookalike.networks.backbones.sources import Source, locate
from lookalike.networks.devices import Runtime
from lookalike.settings import Settings, parse_settings, updated

# --- A segmenter's settings and recipes.

NO_ENCODER, DEFAULT_ENCODER = "none", "resnet18"
LENGTHS = ("minutes", "epochs", "steps")

_RECIPES: dict[str, dict[str, Any]] = {
    "default": {"minutes": 6},
    "paper": {
        "image_size": 224,
        "encoder": NO_ENCODER,
        "width": 32,
        "flips": False,
        "scale_maps": False,
        "spread": False,
        "uncertain": 0,
        "epochs": 50,
    },
}


class SegmentSettings(Settings):
    recipe: Literal["default", "paper"] = "default"
    seed: int = Field(0, ge=0, lt=2**32)
    background_class: str | None = None
    image_size: ImageSize | None = None
    encoder: str | None = None
    width: PositiveInt = 16
    """The channels of the U-Net's finest level."""
    flips: bool = True
    """Average maps and predictions over the flips that the run trained with."""
    scale_maps: bool = True
    """Stretch each image's map to reach from 0 to 1."""
    spread: bool = True
    """Spread maps along features and colours, and weigh them by the evidence against the background class."""
    threshold: float | None = Field(None, gt=0, lt=1)
    uncertain: float = Field(0.1, ge=0, lt=0.5)
    """Within this distance of the threshold, a proxy mask fades from 0 to 1."""
    batch: int = Field(16, ge=2)
    rate: PositiveFloat = 1e-3
    minutes: PositiveFloat | None = None
    epochs: PositiveInt | None = None
    steps: PositiveInt | None = None

    @property
    def seconds(self) -> float:
        return 60 * (self.minutes or math.inf)


def segment_settings(overrides: Mapping[str, Any]) -> SegmentSettings:
    """The recipe, overruled by the overrides. A length in any unit replaces the recipe's."""
    recipe = _RECIPES.get(str(overrides.get("recipe", "default")), {})
    if any(key in overrides for key in LENGTHS):
        recipe = {key: value for key, value in recipe.items() if key not in LENGTHS}
    return parse_settings(SegmentSettings, {**recipe, **overrides})


# --- A segmenter's image size, encoder, optimiser and budget.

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
