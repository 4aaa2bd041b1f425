"""A user's own `nn.Module` as a backbone. A run stores its weights and its class's name, and never its code."""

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


def remember(module: nn.Module, for_its_class: bool = False) -> str:
    """Returns the name under which this process now knows a copy of it. That tells two `Sequential`s apart.

    `for_its_class` lets it also stand in for an unknown module of its class, since PyTorch may change a `repr`.
    """
    kind = f"{type(module).__module__}:{type(module).__qualname__}"
    name, own = f"{kind}#{zlib.crc32(repr(module).encode()):08x}", copy.deepcopy(module).cpu().float().requires_grad_()
    _GIVEN.update(dict.fromkeys([name, kind] if for_its_class else [name], own))
    return name


def architecture_of(name: str) -> Architecture:
    module = _instance(name)
    colours = {
        key: tuple(getattr(module, f"image_{key}")) for key in ("mean", "std") if hasattr(module, f"image_{key}")
    }
    return Architecture(name=name, family="module", arguments={"class": name}, **colours)


@FAMILIES.register("module")
class OwnModule(BackboneFamily):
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
                    f"The backbone {architecture.name} must give a map (B, C, h, w), but {type(layer).__name__} does "
                    "not. Leave out its pooling and its classifier."
                )
            channels.append(values.shape[1])
        return Stages(nn.Identity(), list(stages), channels, nn.AdaptiveAvgPool2d(1) if own_pooling else nn.Identity())


def _instance(name: str) -> nn.Module:
    for known in (name, name := name.partition("#")[0]):
        if known in _GIVEN:
            return copy.deepcopy(_GIVEN[known])
    # The name may come from a stored run, so nothing is imported, and only a module's class is called.
    home, _, attribute = name.partition(":")
    kind = vars(sys.modules[home]).get(attribute) if home in sys.modules else None
    if isinstance(kind, type) and issubclass(kind, nn.Module):
        try:
            with torch.device("cpu"):
                module = kind()
            if any(True for _ in module.parameters()):
                return module
        except TypeError:
            pass  # It needs arguments.
    raise LookalikeError(
        f"The backbone {name} is your own module. Pass one like it as `backbone=`; or, if its class takes no "
        "arguments, import that first or name its file with --plugin."
    )
