"""Patient ids: their keyed hashes, and whether two data sets mean the same patients by them."""

import hmac
import os
import re
import secrets
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from platformdirs import user_config_path

from lookalike.console import muted, note, warn
from lookalike.data.dataset import Case, Dataset
from lookalike.data.tables.ids import PATIENT, SERIES, STUDY, hash_kind_of_title, holds_categories
from lookalike.errors import LookalikeError, some_of
from lookalike.storage.atomic import write_text
from lookalike.storage.run_folder import locked

# --- Patient ids and DICOM's ids under a keyed hash, so that no run holds the id itself.

_PSEUDONYM = re.compile(rf"({PATIENT}|{STUDY}|{SERIES})-([0-9a-f]{{4}})-[0-9a-f]{{16}}")
WORD = re.compile(r"[^\W\d_]+|\d+")
_WORDS_IN_AN_ID, _CELLS_TO_TRY = 6, 50


def hashes_of(ids: Iterable[str], kind: str) -> dict[str, str]:
    """Each id → its keyed hash. Blanks and hashes, such as those of a run's own split.csv, are left out."""
    if not (plain := {id_ for id_ in set(ids) if id_ and not key_mark(id_)}):
        return {}
    key = _key()
    return {id_: _hashed(id_, key, kind) for id_ in plain}


