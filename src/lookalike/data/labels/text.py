"""Several findings as one text, which is equal for equal sets: `Edema|Mass|Nodule?`, where `?` marks an unknown one."""

import re
from collections.abc import Iterable, Sequence
from unicodedata import normalize

NO_FINDING, NO_KNOWN_FINDING = "No Finding", "No known finding"
_NAMES_OF_NONE = ("no finding", "no findings", "nofinding", "no_finding")
_NAMES_OF_ABSENCE = ("normal", "healthy", "clear", "control", "negative", "none", "no", "false", "absent", "background")


def folded(text: str) -> str:
    """Equal for two spellings of a name. A folder made on macOS spells an accented letter as two characters."""
    return " ".join(normalize("NFC", text).casefold().split())


def means_none(name: str) -> bool:
    return folded(name) in _NAMES_OF_NONE


def means_absence(name: str, classes: Sequence[str]) -> bool:
    """Whether a class says that there is nothing to see: "normal", or "non-bleeding" beside the class "bleeding"."""

    def letters(text: str) -> str:
        return re.sub(r"[\W_]", "", folded(text))

    negations = {prefix + letters(other) for other in classes for prefix in ("no", "non", "not")}
    is_zero = name == "0" and sorted(classes) == ["0", "1"]
    return is_zero or means_none(name) or letters(name) in {*_NAMES_OF_ABSENCE, *negations}


def as_text(present: Iterable[str], unknown: Iterable[str] = ()) -> str:
    named = sorted({name for name in present if not means_none(name)})
    return "|".join([*named, *(f"{name}?" for name in sorted(set(unknown) - set(named)))]) or NO_FINDING


def findings_in(text: str) -> tuple[list[str], list[str]]:
    """Those that are present, and those that are unknown."""
    parts = [part for part in map(str.strip, text.split("|")) if part.strip("?") and not means_none(part)]
    return [one for one in parts if one[-1] != "?"], [one.rstrip("? ") for one in parts if one[-1] == "?"]
