"""A DICOM file's or a table's patient id as the group, under a keyed hash so that no run holds the id itself."""

import hmac
import os
import re
import secrets
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from platformdirs import user_config_path

from lookalike.console import note, progress_bar
from lookalike.data.dataset import Dataset, Sample
from lookalike.data.images.reader import PICTURE_SUFFIXES
from lookalike.data.tables.cells import column_key
from lookalike.errors import LookalikeError
from lookalike.storage.atomic import write_text
from lookalike.storage.run_folder import locked

_PSEUDONYM = re.compile(r"patient-([0-9a-f]{4})-[0-9a-f]{16}")


def is_patient_tag(name: str | None) -> bool:
    return column_key(name or "") == "patientid"


def asks_for_hash(name: str | None) -> bool:
    """DICOM's keyword does. `patient_id` and `Patient ID` name a table's own column, if it has one."""
    return (name or "").strip().casefold() == "patientid"


def hash_groups(dataset: Dataset) -> None:
    """For groups that came from a table's column of patient ids."""
    note("Taking the patient ids from the table's column. Only their keyed hashes are stored.")
    _set_patients(dataset, [sample.group for sample in dataset.samples])


def group_by_patient(dataset: Dataset) -> bool:
    """Whether any file had an id. The others keep their groups."""
    from lookalike.data.images.dicom import patient_id

    ids = []
    with progress_bar("Reading patient ids", len(dataset)) as advance:
        for sample in dataset.samples:
            ids.append("" if sample.path.suffix.lower() in PICTURE_SUFFIXES else patient_id(sample.path))
            advance(1)
    if not any(ids):
        return False
    note("Taking the patient ids from the DICOM files. Only their keyed hashes are stored.")
    _set_patients(dataset, ids)
    return True


def _set_patients(dataset: Dataset, ids: list[str]) -> None:
    names = (sample.path.name for sample, one in zip(dataset.samples, ids, strict=True) if not one)
    if blank := [name for name in names if name.upper() != "DICOMDIR"]:
        dataset.warn(f"{len(blank):,} files have no patient id, and are not kept with their patient.", blank)
    key = _key()
    # A run's own split.csv holds hashes already.
    hashes = {one: one if key_mark(one) else _hashed(one, key) for one in set(ids) - {""}}
    dataset.samples = [
        replace(sample, group=hashes[one]) if one else sample for sample, one in zip(dataset.samples, ids, strict=True)
    ]
    rows = [(dataset.kept[sample.path], one) for sample, one in zip(dataset.samples, ids, strict=True) if dataset.kept]
    for title in list(rows[0][0]) if rows else ():
        pairs = [(cells[title].casefold(), one.casefold()) for cells, one in rows if cells[title] and one]
        if is_patient_tag(title) or 2 * sum(cell == one for cell, one in pairs) > len(pairs):
            note(f"The kept column {title} holds the patient ids, and is hashed too.")
            for cells, one in rows:
                if cell := cells[title]:
                    cells[title] = hashes[one] if cell.casefold() == one.casefold() else _hashed(cell, key)
        elif 2 * sum(one in cell for cell, one in pairs) > len(pairs):
            dataset.warn(f"The kept column {title} contains the patient ids, and a gallery stores it as it is.")


def known_forms(groups: Iterable[str], known: Iterable[str]) -> dict[str, str]:
    """Those `groups` that are `known` only in their other form, as the id or as its hash → that form.

    0.1.0 stored a column's ids as they were, also for `--group PatientID`.
    """
    known = set(known) - {""}
    new = set(groups) - known - {""}
    forms: dict[str, str] = {}
    if any(map(key_mark, new)):
        forms |= {hashed: one for hashed, one in _by_hash(known).items() if hashed in new}
    if forms:
        note(f"{len(forms):,} patients are known by their own ids here, which stay as they are and are not hashed.")
    if any(map(key_mark, known)):
        forms |= {one: hashed for hashed, one in _by_hash(new).items() if hashed in known}
    return forms


def with_known_groups(samples: Sequence[Sample], known: Iterable[Sample]) -> list[Sample]:
    """So that one patient is not two when freshly read samples are compared with those that a run stored."""
    forms = known_forms((one.group for one in samples), (one.group for one in known))
    return [replace(one, group=forms[one.group]) if one.group in forms else one for one in samples]


def _by_hash(groups: set[str]) -> dict[str, str]:
    """A gallery takes `p1` and `P1` for one group, but a hash differs. The exact spelling counts first."""
    if not (ids := sorted(one for one in groups if not key_mark(one))):
        return {}
    key = _key()
    return {_hashed(spelt(one), key): one for spelt in (str.lower, str.upper, str) for one in ids}


def pseudonym(patient: str) -> str:
    return _hashed(patient, _key())


def key_mark(group: str) -> str | None:
    """What tells the keys of pseudonyms apart. None for any other group."""
    found = _PSEUDONYM.fullmatch(group)
    return found[1] if found else None


def _hashed(patient: str, key: bytes) -> str:
    mark, own = (hmac.digest(key, text.encode(), "sha256").hex() for text in ("", patient))
    return f"patient-{mark[:4]}-{own[:16]}"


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
        raise LookalikeError(f"Cannot use the key {file}: {error.strerror}. Set LOOKALIKE_PATIENT_KEY.") from error
    if not key:
        raise LookalikeError(f"The key {file} is empty. Restore it from a copy, or delete it to get a new one.")
    return key
