"""Files in transformers' format, read into timm's modules.

The names in the published files never change, while those of transformers' modules do; and it is slow to import.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lookalike.models.backbones.weights import read_weights

# What a model with a classifier or a text tower puts before the backbone's names.
_PREFIX = re.compile(r"^(dinov2|dinov2_with_registers|vit|vision_model|model|resnet|convnext|swin)\.")


class Published:
    def __init__(self, weights: Path, renamed: Mapping[str, str]) -> None:
        """`renamed` are patterns in timm's names, with what replaces them in turn. `{a,b}` joins several tensors."""
        self.tensors = {_PREFIX.sub("", name): tensor for name, tensor in read_weights(weights).items()}
        self._renamed = renamed

    def state_for(self, model: nn.Module, **given: Tensor) -> dict[str, Tensor]:
        """A tensor for each of the model's. A missing one raises `KeyError`."""
        return {name: given[name] if name in given else self[name] for name in model.state_dict()}

    def __getitem__(self, name: str) -> Tensor:
        for ours, theirs in self._renamed.items():
            name = re.sub(ours, theirs, name)
        if several := re.fullmatch(r"(.*)\{(.*)\}(.*)", name):
            return torch.cat([self.tensors[several[1] + one + several[3]] for one in several[2].split(",")])
        return self.tensors[name]


def resized_positions(positions: Tensor, grid: tuple[int, int], prefix: int, antialias: bool = False) -> Tensor:
    """(1, prefix + patches, C), from those of a square."""
    positions = positions.float().reshape(1, -1, positions.shape[-1])
    side = round((positions.shape[1] - prefix) ** 0.5)
    # In float64, so that every processor rounds to the same weights and a run can resume on another.
    patches = positions[:, prefix:].double().unflatten(1, (side, side)).permute(0, 3, 1, 2)
    resized = nn.functional.interpolate(patches, grid, mode="bicubic", align_corners=False, antialias=antialias)
    return torch.cat([positions[:, :prefix], resized.float().flatten(2).transpose(1, 2)], dim=1)


def stated_colours(preprocessor: dict[str, Any]) -> dict[str, Any]:
    """The mean and deviation that it states, which may be one number for all channels."""
    if preprocessor.get("do_normalize") is False:
        return {"mean": (0, 0, 0), "std": (1, 1, 1)}
    stated = {key: preprocessor.get(f"image_{key}") for key in ("mean", "std")}
    return {key: np.broadcast_to(value, 3).tolist() for key, value in stated.items() if value is not None}


def settings_in(config: dict[str, Any], defaults: dict[str, Any], **fixed: Any) -> dict[str, Any]:
    """The values of the keys of `defaults`, which a file may leave out. `fixed` are the only ones that can be built."""
    for key, value in fixed.items():
        if config.get(key, value) != value:
            raise ValueError(f"{key} is {config[key]!r}, and only {value!r} is supported")
    return {key: config.get(key, value) for key, value in defaults.items()}


def ratio_for(hidden: int, width: int) -> float:
    """timm rounds the product down."""
    return (hidden + 0.5) / width
