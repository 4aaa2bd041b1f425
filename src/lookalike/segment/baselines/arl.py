"""Attention residual learning (Zhang et al., 2019). Its map is the class activation map, which Grad-CAM equals here."""

import torch
from timm.models.resnet import BasicBlock, Bottleneck
from torch import Tensor, nn

from lookalike.errors import LookalikeError
from lookalike.segment.baselines.classifiers import GradCam


class AttentionResidual(nn.Module):
    """y = ReLU(x + F + α · softmax(F) ⊙ x), with the softmax over each channel's positions."""

    def __init__(self, block: BasicBlock | Bottleneck) -> None:
        super().__init__()
        closing = "act3" if isinstance(block, Bottleneck) else "act2"
        layers = (layer for name, layer in block.named_children() if name not in (closing, "downsample"))
        self.residual, self.shortcut = nn.Sequential(*layers), block.downsample or nn.Identity()
        self.alpha = nn.Parameter(torch.tensor(0.001))

    def forward(self, inputs: Tensor) -> Tensor:
        shortcut, residual = self.shortcut(inputs), self.residual(inputs)
        # With the channels last, as they lie in memory.
        by_position = residual.permute(0, 2, 3, 1)
        attention = by_position.flatten(1, 2).softmax(dim=1).view_as(by_position).permute(0, 3, 1, 2)
        return (shortcut + residual + self.alpha * attention * shortcut).relu()


class Arl(GradCam):
    zooms = (0.2, 0.4, 0.6, 0.8, 1.0)

    def __init__(self, trunk: nn.Module, channels: int, classes: int) -> None:
        super().__init__(trunk, channels, classes)
        blocks = [(name, one) for name, one in trunk.named_modules() if isinstance(one, BasicBlock | Bottleneck)]
        if not blocks:
            raise LookalikeError("ARL needs a ResNet. Name one first in --classifiers.")
        for name, block in blocks:
            trunk.set_submodule(name, AttentionResidual(block))
