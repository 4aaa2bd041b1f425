"""Families of backbones, and the list of stages that each family turns a backbone into."""

import pickle
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from lookalike.errors import LookalikeError
from lookalike.inference.description import Architecture
from lookalike.registry import Registry

# --- The form that every family of backbones is brought into.


@dataclass(frozen=True)
class TokenLayout:
    prefix: int
    """Tokens before the patches: the class token and registers."""
    has_class_token: bool
    grid: tuple[int, int]
    can_drop: bool = True
    """Whether the stages also work on a part of the patches."""


@dataclass
class Stages:
    """A backbone as a chain: the stem, and then the stages, which give these numbers of `channels`."""

    stem: nn.Module
    stages: list[nn.Module]
    channels: list[int]
    finish: nn.Module = field(default_factory=nn.Identity)
    """Runs after the last stage kept, and gives (B, C, h, w), or (B, tokens, C) for a transformer."""
    tokens: TokenLayout | None = None
    divisible: bool = True
    """Whether it can be frozen in part, and not only whole."""


class AsMap(nn.Module):
    """A pooled vector (B, C) as a map of one position."""

    def forward(self, vector: Tensor) -> Tensor:
        return vector[:, :, None, None]


class ChannelsFirst(nn.Module):
    def forward(self, grid: Tensor) -> Tensor:
        return grid.permute(0, 3, 1, 2)


# --- What an adapter for a family of backbones must do, and the registry of those.


class BackboneFamily:
    """Turns one kind of published model into stages. It is made anew for each use, and keeps no state."""

    model_types: tuple[str, ...] = ()
    """Those values of `model_type` in a `config.json` that it reads."""
    colours: tuple[Any, Any] | None = None
    """The mean and the deviation, each one number or three, for a model that states none; by default ImageNet's."""

    def describe(self, config: dict[str, Any]) -> tuple[dict[str, Any], int | None]:
        """From a `config.json`: the JSON that `build` finds in `architecture.arguments`, and any side of a patch.

        Raise `ValueError` for a variant that cannot be built.
        """
        return config, None

    def fits_float16(self, architecture: Architecture) -> bool:
        """Whether the model's activations are known to stay below 65,504. Only then is float16 chosen by default."""
        return False

    def build(
        self, architecture: Architecture, size: tuple[int, int], weights: Path | None, own_pooling: bool
    ) -> Stages:
        """For images of that height and width. With `own_pooling`, `finish` gives the model's own (B, C, 1, 1)."""
        raise NotImplementedError


FAMILIES = Registry("backbone family", BackboneFamily)


# --- Reading a file of weights without running anything in it.


def read_weights(path: Path) -> dict[str, torch.Tensor]:
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        return torch.load(path, map_location="cpu", weights_only=True)
    except (EOFError, OSError, SafetensorError, pickle.UnpicklingError, RuntimeError) as error:
        raise damaged(path) from error


def damaged(path: Path | None) -> LookalikeError:
    return LookalikeError(f"The weights {path} are missing or damaged. Restore or download them again.")


# --- Building a backbone of any family, and the settings that say how much of it to use.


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
