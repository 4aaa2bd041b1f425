"""What is said of images that do not fit in the cache."""

from pathlib import Path

from lookalike.console import warn
from lookalike.errors import LookalikeError
from lookalike.storage.cache import Cache


class ChangedMeanwhile(LookalikeError):
    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} has changed since this command first read it. Restore it, or start anew.")


def warn_of_no_room(cache: Cache) -> None:
    warn(
        f"The images do not fit in {cache.folder}, so they are decoded whenever they are needed, which is slower. "
        "To keep them, set --cache-dir or LOOKALIKE_CACHE_GB."
    )
