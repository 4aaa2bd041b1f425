"""Which labels the page accepts: those that the table reader gives back unchanged, beside the run's other labels."""

from collections.abc import Collection, Sequence
from unicodedata import category, normalize

from lookalike.data.labels import LabelKind
from lookalike.data.tables.ids import spelling_key
from lookalike.data.tables.reader import SPREADSHEET_ERROR
from lookalike.errors import LookalikeError, Message

_LONGEST_NAME = 200


def accepted_label(
    text: str, kind: LabelKind, of_data: Sequence[str], in_use: Collection[str], earlier: Collection[str]
) -> str:
    """The label in the spelling that the run has for it. An empty text gives an empty label.

    Args:
        text: What the user typed.
        kind: The kind of the run's labels.
        of_data: The classes or findings that came from the run's data. The first spelling of each wins.
        in_use: The labels that cases have now.
        earlier: The labels of all edits, which an undo may bring back.
    """
    if not (text := " ".join(normalize("NFC", text).split())):
        return ""
    if max(map(len, text.split("|"))) > _LONGEST_NAME or any(category(one) in ("Cc", "Cs") for one in text):
        raise LookalikeError(Message(f"A label is plain text of up to {_LONGEST_NAME} characters."))
    known = [*of_data, *sorted(kind.named(in_use))]
    spellings = {spelling_key(name): name for name in reversed(known)}

    def spelling_of(typed: str) -> str:
        if (name := spellings.setdefault(spelling_key(typed), typed)) not in of_data:
            _check_name(name)
        return name

    return kind.typed_label(text, spelling_of, of_data, {*known, *earlier})


def _check_name(name: str) -> None:
    if not spelling_key(name):
        raise LookalikeError(Message("That name has only invisible characters. Type it again."))
    if SPREADSHEET_ERROR.fullmatch(name):
        raise LookalikeError(Message(f"In a table, {name} is a spreadsheet's error and counts as blank. Rename it."))
    if name == "set()" or (name[0] in "[({" and name[-1] in "])}"):
        raise LookalikeError(Message(f"In a table, {name} would be read as a list. Leave out the outer brackets."))
