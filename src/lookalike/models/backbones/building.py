"""Building a backbone of any family, and the settings that say how much of it to use."""

import pickle
from pathlib import Path

from safetensors import SafetensorError

from lookalike.errors import LookalikeError
from lookalike.inference.description import Architecture
from lookalike.models.backbones import FAMILIES
from lookalike.models.backbones.stages import Stages
from lookalike.models.backbones.weights import damaged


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
