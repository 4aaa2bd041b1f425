"""The U-Net, with an encoder of its own or a pretrained one."""

from itertools import pairwise
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from lookalike.errors import LookalikeError
from lookalike.inference.description import Architecture
from lookalike.models.backbones.building import build_stages
from lookalike.models.frozen_stages import FrozenStages
from lookalike.segment.frames import Shape, resized

_DEPTH = 3
_PLAIN = Architecture(name="U-Net", family="timm", arguments={})


class UNet(nn.Module):
    def __init__(self, encoder: Architecture | None, width: int, size: Shape, weights: Path | None = None) -> None:
        super().__init__()
        widths = [width * 2**level for level in range(_DEPTH + 1)]
        self.normalise = FrozenStages(encoder or _PLAIN, [])
        if encoder:
            self.down = nn.ModuleList(_levels_of(encoder, size, weights))
        else:
            pooled = (nn.Sequential(nn.MaxPool2d(2), _two_convolutions(*pair)) for pair in pairwise(widths))
            self.down = nn.ModuleList([_two_convolutions(3, width), *pooled])
        with torch.no_grad():
            *skips, channels = (level.shape[1] for level in self.eval()._encode(torch.zeros(1, *size, 3)))
        self.up = nn.ModuleList()
        for skip, out in reversed(list(zip(skips, widths, strict=False))):
            self.up.append(_two_convolutions(channels + skip, out))
            channels = out
        # The sigmoid of one logit is the softmax over two classes of ADSL's eq. 5.
        self.logit = nn.Conv2d(channels, 1, 1)
        self.to(memory_format=torch.channels_last).eval()

    def forward(self, pixels: Tensor) -> Tensor:
        """From pixels (B, H, W, 3) to logits (B, H, W)."""
        *skips, features = self._encode(pixels)
        for block, skip in zip(self.up, reversed(skips), strict=True):
            features = block(torch.cat([interpolate(features, skip.shape[2:], mode="nearest-exact"), skip], dim=1))
        return resized(self.logit(features)[:, 0], pixels.shape[1:3])

    def _encode(self, pixels: Tensor) -> list[Tensor]:
        levels = [self.normalise(pixels)]
        for block in self.down:
            levels.append(block(levels[-1]))
        return levels[1:]


def _levels_of(encoder: Architecture, size: Shape, weights: Path | None) -> list[nn.Module]:
    stages = build_stages(encoder, size, weights)
    if stages.tokens or not stages.divisible or not isinstance(stages.finish, nn.Identity):
        raise LookalikeError(f"{encoder.name} cannot be a U-Net's encoder. Give --encoder a CNN such as resnet18.")
    return [level for level in (stages.stem, *stages.stages[:_DEPTH]) if list(level.children())]


def _two_convolutions(channels: int, out: int) -> nn.Module:
    layers = (
        (nn.Conv2d(given, out, 3, padding=1, bias=False), nn.BatchNorm2d(out), nn.ReLU(inplace=True))
        for given in (channels, out)
    )
    return nn.Sequential(*(layer for group in layers for layer in group))
