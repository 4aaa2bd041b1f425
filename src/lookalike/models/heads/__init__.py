"""How subspaces pool the feature map. Importing a head's module registers it."""

from lookalike.models.heads import average, channel, gate, mask, query, separate  # noqa: F401
from lookalike.models.heads.base import HEADS, Head, Pooled

__all__ = ["HEADS", "Head", "Pooled"]
