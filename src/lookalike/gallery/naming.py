"""Finding the kept columns and the labels that would reveal a group id, a file name or a folder name."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence, Set
from pathlib import PurePath
from unicodedata import normalize

from lookalike.data.dataset import split_named
from lookalike.data.patients import WORD, key_mark, known_forms, spans_of
from lookalike.data.tables.ids import hash_kind_of_title, repeats_the_classes
from lookalike.gallery.store import GalleryCase

_MEASUREMENT = re.compile(r"[-+]?\d*[.,]\d*[1-9]\d*")
_WHOLE_NUMBER = re.compile(r"^(\d+)[.,]0+$")
_LEADING_ZEROS = re.compile(r"(?<!\d)0+(?=\d)")
_PLACEHOLDERS = {"unknown", "missing"}
# The shortest name, and the shortest number, that count as revealed wherever they occur in a cell. Shorter ones turn up
# in other text by chance, and numbers do so more easily than words.
_DISTINCTIVE_LENGTH, _DISTINCTIVE_DIGITS = 5, 7
_FOLDERS_UP = 3
_MOST_CATEGORIES = 12
_FEWEST_IDS = 5
_SERIAL = re.compile(r"(\D*)(\d+)")


def naming_columns(cases: Sequence[GalleryCase]) -> set[str]:
    """Return the kept columns whose cells reveal a group id, a file name or a folder name.

    Letter case, punctuation and any text around the name are ignored. One revealing cell is enough to hide a column.
    """
    if not any(case.columns for case in cases):
        return set()
    labels = {_letters_and_digits(label) for label in {case.label for case in cases}}
    common = set.intersection(*(set(PurePath(case.path).parent.parts) for case in cases))
    names_by_case = [_names_of(case, common) - labels - _PLACEHOLDERS - {""} for case in cases]
    distinctive: dict[int, set[str]] = defaultdict(set)
    for name in set().union(*names_by_case):
        if len(name) >= (_DISTINCTIVE_DIGITS if name.isdecimal() else _DISTINCTIVE_LENGTH):
            distinctive[len(name)].add(name)
    hashed = {case.group for case in cases if key_mark(case.group)}

    columns: dict[str, dict[str, list[set[str]]]] = defaultdict(lambda: defaultdict(list))
    for case, names in zip(cases, names_by_case, strict=True):
        for title, cell in case.columns.items():
            if _letters_and_digits(cell) not in ("", *_PLACEHOLDERS):
                columns[title][_WHOLE_NUMBER.sub(r"\1", cell)].append(names)
    return {
        title
        for title, cells in columns.items()
        if _holds_any_name(cells, distinctive)
        or _repeats_case_names(cells)
        or any(map(key_mark, cells))
        or (hashed and _holds_a_patient(cells, hashed))
    }


def naming_labels(classes: Set[str], *listings: Sequence[GalleryCase]) -> set[str]:
    """Return the names of classes that seem to be ids, as they are if each patient's folder was read as a class.

    `listings` are the lists of cases that carry the labels. Each is judged alone, so that many harmless labels in one
    cannot hide the ids in another.
    """
    groups = {case.group for cases in listings for case in cases} - {""}
    # A short label such as `1` equals some patient's id by chance.
    distinctive = {name for name in classes if _is_like_an_id(_letters_and_digits(name)) and not _is_decimal(name)}
    plain = {_letters_and_digits(group) for group in groups}
    naming = {name for name in distinctive if _letters_and_digits(name) in plain}
    naming |= {*known_forms(distinctive, set(filter(key_mark, groups))), *filter(key_mark, classes)}
    return naming.union(_serial_ids(classes), *(_labels_that_repeat_names(cases, classes) for cases in listings))


def _labels_that_repeat_names(cases: Sequence[GalleryCase], classes: Set[str]) -> set[str]:
    """Return the labels if most repeat their case's group or file name, or if each class is one group."""
    labelled = [case for case in cases if case.label]
    labels = {case.label for case in labelled}
    hashed = known_forms(labels, {case.group for case in cases if key_mark(case.group)})

    def is_name(case: GalleryCase) -> bool:
        names = {_letters_and_digits(name) for name in (case.group, PurePath(case.path).stem) if name}
        return hashed.get(case.label) == case.group or _letters_and_digits(case.label) in names

    grouped = [case for case in labelled if case.group and case.label in classes and not _is_decimal(case.label)]
    one_for_each_group = len({case.label for case in grouped}) >= _FEWEST_IDS and repeats_the_classes(
        [case.group for case in grouped], [case.label for case in grouped]
    )
    return labels if one_for_each_group or 2 * sum(map(is_name, labelled)) > len(labelled) else set()


