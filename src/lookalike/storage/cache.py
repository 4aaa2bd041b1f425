"""Files that are computed once, named by a hash of all that went into them.

A command takes a lease, and lists in it each file that it opens. A file that no living lease lists may go.
"""

import hashlib
import json
import math
import os
import re
import shutil
import uuid
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from platformdirs import user_cache_path

from lookalike.errors import LookalikeError
from lookalike.storage.record_file import RecordFile, write_records

# Part of every name: raise it when the same inputs would give other records.
_CACHE_VERSION = 1
_SPARE_BYTES, _DEFAULT_GIGABYTES = 500_000_000, 50
# The folder may be one of the user's, so no other name is ever deleted. The second kind is a killed command's.
_ENTRY = re.compile(r"(images|survey|features|embeddings|inspection)-[0-9a-f]{32}(\.html)?|\.[0-9a-f]{12}\.partial")


@dataclass(frozen=True)
class Entry:
    path: Path
    kind: str
    size: int
    used: int
    """When it was last opened, in nanoseconds."""


class Cache:
    def __init__(self, folder: str | Path | None = None) -> None:
        self.folder = Path(folder or os.environ.get("LOOKALIKE_CACHE") or user_cache_path("lookalike")).expanduser()
        self.limit, self._leases = _limit(), self.folder / ".leases"
        try:
            # Private, since it holds copies of the images.
            self.folder.mkdir(parents=True, exist_ok=True, mode=0o700)
            self._leases.mkdir(exist_ok=True)
        except OSError as error:
            raise LookalikeError(f"Cannot use the cache {self.folder}: {error.strerror}. Set --cache-dir.") from error

    def __getstate__(self) -> dict[str, Any]:
        """Another process takes a lease of its own."""
        return {name: value for name, value in vars(self).items() if name != "_lease"}

    def path(self, kind: str, *inputs: object) -> Path:
        key = hashlib.sha256(json.dumps([_CACHE_VERSION, *inputs], sort_keys=True).encode()).hexdigest()
        return self.folder / f"{kind}-{key[:32]}"

    def has(self, path: Path) -> bool:
        """If it does, the file stays for as long as this object lives."""
        held = Path(self._lease.lock_file).with_suffix(".held")
        with self._turn():
            with held.open("a", encoding="utf-8") as names:
                print(path.name, file=names)
            try:
                os.utime(path)
            except FileNotFoundError:
                return False
            except PermissionError as error:
                raise LookalikeError(f"The cache {self.folder} is another user's. Set --cache-dir.") from error
        return True

    def fill(self, path: Path, records: Iterable[bytes]) -> RecordFile:
        """Open `path`. Only if it is missing is `records` consumed, so pass a generator."""
        if not self.has(path):
            # Others that want the same file wait for it, and do not each write a copy.
            with FileLock(self._leases / path.name[:-30]):
                if not path.exists():
                    write_records(path, records)
            self.make_room(0)
        return RecordFile(path, self._lease)

    def make_room(self, needed: float) -> bool:
        """Whether that many more bytes fit the limit and the disk, after deleting what has lain unused longest."""
        with self._turn():
            entries = self.entries()
            spare = min(
                self.limit - sum(one.size for one in entries), shutil.disk_usage(self.folder).free - _SPARE_BYTES
            )
            unused = self._unused(entries)
            if needed and spare + sum(one.size for one in unused) < needed:
                return False
            while spare < needed and unused:
                spare += _deleted(unused.pop(0))
        return spare >= needed

    def clear(self) -> int:
        """Returns the bytes that it freed."""
        with self._turn():
            return sum(map(_deleted, self._unused(self.entries())))

    def entries(self) -> list[Entry]:
        """Oldest first."""
        found = []
        for path in self.folder.iterdir():
            with suppress(FileNotFoundError):
                if (name := _ENTRY.fullmatch(path.name)) and path.is_file():
                    status = path.stat()
                    found.append(Entry(path, name[1] or "unfinished", status.st_size, status.st_mtime_ns))
        return sorted(found, key=lambda entry: entry.used)

    def _turn(self) -> FileLock:
        return FileLock(self._leases / "turn")

    @cached_property
    def _lease(self) -> FileLock:
        """The lock ends with this object or its process, however that dies."""
        with self._turn():
            lease = FileLock(self._leases / f"{uuid.uuid4().hex}.lease", thread_local=False)
            lease.acquire()
            for suffix in (".held", ".since"):
                Path(lease.lock_file).with_suffix(suffix).touch()
        return lease

    def _unused(self, entries: list[Entry]) -> list[Entry]:
        oldest, held = math.inf, set()
        for since in self._leases.glob("*.since"):
            try:
                FileLock(since.with_suffix(".lease"), timeout=0).acquire().lock.release()
            except Timeout:
                oldest = min(oldest, since.stat().st_mtime_ns)
                held.update(since.with_suffix(".held").read_text(encoding="utf-8").split())
            else:
                for suffix in (".lease", ".held", ".since"):
                    since.with_suffix(suffix).unlink(missing_ok=True)
        # An unfinished file has no name yet. It is dead if it was last written before every living lease began.
        return [
            one for one in entries if (one.used < oldest if one.kind == "unfinished" else one.path.name not in held)
        ]


def _deleted(entry: Entry) -> int:
    entry.path.unlink(missing_ok=True)
    return entry.size


def _limit() -> int:
    text = os.environ.get("LOOKALIKE_CACHE_GB") or str(_DEFAULT_GIGABYTES)
    if not re.fullmatch(r"\d+(\.\d+)?", text):
        raise LookalikeError(f"LOOKALIKE_CACHE_GB is {text!r}. Set it to a number of gigabytes, such as 20.")
    return round(float(text) * 1e9)
