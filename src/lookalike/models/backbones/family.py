"""What an adapter for a family of backbones must do, and the registry of those."""

from pathlib import Path
from typing import Any

from lookalike.inference.description import Architecture
from lookalike.models.backbones.stages import Stages
from lookalike.registry import Registry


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
