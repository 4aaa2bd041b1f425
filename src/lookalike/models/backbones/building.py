"""Building a backbone of any family, and the settings that say how much of it to use."""

import pickle
from pathlib import Path

from pydantic import Field
from safetensors import SafetensorError

from lookalike.errors import LookalikeError
from lookalike.models.backbones import FAMILIES
from lookalike.models.backbones.stages import Architecture, Stages
from lookalike.models.backbones.weights import damaged
from lookalike.settings import Settings


class BackboneSettings(Settings):
    name: str | None = None
    pretrained: bool = True
    by_blocks: bool = True
    """Take timm's EVA, DINOv3, BEiT and the like apart into their blocks. Otherwise they are frozen or tuned whole."""
    stage: int | None = None
    """The last stage or transformer block used, from 1. 0 means all, and -1 all but one."""
    frozen: int | None = Field(None, ge=0)
    """How many stages, with the stem, are frozen and cached."""
    neck: int = Field(0, ge=0)
    """The width of a new layer applied to each position before the head; 0 for none."""
    token_share: float = Field(1.0, gt=0, le=1)
    """The share of a transformer's patches that the tuned blocks see in training."""
    class_token: bool | None = None
    freeze_batch_norm: bool = False
    """Keep BatchNorm's statistics as they are. Its scale and shift still train."""
    copies: int | None = Field(None, ge=1)
    """Independent copies of the tuned stages, for the `separate` head."""


def build_stages(
    architecture: Architecture, size: tuple[int, int], weights: Path | None, own_pooling: bool = False
) -> Stages:
    try:
        return FAMILIES[architecture.family]().build(architecture, size, weights, own_pooling)
    except (EOFError, SafetensorError, pickle.UnpicklingError) as error:  # timm reads its weights itself.
        raise damaged(weights) from error
    except (AssertionError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise unusable(architecture, size, error) from error


def fits_float16(architecture: Architecture) -> bool:
    return FAMILIES[architecture.family]().fits_float16(architecture)


def unusable(architecture: Architecture, size: tuple[int, int], error: Exception) -> LookalikeError:
    cause = (str(error).splitlines() or [type(error).__name__])[0]
    return LookalikeError(
        f"The backbone {architecture.name} does not work with these weights at {size[0]}×{size[1]} pixels ({cause}). "
        "Try the size that it was made for with --image-size, or another backbone."
    )
