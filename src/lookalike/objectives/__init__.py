"""What subspaces are taught. Importing an objective's module registers it."""

from lookalike.objectives import diva, supervised  # noqa: F401
from lookalike.objectives.base import OBJECTIVES, Batch, Objective, ObjectiveContext

__all__ = ["OBJECTIVES", "Batch", "Objective", "ObjectiveContext"]
