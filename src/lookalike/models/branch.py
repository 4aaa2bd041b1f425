"""The tuned stages of a backbone, and the neck after them."""

import math

import torch
from torch import Tensor, nn

from lookalike.inference.description import BackboneSettings
from lookalike.models.backbones.stages import TokenLayout
from lookalike.models.feature_map import FeatureMap


class Branch(nn.Module):
    def __init__(
        self, layers: list[nn.Module], channels: int, tokens: TokenLayout | None, settings: BackboneSettings
    ) -> None:
        super().__init__()
        self.layers = nn.Sequential(*layers)
        self.neck = nn.Sequential(nn.Linear(channels, settings.neck), nn.GELU()) if settings.neck else nn.Identity()
        self._tokens, self._settings = tokens, settings

    def train(self, mode: bool = True) -> "Branch":
        super().train(mode)
        if self._settings.freeze_batch_norm:
            for module in self.modules():
                if isinstance(module, nn.modules.batchnorm._BatchNorm):
                    module.eval()
        return self

    def choose_patches(self, images: int, device: torch.device) -> Tensor | None:
        """A random choice of patches to train on (B, kept), or None for all."""
        if self._tokens is None or self._settings.token_share == 1:
            return None
        count = math.prod(self._tokens.grid)
        order = torch.rand(images, count, device=device).argsort(dim=1)
        return order[:, : max(1, round(self._settings.token_share * count))]

    def forward(self, inputs: Tensor, patches: Tensor | None = None, start: int = 0) -> FeatureMap:
        """`inputs` have passed the first `start` layers already."""
        if self._tokens is None:
            grid = self.layers[start:](inputs)
            return FeatureMap(self.neck(grid.flatten(2).transpose(1, 2)), (grid.shape[2], grid.shape[3]))

        prefix, count = self._tokens.prefix, inputs.shape[1] - self._tokens.prefix
        images = torch.arange(inputs.shape[0], device=inputs.device)[:, None]
        if patches is not None:
            inputs = torch.cat([inputs[:, :prefix], inputs[images, patches + prefix]], dim=1)
        tokens = self.layers[start:](inputs)
        positions, kept = self.neck(tokens[:, prefix:]), None
        if patches is not None:
            scaled = positions * (count / patches.shape[1])
            positions = scaled.new_zeros(len(inputs), count, scaled.shape[2]).index_put((images, patches), scaled)
            kept = torch.zeros(len(inputs), count, dtype=torch.bool, device=inputs.device).scatter(1, patches, True)
        return FeatureMap(positions, self._tokens.grid, kept, tokens[:, 0] if self._settings.class_token else None)
