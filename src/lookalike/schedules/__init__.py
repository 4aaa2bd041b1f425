"""When subspaces appear, and which images each sees. Importing a schedule's module registers it."""

from lookalike.schedules import clustered, dynamic  # noqa: F401
from lookalike.schedules.base import SCHEDULES, BatchSpec, Schedule, ScheduleContext

__all__ = ["SCHEDULES", "BatchSpec", "Schedule", "ScheduleContext"]
