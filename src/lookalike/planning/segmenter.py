"""A segmenter's settings and recipes."""

import math
from collections.abc import Mapping
from typing import Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from lookalike.data.views import ImageSize
from lookalike.settings import Settings, parse_settings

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
