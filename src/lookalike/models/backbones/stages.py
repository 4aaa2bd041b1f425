"""The form that every family of backbones is brought into."""

from dataclasses import dataclass, field

from torch import Tensor, nn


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
