"""Which columns and DICOM tags hold ids, and which of their values are none."""

import re
from collections.abc import Iterable
from unicodedata import normalize

from lookalike.data.tables.cells import Cells

PATIENT, STUDY, SERIES = "patient", "study", "series"
"""The kinds of id that are stored only as keyed hashes."""
DICOM_ID_TAGS = {"PatientID": PATIENT, "PatientName": PATIENT, "StudyInstanceUID": STUDY, "SeriesInstanceUID": SERIES}

_ID = "(ids?|uu?id|identifier|no|nr|num|number|code|key|idx|index|hash|barcode)"
_PREFIX = "(anon|anonymi[sz]ed|anonymous|deid|deidentified|pseudo|hashed|unique|dicom|kept|study|bcr|tcga|hospital)?"
_PERSON = "(patient|subject|participant|person)"


def _titles(nouns: str, others: str = "") -> re.Pattern[str]:
    return re.compile("|".join(filter(None, [f"{_PREFIX}{nouns}{_ID}?", f"{_ID}(of)?{nouns}", others])))


# From the coarsest to the finest, each with the kind of its hash, or None if it is stored as it is.
_ID_TITLES = (
    (
        _titles(_PERSON, f"{_PREFIX}((pat|pt|subj|sub|usubj){_ID}|subj|pid|mrn{_ID}?|medicalrecord{_ID}|nhs{_ID})"),
        PATIENT,
    ),
    (re.compile(f"{_PREFIX}{_PERSON}s?(full|last|sur)?name"), PATIENT),
    (_titles("case"), None),
    (_titles("lesion"), None),
    (re.compile(f"{_PREFIX}(study(instance)?uid|accession{_ID}?)"), STUDY),
    (_titles("study", f"{_PREFIX}exam(ination)?{_ID}"), None),
    (re.compile(f"{_PREFIX}series(instance)?uid"), SERIES),
    (re.compile(f"{_PREFIX}(series|video)id"), None),
    (_titles("(slide|wsi)", "(slide|wsi)name"), None),
)
_PLACEHOLDER = re.compile(
    r"(anon|anonym|anonymous|anonymi[sz]ed|deidentified|removed|redacted|unknown|unk|missing|none|null|nan?|"
    r"not(available|applicable|specified|provided)|no|default|dummy|test|xxx+|patient|subject|id|name)*"
)
_MARKS = {"", "0", "1", "0.0", "1.0", "yes", "no", "true", "false", "y", "n"}
_MOST_CATEGORIES = 12
_INVISIBLE = re.compile(r"[\x00-\x08\xad\u200b-\u200f\u2060\ufeff]")


def dicom_tag(name: str | None) -> str | None:
    """The keyword of the DICOM id that this name spells, such as `PatientID` for `patient_id`."""
    return next((tag for tag in DICOM_ID_TAGS if _squeezed(tag) == _squeezed(name or "")), None)


def hash_kind_of_title(title: str) -> str | None:
    """None for a column that is stored as it is."""
    return None if (rank := _rank(title)) is None else _ID_TITLES[rank][1]


def id_columns(cells: Cells, taken: Iterable[int | None]) -> list[int]:
    """The columns that plainly name a patient, lesion, study or slide, from the coarsest to the finest."""
    ranks = {index: rank for index, title in enumerate(cells.header) if (rank := _rank(title)) is not None}
    return [
        index
        for index in sorted(ranks.keys() - set(taken), key=lambda index: (ranks[index], index))
        if not holds_categories(cells.header[index], {row[index] for row in cells.rows})
    ]


def holds_categories(title: str, values: set[str]) -> bool:
    """A column that is called just `lesion` or `study` may say whether there is one, or of which sort it is."""
    if not re.fullmatch(f"{_PERSON}|case|lesion|study|slide", _squeezed(title)):
        return False
    are_words = len(values) <= _MOST_CATEGORIES and not any(re.search(r"\d", value) for value in values)
    return {value.casefold() for value in values} <= _MARKS or (are_words and hash_kind_of_title(title) != PATIENT)


def is_placeholder(id_: str) -> bool:
    """Such as a blank, `N/A` or `Anonymous^Patient`."""
    return bool(_PLACEHOLDER.fullmatch(_squeezed(id_)))


def spelling_key(name: str, gap: str = "") -> str:
    """The same for names that differ only in case or spacing, or as 1 and 1.0 do. `gap` replaces each run of spaces."""
    words = _INVISIBLE.sub("", normalize("NFC", name)).casefold().split()
    return re.sub(r"(?<=\d)\.0+$", "", gap.join(words))


def _rank(title: str) -> int | None:
    key = _squeezed(title)
    return next((rank for rank, (titles, _) in enumerate(_ID_TITLES) if titles.fullmatch(key)), None)


def _squeezed(text: str) -> str:
    return re.sub(r"[\W_]+", "", text).casefold()
