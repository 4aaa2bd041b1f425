"""The base classes and decorators for writing your own head, objective, schedule or backbone family."""

from lookalike.networks.backbones import FAMILIES, BackboneFamily
from lookalike.networks.backbones.family import Stages, TokenLayout
from lookalike.networks.heads import HEADS, FeatureMap, Head, Pooled
from lookalike.objectives import OBJECTIVES, Batch, Objective, ObjectiveContext
from lookalike.schedules import SCHEDULES, BatchSpec, Schedule, ScheduleContext
from lookalike.settings import PartSettings as Settings

__all__ = [
    "BackboneFamily",
    "Batch",
    "BatchSpec",
    "FeatureMap",
    "Head",
    "Objective",
    "ObjectiveContext",
    "Pooled",
    "Schedule",
    "ScheduleContext",
    "Settings",
    "Stages",
    "TokenLayout",
    "register_backbone",
    "register_head",
    "register_objective",
    "register_schedule",
]

register_head, register_objective, register_schedule = HEADS.register, OBJECTIVES.register, SCHEDULES.register
register_backbone = FAMILIES.register
