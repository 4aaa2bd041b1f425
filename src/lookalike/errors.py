"""The error that a user can fix, and messages from which --hide-names can remove file names and ids."""

from collections.abc import Iterable

_WITHHELD = "The cause of this problem may contain file names, so it is shown only in the terminal."


class LookalikeError(Exception):
    """A problem with the input or the machine. Its message names the cause and the fix."""


def not_installed(error: ModuleNotFoundError) -> LookalikeError:
    """Return the error for a missing package. The light install lacks the packages that training needs."""
    return LookalikeError(
        f"This needs the package {error.name}, which is not installed. The light install can only use models. For the "
        "full install, run `pip install .` in lookalike's folder."
    )


def some_of(items: Iterable[object], limit: int = 8) -> str:
    """Join the first `limit` items with commas for a message, and say how many more there are."""
    texts = [str(item) for item in items]
    remainder = f" and {len(texts) - limit} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + remainder


def in_words(items: Iterable[str]) -> str:
    """Join one or more items as a sentence does, as in `a, b and c`."""
    *others, last = items
    return f"{', '.join(others)} and {last}" if others else last


def counted(count: int, one: str, many: str = "") -> str:
    """Return a count with the words that agree with it, as in `1 file` or `1,200 files`.

    Give `many` if the plural is not `one` with an s, as in `counted(count, "file has", "files have")`.
    """
    return f"{count:,} {one if count == 1 else many or one + 's'}"


class Message(str):
    """A message that may end in a list of file names or group ids, and that also knows its text without that list."""

    without_names: str
    """The text of the message without any file name or group id."""

    def __new__(cls, text: str, names: Iterable[object] = (), limit: int = 8) -> "Message":
        listing = some_of(names, limit)
        # A later sentence is usually advice, and a list that ran on from it would read as part of a command.
        opening = f"{text} This concerns" if text.endswith(".") and ". " in text else text.removesuffix(".")
        message = super().__new__(cls, f"{opening}: {listing}." if listing else text)
        message.without_names = text
        return message

    def after(self, opening: str) -> "Message":
        """Return this message with `opening` in front of it, in both its full and its nameless wording."""
        return self.worded(opening + self, opening + self.without_names)

    @classmethod
    def worded(cls, whole: str, without_names: str) -> "Message":
        """Build a message from its full text and its text without names.

        Use this for a message that was read from a file, or whose names do not come at the end.
        """
        message = cls(whole)
        message.without_names = without_names
        return message


def message_of(error: Exception) -> str:
    """Return the text of an error. Unlike `str(error)`, this keeps a `Message`, and so its wording without names."""
    return error.args[0] if error.args and isinstance(error.args[0], Message) else str(error)


def without_names(text: str) -> Message:
    """Return the wording of a message that has no file names or ids.

    A plain string could hold a name anywhere, so it is replaced by a note that points to the terminal.
    """
    return Message(text.without_names if isinstance(text, Message) else _WITHHELD)
