"""Writing a set of findings as one label, and reading it back.

Equal sets give equal text. In `Edema|Mass|Nodule?`, edema and a mass are present, and the `?` says that it is unknown
whether there is a nodule.
"""

import re
from collections.abc import Iterable, Sequence
from unicodedata import normalize

NO_FINDING, NO_KNOWN_FINDING = "No Finding", "No known finding"
_NAMES_OF_NONE = ("no finding", "no findings", "nofinding", "no_finding")
_NAMES_OF_ABSENCE = ("normal", "healthy", "clear", "control", "negative", "none", "no", "false", "absent", "background")


def folded(text: str) -> str:
    """Return a name with its case, spacing and accents normalised, so that two spellings of it compare equal.

    Accents matter because macOS stores an accented letter in a folder's name as two characters.
    """
    return " ".join(normalize("NFC", text).casefold().split())


def means_none(name: str) -> bool:
    """Return whether the name is a spelling of "No Finding"."""
    return folded(name) in _NAMES_OF_NONE


def means_absence(name: str, classes: Sequence[str]) -> bool:
    """Return whether a class means that nothing is there, as "normal" does, or "non-bleeding" beside "bleeding"."""

    def letters(text: str) -> str:
        return re.sub(r"[\W_]", "", folded(text))

    negations = {prefix + letters(other) for other in classes for prefix in ("no", "non", "not")}
    is_zero = name == "0" and sorted(classes) == ["0", "1"]
    return is_zero or means_none(name) or letters(name) in {*_NAMES_OF_ABSENCE, *negations}


def as_text(present: Iterable[str], unknown: Iterable[str] = ()) -> str:
    """Return the label for these present and unknown findings, or "No Finding" if there are none of either."""
    named = sorted({name for name in present if not means_none(name)})
    return "|".join([*named, *(f"{name}?" for name in sorted(set(unknown) - set(named)))]) or NO_FINDING


def findings_in(text: str) -> tuple[list[str], list[str]]:
    """Return the findings that a label lists as present, and the findings that it lists as unknown."""
    parts = [part for part in map(str.strip, text.split("|")) if part.strip("?") and not means_none(part)]
    return [name for name in parts if name[-1] != "?"], [name.rstrip("? ") for name in parts if name[-1] == "?"]
