"""Recognising the columns and DICOM tags that hold ids, and the values that are only placeholders."""

import re
from collections.abc import Iterable, Sequence
from unicodedata import normalize

from lookalike.io.tables import Cells

PATIENT, STUDY, SERIES = "patient", "study", "series"
"""The kinds of id that are stored only as keyed hashes."""
DICOM_ID_TAGS = {"PatientID": PATIENT, "PatientName": PATIENT, "StudyInstanceUID": STUDY, "SeriesInstanceUID": SERIES}

_ID = "(ids?|uu?id|identifier|no|nr|num|nbr|number|code|key|idx|index|hash|barcode|ref|reference|pseudonym)"
_PREFIX = "(anon|anonymi[sz]ed|anonymous|deid|deidentified|pseudo|hashed|unique|dicom|kept|study|bcr|tcga|hospital)?"
_PERSON = "((patient|subject|participant|person|donor|volunteer)s?|patienten|paciente|paziente)"
_OTHER_PATIENT_TITLES = (
    f"{_PREFIX}((pat|pt|subj|sub|usubj|animal|mouse|individual|medicalrecord|nhs){_ID}|subj|pid|mrn{_ID}?)"
    "|hospital(no|nr|num|number)|rid|eid"  # The last two are ADNI's and the UK Biobank's.
)


def _titles(nouns: str, others: str = "") -> re.Pattern[str]:
    """Return a pattern for column titles made of one of the `nouns` and a word for "id", or that match `others`."""
    return re.compile("|".join(filter(None, [f"{_PREFIX}{nouns}{_ID}?", f"{_ID}(of)?{nouns}", others])))


# The titles of id columns, from the coarsest to the finest. Each has the kind of its hash, or None if it is not hashed.
_ID_TITLES = (
    (_titles(_PERSON, _OTHER_PATIENT_TITLES), PATIENT),
    (re.compile(f"{_PREFIX}{_PERSON}(full|last|sur)?name"), PATIENT),
    (_titles("case"), None),
    (_titles("lesion", f"{_PREFIX}(nodule|tumou?r|eye){_ID}"), None),
    (re.compile(f"{_PREFIX}(study(instance)?uid|accession{_ID}?)"), STUDY),
    (_titles("study", f"{_PREFIX}exam(ination)?{_ID}"), None),
    (re.compile(f"{_PREFIX}series(instance)?uid"), SERIES),
    (re.compile(f"{_PREFIX}(series|video|scan|volume)id"), None),
    (_titles("(slide|wsi)", "(slide|wsi)name"), None),
)
_PLACEHOLDER = re.compile(
    r"(anon|anonym|anonymous|anonymi[sz]ed|deidentified|removed|redacted|unknown|unk|missing|none|null|nan?|"
    r"not(available|applicable|specified|provided)|no|default|dummy|test|xxx+|patient|subject|id|name)*"
)
_YES_NO_VALUES = {"", "0", "1", "0.0", "1.0", "yes", "no", "true", "false", "y", "n"}
_MOST_CATEGORIES = 12
_FEWEST_IDS, _FEWEST_ROWS_OF_A_CATEGORY = 5, 5
# These columns give groups however few ids they hold, since the images of one id are too alike to lie in two splits.
_ALWAYS_IDS = re.compile(f"{_PERSON}|pat|subj|mrn|animal|mouse|slide|wsi|video|scan|volume|uid|accession")
_INVISIBLE = re.compile(r"[\x00-\x08\xad\u200b-\u200f\u2060\ufeff]")


def dicom_tag(name: str | None) -> str | None:
    """Return the keyword of the DICOM id tag that this name spells, such as `PatientID` for `patient_id`, or None."""
    return next((tag for tag in DICOM_ID_TAGS if _letters_and_digits(tag) == _letters_and_digits(name or "")), None)


def hash_kind_of_title(title: str) -> str | None:
    """Return "patient", "study" or "series" for a column whose ids are stored hashed, and None for any other column."""
    return None if (rank := _rank(title)) is None else _ID_TITLES[rank][1]


def id_columns(cells: Cells, taken: Iterable[int | None]) -> list[int]:
    """Return the indices of the columns that hold ids of patients, lesions, studies or slides, coarsest first.

    The `taken` columns are left out.
    """
    ranks = {index: rank for index, title in enumerate(cells.header) if (rank := _rank(title)) is not None}
    return [
        index
        for index in sorted(ranks.keys() - set(taken), key=lambda index: (ranks[index], index))
        if not holds_categories(cells.header[index], {row[index] for row in cells.rows})
    ]


def holds_categories(title: str, values: set[str]) -> bool:
    """Return whether a column with a bare title such as `lesion` or `study` holds categories or yes and no, and not
    ids.
    """
    if not re.fullmatch(f"{_PERSON}|case|lesion|study|slide", key := _letters_and_digits(title)):
        return False
    # A subject may be a topic, such as chest or knee. The names of patients are words too.
    most_words = _FEWEST_IDS - 1 if key == "subject" else 0 if hash_kind_of_title(title) else _MOST_CATEGORIES
    are_words = len(values) <= most_words and not any(re.search(r"\d", value) for value in values)
    return are_words or {value.casefold() for value in values} <= _YES_NO_VALUES


def are_too_few_for_ids(title: str, cells: Sequence[str], labels: Sequence[str]) -> bool:
    """Return whether a column's values cannot be ids, because they repeat the classes or are few and much repeated, as
    lesion 1, 2 and 3 are.
    """
    given = list(filter(None, cells))
    count = len(set(given))
    if _ALWAYS_IDS.search(_letters_and_digits(title)) or count < 2 or len(given) < _FEWEST_ROWS_OF_A_CATEGORY * count:
        return False
    return count < _FEWEST_IDS or repeats_the_classes(cells, labels)


def repeats_the_classes(cells: Sequence[str], labels: Sequence[str]) -> bool:
    """Return whether a column's values correspond one to one with the labels."""
    pairs = {(cell, label) for cell, label in zip(cells, labels, strict=True) if cell and label}
    return 1 < len(pairs) == len({cell for cell, _ in pairs}) == len({label for _, label in pairs})


def is_placeholder(id_: str) -> bool:
    """Return whether a value stands for a missing id, as a blank, `N/A`, `-1` and `Anonymous^Patient` do."""
    return bool(_PLACEHOLDER.fullmatch(_letters_and_digits(id_)) or re.fullmatch(r"-(1|9+)(\.0+)?", id_.strip()))


def is_running_number(id_: str) -> bool:
    """Return whether an id is a short serial number, such as `17` or `P017`, which many clinics may use.

    Record numbers, UIDs and people's names are not.
    """
    return bool(re.fullmatch(r"\D*\d{1,5}(\.0+)?\D*", id_))


def spelling_key(name: str, gap: str = "") -> str:
    """Return a text that is equal for names that differ only in case, spacing or a trailing `.0`.

    Each run of spaces is replaced by `gap`.
    """
    words = _INVISIBLE.sub("", normalize("NFC", name)).casefold().split()
    return re.sub(r"(?<=\d)\.0+$", "", gap.join(words))


def _rank(title: str) -> int | None:
    """Return the index of the first entry of `_ID_TITLES` that matches a column's title, or None."""
    key = _letters_and_digits(title)
    return next((rank for rank, (titles, _) in enumerate(_ID_TITLES) if titles.fullmatch(key)), None)


def _letters_and_digits(text: str) -> str:
    return re.sub(r"[\W_]+", "", text).casefold()
