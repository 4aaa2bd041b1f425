"""What every head provides."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from lookalike.errors import LookalikeError
from lookalike.models.feature_map import FeatureMap
from lookalike.registry import Registry
from lookalike.settings import PartSettings


@dataclass(frozen=True)
class Pooled:
    raw: Tensor
    """(B, D): the subspaces side by side, not yet of unit length."""
    feature: Tensor
    """(B, C): the pooled feature, by which schedules cluster the images."""
    attention: Tensor | None = None
    """(B, 1 or K, h, w)."""


class Head(nn.Module):
    class Options(PartSettings):
        pass

    equal_sizes = False
    """True if the subspaces share weights, so that each must have ⌊D / K⌋ dimensions."""
    owns_branches = False
    """True if each subspace has its own copy of the tuned stages, whose channels then arrive side by side."""
    _reads_frozen = False

    def __init__(self, channels: int, sizes: list[int], options: Any) -> None:
        super().__init__()
        self.channels, self.sizes, self.options = channels, sizes, options

    def forward(self, features: FeatureMap) -> Pooled:
        raise NotImplementedError

    def spread(self, features: FeatureMap) -> Tensor:
        """(B, N, D): what each position adds to `raw` with the attention held fixed, so that they sum to it."""
        raise LookalikeError(f"The head {type(self).__name__} has no `spread` method, so it cannot explain a match.")

    def row_layers(self) -> list[nn.Linear]:
        """The layers whose output i feeds only dimension i of the embedding. A head with none cannot be split."""
        return []

    def prepare_to_grow(self) -> None:
        """Called once, before training or loading, if the schedule may add subspaces."""
        if not self.row_layers():
            raise LookalikeError(
                "This head cannot be split, since its subspaces share their last layer. "
                "Use the average, gate or query head, or another schedule."
            )

    def _offer_frozen(self, channels: int) -> None:
        """Called once, if a transformer's frozen features lie on the same grid."""

    def parameter_groups(self) -> list[dict[str, Any]]:
        """Optimiser groups for any parameters that need a rate or a decay of their own."""
        return []


HEADS: Registry[Head] = Registry("head", Head)