def _serial_ids(classes: Set[str]) -> set[str]:
    """Return the names that have the form of ids: `patient7`, or more names such as `P017` than categories have."""
    serials = [serial for serial in map(_SERIAL.fullmatch, classes) if serial]
    long_numbers = defaultdict(set)
    for serial in serials:
        if len(serial[2]) >= 3 and not serial[1].casefold().startswith("class"):
            long_numbers[serial[1]].add(serial[0])
    # Diagnostic codes such as `C439` have several prefixes, and fewer names under each.
    numbered = (names for names in long_numbers.values() if len(names) > max(_MOST_CATEGORIES, len(classes) / 2))
    return {serial[0] for serial in serials if hash_kind_of_title(serial[1])}.union(*numbered)


def _is_decimal(name: str) -> bool:
    return bool(re.fullmatch(r"[-+]?\d*[.,]\d+", name))


def _names_of(case: GalleryCase, common_folders: set[str]) -> set[str]:
    """Return the normalised names that identify a case: its group, its file name and its nearest folders.

    Parts of these names that look like ids are included too, such as `P00123` of `P00123_left`.
    """
    path = PurePath(case.path)
    folders = [name for name in path.parent.parts[-_FOLDERS_UP:] if name not in common_folders]
    wholes = [case.group, path.stem, *(name for name in folders if not split_named(name))]
    parts = (part for whole in wholes for part in re.split(r"[\W_]+", whole) if _is_like_an_id(part))
    return _spellings([*wholes, *parts])


def _holds_any_name(cells: Iterable[str], distinctive: dict[int, set[str]]) -> bool:
    """Return whether any cell contains a distinctive name of any case, as in "sister of P00123".

    `distinctive` holds the names by their length.
    """
    return any(
        text[start : start + length] in names
        for text in (_letters_and_digits(cell) for cell in cells if not _MEASUREMENT.fullmatch(cell))
        for length, names in distinctive.items()
        for start in range(len(text) - length + 1)
    )


def _repeats_case_names(cells: dict[str, list[set[str]]]) -> bool:
    """Return whether a column repeats the names of the cases that its cells belong to.

    `cells` maps each value of the column to the names of the cases that have that value. One match with an id is
    enough. Otherwise most values must match, since an age, for example, may equal a file's number by chance.
    """
    matching_values = 0
    for cell, owners in cells.items():
        text, spans = _letters_and_digits(cell), _spellings(spans_of(cell))
        matches = [names & spans for names in owners]
        if not _MEASUREMENT.fullmatch(cell) and any(_is_like_an_id(name) for names in matches for name in names):
            return True
        # Part of a file name counts only in a column of many values. It may then be a surname, whereas a column with
        # few values holds something harmless such as the side or the site.
        is_part = len(cells) > _MOST_CATEGORIES and not text.isdecimal()
        matching_values += all(
            whole or (is_part and any(text in name for name in names))
            for whole, names in zip(matches, owners, strict=True)
        )
    return 2 * matching_values > len(cells)


def _holds_a_patient(cells: Iterable[str], hashed: set[str]) -> bool:
    """Return whether any cell contains a plain patient id whose hash is among the `hashed` groups."""
    spans = {
        span for cell in cells for span in spans_of(cell) if _is_like_an_id(span) or len(span) >= _DISTINCTIVE_LENGTH
    }
    return bool(known_forms(spans, hashed))


def _is_like_an_id(name: str) -> bool:
    return len(name) >= (_DISTINCTIVE_LENGTH if name.isdecimal() else 3) and any(map(str.isdecimal, name))


def _letters_and_digits(text: str) -> str:
    """Return only the text's letters and digits, in lower case and without accents."""
    return "".join(WORD.findall(normalize("NFKD", text).casefold()))


def _spellings(texts: Iterable[str]) -> set[str]:
    """Return each text reduced to its letters and digits, both with and without the leading zeros of its numbers.

    A spreadsheet drops leading zeros, so an id can appear in either form.
    """
    reduced = set(map(_letters_and_digits, texts))
    return reduced | {_LEADING_ZEROS.sub("", text) for text in reduced}
