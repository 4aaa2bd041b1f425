"""What a head is given."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class FeatureMap:
    positions: Tensor
    """(B, N, C), row by row. A position dropped in training is zero, and the others are scaled to keep the mean."""
    shape: tuple[int, int]
    """Height and width, whose product is N."""
    kept: Tensor | None = None
    """(B, N), false where a position was dropped."""
    class_token: Tensor | None = None
    """(B, C), a transformer's class token."""
    _frozen: Tensor | None = None
    """(B, N, C'), the frozen features of the same positions, for a head that reads them."""

    @property
    def grid(self) -> Tensor:
        """(B, C, h, w), with no copy."""
        return self.positions.unflatten(1, self.shape).permute(0, 3, 1, 2)
