"""Objectives, which compute the training loss of a batch. Importing this package registers the built-in objectives."""

from lookalike.objectives import diva, supervised  # noqa: F401
from lookalike.objectives.base import OBJECTIVES, Batch, Objective, ObjectiveContext

__all__ = ["OBJECTIVES", "Batch", "Objective", "ObjectiveContext"]
