"""All that is needed to write a head, an objective or a schedule of your own."""

from lookalike.models.feature_map import FeatureMap
from lookalike.models.heads import HEADS, Head, Pooled
from lookalike.objectives import OBJECTIVES, Batch, Objective, Setting
from lookalike.schedules import SCHEDULES, Course, Lesson, Schedule
from lookalike.settings import PartSettings as Settings

__all__ = [
    "Batch",
    "Course",
    "FeatureMap",
    "Head",
    "Lesson",
    "Objective",
    "Pooled",
    "Schedule",
    "Setting",
    "Settings",
    "register_head",
    "register_objective",
    "register_schedule",
]

register_head, register_objective, register_schedule = HEADS.register, OBJECTIVES.register, SCHEDULES.register
