"""DICOM's patient id as the group, under a keyed hash so that a run never holds the id itself."""

import hmac
import os
import re
import secrets
from dataclasses import replace
from pathlib import Path

from platformdirs import user_config_path

from lookalike.console import note, progress_bar
from lookalike.data.dataset import Dataset
from lookalike.data.images.reader import PICTURE_SUFFIXES
from lookalike.data.tables.cells import column_key
from lookalike.errors import LookalikeError, some_of
from lookalike.storage.atomic import write_text
from lookalike.storage.run_folder import locked

_PSEUDONYM = re.compile(r"patient-([0-9a-f]{4})-[0-9a-f]{16}")


def is_patient_tag(name: str | None) -> bool:
    return column_key(name or "") == "patientid"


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
    names = (sample.path.name for sample, one in zip(dataset.samples, ids, strict=True) if not one)
    if blank := [name for name in names if name.upper() != "DICOMDIR"]:
        dataset.warn(f"{len(blank):,} files have no patient id, and are not kept with their patient: {some_of(blank)}.")
    key = _key()
    dataset.samples = [
        replace(sample, group=_hashed(one, key)) if one else sample
        for sample, one in zip(dataset.samples, ids, strict=True)
    ]
    return True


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