def hash_kept_columns(dataset: Dataset) -> None:
    """Hash each kept column that names patients, or that repeats the ids behind the samples' hashed groups."""
    groups = {case.path: case.group for case in dataset.cases if key_mark(case.group)}
    # The tiles of a slide share one row.
    rows = list({id(cells): (cells, groups.get(path, "")) for path, cells in dataset.kept.items()}.values())
    for title in list(rows[0][0]) if rows else ():
        values = {cells[title] for cells, _ in rows} - {""}
        kind = None if holds_categories(title, values) else hash_kind_of_title(title)
        pairs = [(cells[title], group) for cells, group in rows if cells[title] and group]
        forms = _by_hash({cell for cell, _ in pairs}, {group for _, group in pairs})
        own = {(cell, group) for cell, group in pairs if forms.get(group, "").casefold() == cell.casefold()}
        if not kind and 2 * sum(pair in own for pair in pairs) > len(pairs):
            kind = hash_kind(pairs[0][1])
        if kind and (hashes := hashes_of(values, kind)):
            note(f"The kept column {title} holds {kind} ids. Only their keyed hashes are stored.")
            for cells, group in rows:
                cells[title] = group if (cells[title], group) in own else hashes.get(cells[title], cells[title])
        elif not kind and _mostly_contain_their_ids(pairs[:: max(1, len(pairs) // _CELLS_TO_TRY)]):
            dataset.warn(f"The kept column {title} contains the patient ids, and a gallery stores it as it is.")


def _mostly_contain_their_ids(pairs: list[tuple[str, str]]) -> bool:
    """Each pair is a cell, such as `P17_left`, and the hashed group of its row."""
    holding = sum(group in _by_hash(set(spans_of(cell)), {group}) for cell, group in pairs)
    return 2 * holding > len(pairs)


def spans_of(text: str) -> Iterator[str]:
    """Each stretch of a few whole words and numbers."""
    words = list(WORD.finditer(text))
    for index, first in enumerate(words):
        yield from (text[first.start() : last.end()] for last in words[index : index + _WORDS_IN_AN_ID])


def known_forms(groups: Iterable[str], known: Iterable[str]) -> dict[str, str]:
    """Those `groups` that are `known` only in their other form, as the id or as its hash → that form.

    Runs of 0.1.0 and 0.2.0 may hold a column's patient ids as they were.
    """
    known = set(known) - {""}
    new = set(groups) - known - {""}
    forms: dict[str, str] = {}
    if any(map(key_mark, new)):
        forms |= {hashed: one for hashed, one in _by_hash(known, new).items() if hashed in new}
    if forms:
        note(f"{len(forms):,} patients are known by their own ids here, which stay as they are and are not hashed.")
    if any(map(key_mark, known)):
        forms |= {one: hashed for hashed, one in _by_hash(new, known).items() if hashed in known}
    return forms


def with_known_groups(cases: Sequence[Case], known: Iterable[Case]) -> list[Case]:
    """So that one patient is not two when freshly read cases are compared with those that a run stored."""
    forms = known_forms((one.group for one in cases), (one.group for one in known))
    return [replace(one, group=forms[one.group]) if one.group in forms else one for one in cases]


def _by_hash(groups: set[str], hashed: set[str]) -> dict[str, str]:
    """The hashes that these plain ids may have among the `hashed` → the ids. The exact spelling counts first.

    A gallery takes `p1` and `P1`, or `7` and `7.0`, for one group, but their hashes differ.
    """
    ids, kinds = (
        sorted(one for one in groups if not key_mark(one)),
        {kind for one in hashed if (kind := hash_kind(one))},
    )
    if not ids or not kinds:
        return {}
    key, spellings = _key(), (_as_other_number, str.title, str.lower, str.upper, str)
    return {_hashed(spelt(one), key, kind): one for kind in kinds for spelt in spellings for one in ids}


def _as_other_number(id_: str) -> str:
    return f"{id_}.0" if id_.isdecimal() else id_.removesuffix(".0")


def hashes_among(id_: str, stored: Iterable[str]) -> set[str]:
    """Those of the `stored` values that are hashes of this id, as the user knows it."""
    stored = set(stored)
    return stored & _by_hash({" ".join(id_.split()), id_.strip()} - {""}, stored).keys()


def pseudonym(patient: str) -> str:
    return _hashed(patient, _key(), PATIENT)


def hash_kind(group: str) -> str | None:
    """Whether this is the hash of a patient's, a study's or a series' id. None for any other group."""
    found = _PSEUDONYM.fullmatch(group)
    return found[1] if found else None


def key_mark(group: str) -> str | None:
    """What tells the keys of pseudonyms apart. None for any other group."""
    found = _PSEUDONYM.fullmatch(group)
    return found[2] if found else None


def _hashed(id_: str, key: bytes, kind: str) -> str:
    mark, own = (hmac.digest(key, text.encode(), "sha256").hex() for text in ("", id_))
    return f"{kind}-{mark[:4]}-{own[:16]}"


def _key() -> bytes:
    """Kept outside of every run: with the key, a short id could be found by trying them all."""
    if given := os.environ.get("LOOKALIKE_PATIENT_KEY", "").strip():
        return given.encode()
    file: Path = user_config_path("lookalike") / "patient-key"
    try:
        if not file.exists():
            file.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            with locked(file.parent, wait=True):
                if not file.exists():
                    write_text(file, secrets.token_hex(32))
                    file.chmod(0o600)
                    note(f"Made a key for hashing patient ids: {file}. Keep it, and keep it private.")
        key = file.read_bytes().strip()
    except OSError as error:
        raise LookalikeError(
            f"Cannot use the key {file}: {error.strerror}. Set LOOKALIKE_PATIENT_KEY to a secret text."
        ) from error
    if not key:
        raise LookalikeError(f"The key {file} is empty. Restore it from a copy, or delete it to get a new one.")
    return key


# --- Whether an id in new data and the same id in a run mean one patient.
#
# A record number or a UID does. But every clinic has a patient 17, so a running number needs further evidence: that the
# new files lie among the run's, or that some id shows the same picture in both.


def apart_from_strangers(known: Sequence[Case], other: Dataset) -> list[Case]:
    """A run's `known` samples, with new names for the groups that only happen to have an id of the `other` data."""
    strangers = _coinciding_groups(known, other)
    if strangers and other.same_patients is None:
        other.warn(
            f"{len(strangers):,} of these ids also occur in the run. They are running numbers in another folder, and "
            "no picture is shared, so they count as other patients. If they are the same patients, these metrics are "
            "too high: pass --same-patients."
        )
    return [replace(one, group=f"{one.group} of the run") if one.group in strangers else one for one in known]


def share_a_patients_picture(known: Iterable[Case], new: Iterable[Case]) -> bool:
    """Whether a picture, or a near copy of it, has the same id on both sides."""

    def pairs(cases: Iterable[Case]) -> set[tuple[str, str]]:
        return {(one.group, key) for one in cases for key in (one.digest, one.duplicate_of) if one.group and key}

    return not pairs(known).isdisjoint(pairs(new))


def warn_of_equal_ids(known: Sequence[Case], added: Dataset) -> None:
    """For data that are `added` to a gallery. Equal ids stay one group there, so that a removal misses no image."""
    with muted():
        known = with_known_groups(known, added.cases)
    if doubtful := _coinciding_groups(known, added):
        warn(
            f"{len(doubtful):,} of these ids also occur in the run, and are running numbers in another folder. "
            "`remove --group` and --exclude-group will take each for one patient. If they are other patients, give "
            "them other ids in a table, as by putting the clinic's name in front, and index that table."
        )


def warn_of_mixed_groups(groups: Collection[str], cases: Iterable[tuple[str, Collection[str]]]) -> None:
    """For `groups` that are to be removed. Each of the `cases` is a group, and the tables or folders that listed it."""
    listings = defaultdict(set)
    for group, sources in cases:
        if group in groups:
            listings[group].add(frozenset(sources))
    for of_group in listings.values():
        if len(of_group) > 1 and not frozenset.intersection(*of_group):
            warn(
                f"The images of one group came from several sources: {some_of(sorted(frozenset().union(*of_group)))}. "
                "If those only happen to use the same id, another patient's images are among these. To remove one "
                "patient alone, name the images with --case. `index` adds images back."
            )


def _coinciding_groups(known: Sequence[Case], other: Dataset) -> set[str]:
    shared = {one.group for one in known} & {one.group for one in other.cases} - {""}
    if other.same_patients is not None:
        return set() if other.same_patients else shared
    if not shared or share_a_patients_picture(known, other.cases):
        return set()
    folders = {one.path.parent for one in known}
    holding_all = set.intersection(*({folder, *folder.parents} for folder in folders))
    root = max(holding_all, key=lambda folder: len(folder.parts), default=None)
    lie_among_them = root and any(one.path.is_relative_to(root) for one in other.cases)
    return set() if lie_among_them else shared & other.running_numbers
