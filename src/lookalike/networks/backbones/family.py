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


@dataclass(frozen=True)
class TokenLayout:
    """How a transformer's tokens are arranged: first any special tokens, and then the patches row by row."""

    prefix: int
    """The number of tokens before the patches, which are the class token and any registers."""
    has_class_token: bool
    grid: tuple[int, int]
    """The number of rows and columns of patches."""
    can_drop: bool = True
    """Whether the stages also work on a subset of the patches, so that training may drop the others."""


@dataclass
class Stages:
    """A backbone as a chain of modules: the stem, then the stages, and then `finish`."""

    stem: nn.Module
    stages: list[nn.Module]
    channels: list[int]
    """The number of channels that each stage puts out."""
    finish: nn.Module = field(default_factory=nn.Identity)
    """The module that runs after the last stage in use.

    It returns (B, C, h, w), or (B, tokens, C) for a transformer.
    """
    tokens: TokenLayout | None = None
    """The arrangement of a transformer's tokens, or None if `finish` returns a feature map."""
    divisible: bool = True
    """Whether the first stages can be frozen while the others train.

    If not, the backbone is frozen or trained whole.
    """


class AsMap(nn.Module):
    """Turns a pooled vector (B, C) into a feature map (B, C, 1, 1) with one position."""

    def forward(self, vector: Tensor) -> Tensor:
        return vector[:, :, None, None]


class ChannelsFirst(nn.Module):
    """Turns a feature map (B, h, w, C) into (B, C, h, w)."""

    def forward(self, grid: Tensor) -> Tensor:
        return grid.permute(0, 3, 1, 2)


class BackboneFamily:
    """Turns one kind of published model into stages. A new instance is made for each use, so it must keep no state."""

    model_types: tuple[str, ...] = ()
    """The values of `model_type` in a `config.json` that this family can read."""
    colours: tuple[Any, Any] | None = None
    """The mean and standard deviation by which to normalise pixels if a model's files state none.

    Each is one number, or three for red, green and blue. If this is None, ImageNet's statistics are used.
    """

    def describe(self, config: dict[str, Any]) -> tuple[dict[str, Any], int | None]:
        """Read a `config.json`, and return the arguments for building the model and the side of its patches in pixels.

        The arguments must be valid JSON, and `build` later finds them in `architecture.arguments`. The side is None for
        a model without patches. Raise `ValueError` for a variant that cannot be built.
        """
        return config, None

    def fits_float16(self, architecture: Architecture) -> bool:
        """Return whether the model's activations are known to stay below 65,504, the largest number in float16.

        Only such a model runs in float16 by default.
        """
        return False

    def build(
        self, architecture: Architecture, size: tuple[int, int], weights: Path | None, own_pooling: bool
    ) -> Stages:
        """Build the backbone's stages for images whose height and width are `size`, and load any `weights`.

        With `own_pooling`, `Stages.finish` must apply the model's published pooling and return (B, C, 1, 1).
        """
        raise NotImplementedError


FAMILIES = Registry("backbone family", BackboneFamily)


def build_stages(
    architecture: Architecture, size: tuple[int, int], weights: Path | None, own_pooling: bool = False
) -> Stages:
    """Build a backbone of any family, and turn a failure into an error that tells the user what to do."""
    try:
        return FAMILIES[architecture.family]().build(architecture, size, weights, own_pooling)
    except (EOFError, SafetensorError, pickle.UnpicklingError) as error:  # timm reads its weights itself.
        raise damaged(weights) from error
    except (AssertionError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise unusable(architecture, size, error) from error


def fits_float16(architecture: Architecture) -> bool:
    return FAMILIES[architecture.family]().fits_float16(architecture)


def read_weights(path: Path) -> dict[str, torch.Tensor]:
    """Read the tensors in a safetensors or PyTorch file, without running any code that the file may contain."""
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        return torch.load(path, map_location="cpu", weights_only=True)
    except (EOFError, OSError, SafetensorError, pickle.UnpicklingError, RuntimeError) as error:
        raise damaged(path) from error


def damaged(path: Path | None) -> LookalikeError:
    """Return the error for a weights file that cannot be read."""
    return LookalikeError(f"The weights file {path} is missing or damaged. Restore it, or download it again.")


def unusable(architecture: Architecture, size: tuple[int, int], error: Exception) -> LookalikeError:
    """Return the error for a backbone that could not be built or run at this image size."""
    cause = (str(error).splitlines() or [type(error).__name__])[0]
    return LookalikeError(
        f"The backbone {architecture.name} does not work with these weights at {size[0]}×{size[1]} pixels ({cause}). "
        "Try the size that it was made for with --image-size, or another backbone."
    )
