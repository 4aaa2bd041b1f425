"""When subspaces appear, and which images each sees. Importing a schedule's module registers it."""

from lookalike.schedules import clustered, dynamic  # noqa: F401
from lookalike.schedules.base import SCHEDULES, Course, Lesson, Schedule

__all__ = ["SCHEDULES", "Course", "Lesson", "Schedule"]
