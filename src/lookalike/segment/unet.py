"""The U-Net, and functions that resize, flip and augment its images and maps.

Pixels are tensors (B, H, W, 3) with values from 0 to 255, and maps are tensors (B, H, W), or (B, K, H, W)
with one map for each of K structures.
"""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn.functional import affine_grid, grid_sample, interpolate

from lookalike.data.views import ViewSettings
from lookalike.errors import LookalikeError
from lookalike.inference.description import Architecture
from lookalike.networks.backbones.family import build_stages
from lookalike.networks.stages import FrozenStages
from lookalike.segment.prediction import whole_frames

Shape = tuple[int, int]
"""An image's height and width, in the order of an array's axes. `Size` has the width first."""

_DEPTH = 3
_GAIN_OF_THE_LAST_FEATURES, _LEAST_SHARE = 8, 0.01
_PLAIN = Architecture(name="U-Net", family="timm", arguments={})


def frames_of(images: Sequence[Image.Image], size: Shape) -> Tensor:
    return torch.from_numpy(whole_frames(images, size))


def resized(maps: Tensor, size: Sequence[int]) -> Tensor:
    return interpolate(per_structure(maps).float(), tuple(size), mode="bilinear").reshape(*maps.shape[:-2], *size)


def per_structure(maps: Tensor) -> Tensor:
    """Return maps as (B, K, H, W), also if they have a single structure and no axis for it."""
    return maps if maps.ndim == 4 else maps[:, None]


def stretched(maps: Tensor) -> Tensor:
    """Rescale each map to run from 0 to 1. A map that is flat apart from rounding errors becomes 0."""
    low, high = maps.amin(dim=(-2, -1), keepdim=True), maps.amax(dim=(-2, -1), keepdim=True)
    return torch.where(high - low > 1e-5 * high.abs(), (maps - low) / (high - low), 0)


def flips_of(views: ViewSettings, wanted: bool = True) -> list[list[int]]:
    """Return the axes to reverse for each flip that the run's settings allow.

    The first entry is the unflipped image.
    """
    flips: list[list[int]] = [[]]
    for axis, allowed in zip((2, 1), views.flips, strict=True):
        if allowed and wanted:
            flips += [[*axes, axis] for axes in flips]
    return flips


def augmented(pixels: Tensor, maps: Tensor, zooms: Tensor, shift: float, views: ViewSettings) -> tuple[Tensor, Tensor]:
    """Shift, zoom, flip and tint each image at random, and move its map in the same way.

    Each of `zooms` is the share of an image's sides that stays in view.
    """
    count = len(pixels)
    may_flip = torch.tensor(views.flips)
    scales = zooms[:, None] * torch.where(may_flip & (torch.rand(count, 2) < 0.5), -1, 1)
    theta = torch.cat([scales.diag_embed(), torch.empty(count, 2, 1).uniform_(-shift, shift)], dim=2)
    both = torch.cat([pixels.permute(0, 3, 1, 2).float(), per_structure(maps).float()], dim=1)
    grid = affine_grid(theta.to(both.device), list(both.shape), align_corners=False)
    both = grid_sample(both, grid, padding_mode="reflection", align_corners=False)
    gains = torch.empty(count, 1, 1, 1).uniform_(0.8, 1.2) * torch.empty(count, 1, 1, 3).uniform_(0.95, 1.05)
    tinted = (both[:, :3].permute(0, 2, 3, 1) * gains.to(both.device)).clamp(0, 255)
    return tinted.contiguous(), both[:, 3:].reshape(maps.shape)


class UNet(nn.Module):
    """A U-Net with an output for each structure. Its encoder is plain convolutions or the first stages of a CNN."""

    def __init__(
        self, encoder: Architecture | None, width: int, size: Shape, weights: Path | None = None, outputs: int = 1
    ) -> None:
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
        # Equation 5 of the ADSL paper uses a softmax over two classes, which equals the sigmoid of a single logit.
        self.logit = nn.Conv2d(channels, outputs, 1)
        self.to(memory_format=torch.channels_last).eval()

    def forward(self, pixels: Tensor) -> Tensor:
        """Return each structure's logits (B, K, H, W) for pixels (B, H, W, 3)."""
        *skips, features = self._encode(pixels)
        for block, skip in zip(self.up, reversed(skips), strict=True):
            features = block(torch.cat([interpolate(features, skip.shape[2:], mode="nearest-exact"), skip], dim=1))
        return resized(self.logit(features), pixels.shape[1:3])

    @torch.no_grad()
    def start_from(self, shares: Tensor) -> None:
        """Make the untrained U-Net predict each structure's share (K,) of the pixels, and let its logits move faster.

        Adam moves a weight by about the learning rate in a step. From the usual start, the background would keep a
        high probability for hundreds of steps, and drown a small object in the Dice loss.
        """
        *_, norm = (layer for layer in self.up.modules() if isinstance(layer, nn.BatchNorm2d))
        assert self.logit.bias is not None
        norm.weight.mul_(_GAIN_OF_THE_LAST_FEATURES)
        self.logit.weight.div_(_GAIN_OF_THE_LAST_FEATURES)
        self.logit.bias.copy_(shares.logit(_LEAST_SHARE))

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
