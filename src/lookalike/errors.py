"""The error that a user can fix."""

from collections.abc import Iterable


class LookalikeError(Exception):
    """A problem with the input or the machine. Its message names the cause and the fix."""


def some_of(items: Iterable[object], limit: int = 8) -> str:
    """List the first few items for a message, and count the rest."""
    texts = [str(item) for item in items]
    rest = f" and {len(texts) - limit} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + rest
