"""Which labels the page accepts: those that the table reader gives back unchanged, beside the run's other labels."""

from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from unicodedata import category, normalize

from lookalike.data.labels import LabelKind
from lookalike.data.labels.text import NO_FINDING
from lookalike.data.settings import DataSettings
from lookalike.data.tables.finding_cells import listed_findings
from lookalike.data.tables.findings import surely_several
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
    return kind.typed_label(text, _TableRules(of_data, [*of_data, *sorted(kind.named(in_use))], earlier))


class _TableRules:
    """The checks of `TableRules`. A name from the run's data needs none, since the reader has already given it."""

    def __init__(self, of_data: Sequence[str], known: Sequence[str], earlier: Collection[str]) -> None:
        self._of_data, self._others = set(of_data), {*known, *earlier}
        self._spellings = {spelling_key(name): name for name in reversed(known)}

    def spelling_of(self, name: str) -> str:
        if (spelt := self._spellings.setdefault(spelling_key(name), name)) not in self._of_data:
            _check_name(spelt)
        return spelt

    def check_class(self, name: str) -> None:
        if name in self._of_data:
            return
        others = self._others - {"", name}
        if mixtures := sorted(surely_several({name, *others}) - surely_several(others)):
            raise LookalikeError(
                Message(
                    f"With this class, a table would read {mixtures[0]!r} as several findings, since its parts are "
                    "classes too. Give a mixture a name of its own, such as a_with_b."
                )
            )

    def check_findings(self, label: str, names: Iterable[str]) -> None:
        if new_names := sorted(set(names) - self._of_data):
            # Two sound names can still read as a list together, as "[a" and "b]" do.
            for cell in (*new_names, label):
                _check_finding(cell)


def _check_name(name: str) -> None:
    if not spelling_key(name):
        raise LookalikeError(Message("That name has only invisible characters. Type it again."))
    if SPREADSHEET_ERROR.fullmatch(name):
        raise LookalikeError(Message(f"In a table, {name} is a spreadsheet's error and counts as blank. Rename it."))
    if name == "set()" or (name[0] in "[({" and name[-1] in "])}"):
        raise LookalikeError(Message(f"In a table, {name} would be read as a list. Leave out the outer brackets."))


def _check_finding(cell: str) -> None:
    with suppress(LookalikeError):
        # The second cell keeps the reader from taking findings called 0 and 1 for a column of marks.
        if listed_findings({cell, NO_FINDING}, DataSettings(source=".", label_separator="|"))[cell] == cell:
            return
    raise LookalikeError(
        Message(
            f"A table would not give {cell!r} back as it is, but as a number, a list or an unknown value. "
            f"Choose another name. For a case without findings, say {NO_FINDING}."
        )
    )
