"""Which kept columns give away a group, a file's name or its folder's, and so are hidden along with those."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import PurePath
from unicodedata import normalize

from lookalike.data.dataset import split_named
from lookalike.data.patients import WORD, key_mark, known_forms, spans_of
from lookalike.gallery.store import GalleryCase

_MEASUREMENT = re.compile(r"[-+]?\d*[.,]\d*[1-9]\d*")
_WHOLE_NUMBER = re.compile(r"^(\d+)[.,]0+$")
_LEADING_ZEROS = re.compile(r"(?<!\d)0+(?=\d)")
_PLACEHOLDERS = {"unknown", "missing"}
# A shorter name turns up in other text by chance, and a number does so more easily than a word.
_TELLING_LENGTH, _TELLING_DIGITS = 5, 7
_FOLDERS_UP = 3
_MOST_CATEGORIES = 12


def naming_columns(cases: Sequence[GalleryCase]) -> set[str]:
    """Letter case, punctuation and what stands around a name count for nothing, and one case is enough."""
    if not any(case.columns for case in cases):
        return set()
    labels = {_squeezed(label) for label in {case.label for case in cases}}
    common = set.intersection(*(set(PurePath(case.path).parent.parts) for case in cases))
    own = [_names_of(case, common) - labels - _PLACEHOLDERS - {""} for case in cases]
    telling: dict[int, set[str]] = defaultdict(set)
    for name in set().union(*own):
        if len(name) >= (_TELLING_DIGITS if name.isdecimal() else _TELLING_LENGTH):
            telling[len(name)].add(name)
    hashed = {case.group for case in cases if key_mark(case.group)}

    columns: dict[str, dict[str, list[set[str]]]] = defaultdict(lambda: defaultdict(list))
    for case, names in zip(cases, own, strict=True):
        for title, cell in case.columns.items():
            if _squeezed(cell) not in ("", *_PLACEHOLDERS):
                columns[title][_WHOLE_NUMBER.sub(r"\1", cell)].append(names)
    return {
        title
        for title, cells in columns.items()
        if _holds_any_name(cells, telling)
        or _follows_own_names(cells)
        or any(map(key_mark, cells))
        or (hashed and _holds_a_patient(cells, hashed))
    }


def _names_of(case: GalleryCase, common_folders: set[str]) -> set[str]:
    """With their parts that look like ids, such as the first of `P00123_left`."""
    path = PurePath(case.path)
    folders = [name for name in path.parent.parts[-_FOLDERS_UP:] if name not in common_folders]
    wholes = [case.group, path.stem, *(name for name in folders if not split_named(name))]
    parts = (part for whole in wholes for part in re.split(r"[\W_]+", whole) if _is_like_an_id(part))
    return _spellings([*wholes, *parts])


def _holds_any_name(cells: Iterable[str], telling: dict[int, set[str]]) -> bool:
    """Also another case's, as in "sister of P00123"."""
    return any(
        text[start : start + length] in names
        for text in (_squeezed(cell) for cell in cells if not _MEASUREMENT.fullmatch(cell))
        for length, names in telling.items()
        for start in range(len(text) - length + 1)
    )


def _follows_own_names(cells: dict[str, list[set[str]]]) -> bool:
    """`cells` has the names of the cases with each value. An age may equal a file's number, but most ages do not."""
    following = 0
    for cell, owners in cells.items():
        text, spans = _squeezed(cell), _spellings(spans_of(cell))
        found = [names & spans for names in owners]
        if not _MEASUREMENT.fullmatch(cell) and any(_is_like_an_id(name) for names in found for name in names):
            return True
        # A file may be named after its side or site, of which there are few, or after a surname.
        is_part = len(cells) > _MOST_CATEGORIES and not text.isdecimal()
        following += all(
            whole or (is_part and any(text in name for name in names))
            for whole, names in zip(found, owners, strict=True)
        )
    return 2 * following > len(cells)


def _holds_a_patient(cells: Iterable[str], hashed: set[str]) -> bool:
    """Whether some stretch of a cell is the id behind a hashed group."""
    spans = {span for cell in cells for span in spans_of(cell) if _is_like_an_id(span) or len(span) >= _TELLING_LENGTH}
    return bool(known_forms(spans, hashed))


def _is_like_an_id(name: str) -> bool:
    return len(name) >= (_TELLING_LENGTH if name.isdecimal() else 3) and any(map(str.isdecimal, name))


def _squeezed(text: str) -> str:
    """Its letters and digits, in lower case and without accents."""
    return "".join(WORD.findall(normalize("NFKD", text).casefold()))


def _spellings(texts: Iterable[str]) -> set[str]:
    """Squeezed, and also without the zeros before a number, which a spreadsheet drops."""
    squeezed = set(map(_squeezed, texts))
    return squeezed | {_LEADING_ZEROS.sub("", text) for text in squeezed}
