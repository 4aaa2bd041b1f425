"""The settings of the segmenter (a U-Net that trains on proxy masks), with their recipes and default rules."""

import math
from collections.abc import Mapping
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from lookalike.config.settings import BudgetSettings, OptimiserSettings
from lookalike.data.views import ImageSize, fitting_size
from lookalike.errors import LookalikeError
from lookalike.inference.description import Description
from lookalike.settings import Settings, parse_settings, updated

if TYPE_CHECKING:
    from lookalike.networks.backbones.sources import Source
    from lookalike.networks.devices import Runtime

NO_ENCODER, DEFAULT_ENCODER = "none", "resnet18"
LENGTHS = ("minutes", "epochs", "steps")

_RECIPES: dict[str, dict[str, Any]] = {
    "default": {"minutes": 6, "batch": 8},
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
VALIDATIONS, SHARE_OF_THE_TIME_FOR_MAPS = 4, 0.35
_SECONDS_AFTERWARDS = 20
# A timed training adjusts its number of steps only between rounds, so it has more rounds than validations.
_TIMED_ROUNDS = 3 * VALIDATIONS
_SIDE_ON_A_CPU, _SIDE_ON_A_GPU, _MULTIPLE = 112, 224, 16
_MOST_EPOCHS, _FEWEST_STEPS = 40, 300
# The learning rate of a pretrained network as a multiple of the new layers' rate. The weights of the default encoder
# are unusually large, so they hardly move at the usual rate.
_PRETRAINED_RATE_FACTOR, _DEFAULT_ENCODER_RATE_FACTOR = 0.3, 2
_DEFAULT_ENCODER_NAMES = DEFAULT_ENCODER, "resnet18.a1_in1k"


class SegmentSettings(Settings):
    recipe: Literal["default", "paper"] = "default"
    seed: int = Field(0, ge=0, lt=2**32)
    background_class: str | None = None
    structures: tuple[str, ...] = ()
    """The structures to learn, each as a name or as `name=value`. By default they are found in the masks."""
    sequence: str | None = None
    """The sequence to segment in a study that has several. The default is the model's first sequence."""
    accepted: bool = True
    """Whether to learn from the masks that were accepted on the web page."""
    sharpen: bool = False
    """Whether SAM outlines the objects of the proxy masks again."""
    image_size: ImageSize | None = None
    encoder: str | None = None
    width: PositiveInt = 16
    """The number of channels at the U-Net's highest resolution."""
    flips: bool = True
    """Whether to average attention maps and predicted masks over the image flips that the run was trained with."""
    scale_maps: bool = True
    """Whether to rescale each image's attention map so that its values range from 0 to 1."""
    spread: bool = True
    """Whether to propagate each attention map to regions with similar features and colours, and to weight the map by
    the evidence that the image is not of the background class."""
    threshold: float | None = Field(None, gt=0, lt=1)
    uncertain: float = Field(0.1, ge=0, lt=0.5)
    """The half-width of the band around the threshold in which a training mask fades from 0 to 1. Map values outside
    this band give a mask value of exactly 0 or 1."""
    batch: int = Field(16, ge=2)
    rate: PositiveFloat = 1e-3
    minutes: PositiveFloat | None = None
    epochs: PositiveInt | None = None
    steps: PositiveInt | None = None

    @property
    def seconds(self) -> float:
        return 60 * (self.minutes or math.inf)


def segment_settings(overrides: Mapping[str, Any]) -> SegmentSettings:
    """Return the segmenter's settings: the recipe, overridden by the user's settings.

    A training length that the user gives in any unit replaces the recipe's length.
    """
    recipe = _RECIPES.get(str(overrides.get("recipe", "default")), {})
    if any(key in overrides for key in LENGTHS):
        recipe = {key: value for key, value in recipe.items() if key not in LENGTHS}
    return parse_settings(SegmentSettings, {**recipe, **overrides})


def resolve_segmenter(request: SegmentSettings, network: Description, runtime: "Runtime") -> SegmentSettings:
    """Fill in the segmenter's background class, image size and encoder from the run's network and the hardware."""
    assert network.views.image_size
    shape = network.views.image_size[::-1]
    side = min(_SIDE_ON_A_CPU if runtime.device.type == "cpu" else _SIDE_ON_A_GPU, math.sqrt(math.prod(shape)))
    sequences = network.views.sequences or ()
    if request.sequence and request.sequence not in sequences:
        known = f"Choose from: {', '.join(sequences)}" if sequences else "It tells none apart, so leave the setting out"
        raise LookalikeError(f"The run has no sequence {request.sequence!r}. {known}.")
    return updated(
        request,
        sequence=request.sequence or next(iter(sequences), None),
        background_class=network.label_kind.background_class(request.background_class, network.classes),
        image_size=request.image_size or fitting_size([shape], side, _MULTIPLE),
        # If the run used no pretrained weights, the machine may be offline, so the U-Net uses none either.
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


def segmenter_optimiser(settings: SegmentSettings, encoder: str | None = None) -> OptimiserSettings:
    """Return the optimiser's settings for a U-Net with this `encoder`, or for a classifier if there is none."""
    factor = _DEFAULT_ENCODER_RATE_FACTOR if encoder in _DEFAULT_ENCODER_NAMES else _PRETRAINED_RATE_FACTOR
    default = OptimiserSettings(rate=settings.rate, backbone_rate=factor * settings.rate)
    return updated(default, course="constant", warm_up=0, weight_decay=0) if settings.recipe == "paper" else default


def find_encoder(settings: SegmentSettings) -> "Source | None":
    from lookalike.networks.backbones.sources import locate  # This loads PyTorch, which predicting does not need.

    assert settings.encoder
    if settings.encoder.casefold() == NO_ENCODER:
        return None
    try:
        return locate(settings.encoder, pretrained=True)
    except LookalikeError as error:
        cause = str(error).split(". ")[0].rstrip(".")
        raise LookalikeError(
            f"The U-Net's encoder could not be loaded. {cause}. Set --encoder to a timm name, a folder of weights, or "
            "none."
        ) from error


def seconds_for_training(settings: SegmentSettings) -> float:
    """Return the seconds of the segmenter's time budget that remain after reserving time for the report."""
    return settings.seconds - min(_SECONDS_AFTERWARDS, settings.seconds / 10)
