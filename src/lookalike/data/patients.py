"""Hashing patient ids, and deciding whether an id means the same patient in two data sets.

Patient ids and DICOM ids are stored only as keyed hashes, so that no run holds the ids themselves.

A record number or a UID means the same patient everywhere. But every clinic has a patient 17, so a short serial number
needs further evidence: either the new files lie among the run's files, or some id has the same picture in both data
sets.
"""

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

_PSEUDONYM = re.compile(rf"({PATIENT}|{STUDY}|{SERIES})-([0-9a-f]{{4}})-[0-9a-f]{{16}}")
WORD = re.compile(r"[^\W\d_]+|\d+")
"""Matches one run of letters or one run of digits."""
_WORDS_IN_AN_ID, _CELLS_TO_TRY = 6, 50


def hashes_of(ids: Iterable[str], kind: str) -> dict[str, str]:
    """Return the keyed hash of each id, by id. Blank ids, and ids that are already hashes, are left out."""
    if not (plain := {id_ for id_ in set(ids) if id_ and not key_mark(id_)}):
        return {}
    key = _key()
    return {id_: _hashed(id_, key, kind) for id_ in plain}


def hash_kept_columns(dataset: Dataset) -> None:
    """Hash the values of each --keep-columns column that names patients, or that repeats the ids of hashed groups."""
    groups = {case.path: case.group for case in dataset.cases if key_mark(case.group)}
    # The tiles of a slide share one row.
    rows = list({id(cells): (cells, groups.get(path, "")) for path, cells in dataset.kept.items()}.values())
    for title in list(rows[0][0]) if rows else ():
        values = {cells[title] for cells, _ in rows} - {""}
        kind = None if holds_categories(title, values) else hash_kind_of_title(title)
        pairs = [(cells[title], group) for cells, group in rows if cells[title] and group]
        forms = _by_hash({cell for cell, _ in pairs}, {group for _, group in pairs})
        group_ids = {(cell, group) for cell, group in pairs if forms.get(group, "").casefold() == cell.casefold()}
        if not kind and 2 * sum(pair in group_ids for pair in pairs) > len(pairs):
            kind = hash_kind(pairs[0][1])
        if kind and (hashes := hashes_of(values, kind)):
            note(f"The kept column {title} holds {kind} ids. Only their keyed hashes are stored.")
            for cells, group in rows:
                cells[title] = group if (cells[title], group) in group_ids else hashes.get(cells[title], cells[title])
        elif not kind and _mostly_contain_their_ids(pairs[:: max(1, len(pairs) // _CELLS_TO_TRY)]):
            dataset.warn(f"The kept column {title} contains the patient ids, and a gallery stores it unhashed.")


def _mostly_contain_their_ids(pairs: list[tuple[str, str]]) -> bool:
    """Return whether most cells contain their row's id.

    Each pair is a cell, such as `P17_left`, and the hashed group of its row.
    """
    holding = sum(group in _by_hash(set(spans_of(cell)), {group}) for cell, group in pairs)
    return 2 * holding > len(pairs)


def spans_of(text: str) -> Iterator[str]:
    """Yield every substring that consists of a few consecutive whole words or numbers, and so might be an id."""
    words = list(WORD.finditer(text))
    for index, first in enumerate(words):
        yield from (text[first.start() : last.end()] for last in words[index : index + _WORDS_IN_AN_ID])


def known_forms(groups: Iterable[str], known: Iterable[str]) -> dict[str, str]:
    """Match groups that are a plain id on one side and its hash on the other.

    The result maps each such member of `groups` to its form in `known`. This is needed because runs of 0.1.0 and 0.2.0
    may hold patient ids unhashed.
    """
    known = set(known) - {""}
    new = set(groups) - known - {""}
    forms: dict[str, str] = {}
    if any(map(key_mark, new)):
        forms |= {hashed: id_ for hashed, id_ in _by_hash(known, new).items() if hashed in new}
    if forms:
        note(
            f"An earlier release stored the plain ids of {len(forms):,} of these patients, and those ids stay unhashed."
        )
    if any(map(key_mark, known)):
        forms |= {id_: hashed for hashed, id_ in _by_hash(new, known).items() if hashed in known}
    return forms


def with_known_groups(cases: Sequence[Case], known: Iterable[Case]) -> list[Case]:
    """Return the cases with each group in the form, hashed or plain, that it has among the `known` cases.

    Otherwise one patient would count as two when newly read cases are compared with those that a run stored.
    """
    forms = known_forms((case.group for case in cases), (case.group for case in known))
    return [replace(case, group=forms[case.group]) if case.group in forms else case for case in cases]


def _by_hash(groups: set[str], hashed: set[str]) -> dict[str, str]:
    """Return a mapping from hash to plain id, for every hash that the plain ids in `groups` could have in `hashed`.

    A gallery treats `p1` and `P1`, or `7` and `7.0`, as one group, but their hashes differ. So each id is hashed in all
    such spellings, and the exact spelling takes precedence.
    """
    ids, kinds = (
        sorted(group for group in groups if not key_mark(group)),
        {kind for group in hashed if (kind := hash_kind(group))},
    )
    if not ids or not kinds:
        return {}
    key, spellings = _key(), (_as_other_number, str.title, str.lower, str.upper, str)
    return {_hashed(spelt(group), key, kind): group for kind in kinds for spelt in spellings for group in ids}


def _as_other_number(id_: str) -> str:
    """Return `7.0` for `7`, and `7` for `7.0`, as a spreadsheet may have stored the id."""
    return f"{id_}.0" if id_.isdecimal() else id_.removesuffix(".0")


def hashes_among(id_: str, stored: Iterable[str]) -> set[str]:
    """Return the `stored` values that are hashes of this plain id, as the user typed it."""
    stored = set(stored)
    return stored & _by_hash({" ".join(id_.split()), id_.strip()} - {""}, stored).keys()


def pseudonym(patient: str) -> str:
    """Return the keyed hash under which this patient id is stored."""
    return _hashed(patient, _key(), PATIENT)


def hash_kind(group: str) -> str | None:
    """Return "patient", "study" or "series" if the group is the hash of such an id, and otherwise None."""
    match = _PSEUDONYM.fullmatch(group)
    return match[1] if match else None


def key_mark(group: str) -> str | None:
    """Return the four characters of a hashed id that show which key made it. Return None if the group is no hash."""
    match = _PSEUDONYM.fullmatch(group)
    return match[2] if match else None


def _hashed(id_: str, key: bytes, kind: str) -> str:
    key_id, digest = (hmac.digest(key, text.encode(), "sha256").hex() for text in ("", id_))
    return f"{kind}-{key_id[:4]}-{digest[:16]}"


def _key() -> bytes:
    """Return the secret key for hashing ids, and create it on first use.

    The key is kept outside every run, because anyone who has it can recover a short id by trying all possible ids.
    """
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


def rename_coinciding_groups(known: Sequence[Case], other: Dataset) -> list[Case]:
    """Return a run's `known` cases, with new group names where an id also occurs in `other` only by coincidence."""
    coinciding = _coinciding_groups(known, other)
    if coinciding and other.same_patients is None:
        other.warn(
            f"{len(coinciding):,} of these ids also occur in the run. They count as other patients, because they are "
            "short serial numbers, their files lie in another folder, and none shares a picture with the run. "
            "If they are the same patients, these metrics are too high: pass --same-patients."
        )
    return [replace(case, group=f"{case.group} of the run") if case.group in coinciding else case for case in known]


def share_picture_with_same_id(known: Iterable[Case], new: Iterable[Case]) -> bool:
    """Return whether some picture, or a near duplicate of it, has the same group among the `known` and `new` cases."""

    def pairs(cases: Iterable[Case]) -> set[tuple[str, str]]:
        return {(case.group, key) for case in cases for key in (case.digest, case.duplicate_of) if case.group and key}

    return not pairs(known).isdisjoint(pairs(new))


def warn_of_equal_ids(known: Sequence[Case], added: Dataset) -> None:
    """Warn if data that are `added` to a gallery have ids that may equal the run's only by coincidence.

    In a gallery, equal ids always form one group, so that removing a patient misses no image.
    """
    with muted():
        known = with_known_groups(known, added.cases)
    if doubtful := _coinciding_groups(known, added):
        warn(
            f"{len(doubtful):,} of these ids also occur in the run, but they are short serial numbers and their "
            "files lie in another folder. `remove --group` and --exclude-group will treat equal ids as one patient. "
            "If these are other patients, give them distinct ids in a table, for example with the clinic's name in "
            "front, and index that table."
        )


def warn_of_mixed_groups(groups: Collection[str], cases: Iterable[tuple[str, Collection[str]]]) -> None:
    """Warn if a group that is about to be removed came from unrelated sources, and so may be two patients.

    Each of the `cases` is a pair of a case's group and the tables or folders that listed the case.
    """
    listings = defaultdict(set)
    for group, sources in cases:
        if group in groups:
            listings[group].add(frozenset(sources))
    for of_group in listings.values():
        if len(of_group) > 1 and not frozenset.intersection(*of_group):
            warn(
                f"The images of one group came from several sources: {some_of(sorted(frozenset().union(*of_group)))}. "
                "If these sources use the same id for different patients, this removal covers both patients. To "
                "remove only one, name the images with --case. To restore removed images, use `index`."
            )


def _coinciding_groups(known: Sequence[Case], other: Dataset) -> set[str]:
    """Return the ids that occur both in a run's `known` cases and in `other`, but seem to mean different patients."""
    shared = {case.group for case in known} & {case.group for case in other.cases} - {""}
    if other.same_patients is not None:
        return set() if other.same_patients else shared
    if not shared or share_picture_with_same_id(known, other.cases):
        return set()
    folders = {case.path.parent for case in known}
    holding_all = set.intersection(*({folder, *folder.parents} for folder in folders))
    root = max(holding_all, key=lambda folder: len(folder.parts), default=None)
    lie_among_them = root and any(case.path.is_relative_to(root) for case in other.cases)
    return set() if lie_among_them else shared & other.running_numbers
