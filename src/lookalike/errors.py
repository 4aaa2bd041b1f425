"""The error that a user can fix, and messages that list names."""

from collections.abc import Iterable


class LookalikeError(Exception):
    """A problem with the input or the machine. Its message names the cause and the fix."""


def some_of(items: Iterable[object], limit: int = 8) -> str:
    """List the first few items for a message, and count the rest."""
    texts = [str(item) for item in items]
    rest = f" and {len(texts) - limit} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + rest


class Message(str):
    """A sentence that may end in a list of files or groups. `without_names` is the sentence alone."""

    without_names: str

    def __new__(cls, text: str, names: Iterable[object] = (), limit: int = 8) -> "Message":
        listing = some_of(names, limit)
        message = super().__new__(cls, f"{text.removesuffix('.')}: {listing}." if listing else text)
        message.without_names = text
        return message
