"""When subspaces appear, and which images each sees. Importing a schedule's module registers it."""

from lookalike.training.schedules import clustered, dynamic  # noqa: F401
from lookalike.training.schedules.base import SCHEDULES, Course, Lesson, Schedule

__all__ = ["SCHEDULES", "Course", "Lesson", "Schedule"]
