"""A user's `nn.Module` as a backbone. A run stores the module's weights and class name, but never its code."""

import copy
import sys
import zlib
from pathlib import Path

import torch
from torch import Tensor, nn

from lookalike.errors import LookalikeError
from lookalike.inference.description import Architecture
from lookalike.networks.backbones.family import FAMILIES, BackboneFamily, Stages

_GIVEN: dict[str, nn.Module] = {}
"""Copies of the modules that the user has passed in this process, by the names that `remember` gave them."""


def remember(module: nn.Module, for_its_class: bool = False) -> str:
    """Keep a copy of the module for this process, and return the backbone name under which it can be found.

    The name includes a checksum of the module's `repr`, which tells two `Sequential` modules apart. With
    `for_its_class`, the copy is also used for a stored name that has the same class and another checksum, because a new
    version of PyTorch may change a `repr`.
    """
    class_name = f"{type(module).__module__}:{type(module).__qualname__}"
    name = f"{class_name}#{zlib.crc32(repr(module).encode()):08x}"
    module_copy = copy.deepcopy(module).cpu().float().requires_grad_()
    _GIVEN.update(dict.fromkeys([name, class_name] if for_its_class else [name], module_copy))
    return name


def architecture_of(name: str) -> Architecture:
    """Describe the user's module of this name, with any colour statistics from its `image_mean` and `image_std`."""
    module = _instance(name)
    colours = {
        key: tuple(getattr(module, f"image_{key}")) for key in ("mean", "std") if hasattr(module, f"image_{key}")
    }
    return Architecture(name=name, family="module", arguments={"class": name}, **colours)


@FAMILIES.register("module")
class OwnModule(BackboneFamily):
    """Divides a user's module into stages.

    In an `nn.Sequential`, each layer that has weights begins a stage. Any other module is a single stage.
    """

    def build(
        self, architecture: Architecture, size: tuple[int, int], weights: Path | None, own_pooling: bool
    ) -> Stages:
        module = _instance(architecture.arguments["class"]).eval()
        values = torch.zeros(1, 3, *size, device="cpu")
        channels: list[int] = []
        stages: list[nn.Sequential] = []
        for layer in module if type(module) is nn.Sequential else [module]:
            if stages and not any(True for _ in layer.parameters()):
                channels.pop()
            else:
                stages.append(nn.Sequential())
            stages[-1].append(layer)
            with torch.no_grad():
                values = layer(values)
            if not isinstance(values, Tensor) or values.ndim != 4:
                raise LookalikeError(
                    f"The backbone {architecture.name} must return a feature map (B, C, h, w), but its layer "
                    f"{type(layer).__name__} does not. Remove the backbone's final pooling and its classifier."
                )
            channels.append(values.shape[1])
        return Stages(nn.Identity(), list(stages), channels, nn.AdaptiveAvgPool2d(1) if own_pooling else nn.Identity())


def _instance(name: str) -> nn.Module:
    """Return a copy of the remembered module of this name, or else a new instance of its class if that is imported."""
    for known in (name, name := name.partition("#")[0]):
        if known in _GIVEN:
            return copy.deepcopy(_GIVEN[known])
    # The name may come from a stored run, so nothing is imported, and only a subclass of nn.Module is ever called.
    home, _, attribute = name.partition(":")
    kind = vars(sys.modules[home]).get(attribute) if home in sys.modules else None
    if isinstance(kind, type) and issubclass(kind, nn.Module):
        try:
            with torch.device("cpu"):
                module = kind()
            if any(True for _ in module.parameters()):
                return module
        except TypeError:
            pass  # The class needs arguments, so the user must pass an instance.
    raise LookalikeError(
        f"The backbone {name} is your own module, and a run does not store its code. In Python, pass a module "
        "with the same layers as `backbone=`. If its class takes no arguments, you can instead import the class "
        "first, or name its file with --plugin."
    )
