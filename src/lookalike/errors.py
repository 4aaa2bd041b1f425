"""The error that a user can fix, and messages whose names are marked, so that --hide-names can leave them out."""

from collections.abc import Iterable

_WITHHELD = "The cause may name files, so it is shown only in the terminal."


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

    def after(self, opening: str) -> "Message":
        return self.worded(opening + self, opening + self.without_names)

    @classmethod
    def worded(cls, whole: str, without_names: str) -> "Message":
        """From both wordings, for one that was stored, or whose names do not come last."""
        message = cls(whole)
        message.without_names = without_names
        return message


def message_of(error: Exception) -> str:
    """As `str`, which would drop the mark of an error raised with a `Message`."""
    return error.args[0] if error.args and isinstance(error.args[0], Message) else str(error)


def without_names(text: str) -> Message:
    """Text with no mark may hold a name anywhere, so none of it is kept."""
    return Message(text.without_names if isinstance(text, Message) else _WITHHELD)
