"""The cache folder: its files, who is using them, and which go when it is full.

A command takes a lease, and lists in it each file that it opens. A file that no living lease lists may go.
The lease also lists the images whose records the command uses, since only those cannot be forgotten meanwhile.
"""

import gc
import hashlib
import json
import os
import re
import shutil
import sqlite3
import time
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from platformdirs import user_cache_path

from lookalike.errors import LookalikeError
from lookalike.storage.atomic import atomic_path, make_private
from lookalike.storage.record_file import ERASED, Label, RecordFile, writing_records

# Part of every name: raise it when the same inputs would give other records.
_CACHE_VERSION = 1
_SPARE_BYTES, _DEFAULT_GIGABYTES = 500_000_000, 50
# The folder may be one of the user's, so no other name is ever deleted. The second kind is a killed command's.
_ENTRY = re.compile(
    r"(images|survey|features|embeddings|inspection|gallery)-[0-9a-f]{32}(\.html|-findings\.csv|-[0-9a-f]{24}\.sqlite)?"
    r"|\.[0-9a-f]{12}\.partial(\.html|\.csv|\.sqlite)?"
)
_RECORDS, KEY_BYTES = ".sqlite", 16
LABEL_EDITS = "label-edits.jsonl"
_GALLERY = "gallery"
"""The one kind of entry that is a folder."""
_LEASES = ".leases"
# Beside the entries, a cache folder holds its leases and the images of `demo`.
_OTHER_OWN_NAMES = re.compile(r"\.leases|demo-[0-9a-f]{32}")


@dataclass(frozen=True)
class Entry:
    path: Path
    kind: str
    size: int
    used: int
    """When it was last opened, in nanoseconds."""

    @property
    def holds_labels(self) -> bool:
        """Release 0.2.0 let users label a gallery in the cache. Such a gallery is never deleted."""
        return self.kind == _GALLERY and any(self.path.rglob(LABEL_EDITS))


def key_of(*facts: object) -> bytes:
    return hashlib.sha256(repr(facts).encode()).digest()[:KEY_BYTES]


def source_of(path: Path) -> bytes:
    """What a record keeps of its image's path, so that `forget` finds it."""
    return key_of(os.path.normpath(path.absolute()))


def cache_holding(path: Path) -> Path | None:
    """The cache folder in which this path lies, whichever command uses it and whatever links lead there."""
    usual = {Path(os.path.realpath(folder)) for folder in (_default_folder(), user_cache_path("lookalike"))}
    parents = Path(os.path.realpath(path)).parents
    return next((folder for folder in parents if folder in usual or os.path.isdir(folder / _LEASES)), None)  # noqa: PTH112


class Cache:
    def __init__(self, folder: str | Path | None = None) -> None:
        self.folder = Path(folder).expanduser() if folder else _default_folder()
        self.limit, self._leases = _limit(), self.folder / _LEASES
        try:
            self.folder.mkdir(parents=True, exist_ok=True, mode=0o700)
            self._leases.mkdir(exist_ok=True, mode=0o700)
            self._keep_private()
        except OSError as error:
            raise LookalikeError(f"Cannot use the cache {self.folder}: {error.strerror}. Set --cache-dir.") from error

    def __getstate__(self) -> dict[str, Any]:
        """Another process takes a lease of its own."""
        return {name: value for name, value in vars(self).items() if name != "_lease"}

    def path(self, kind: str, *inputs: object) -> Path:
        key = hashlib.sha256(json.dumps([_CACHE_VERSION, *inputs], sort_keys=True).encode()).hexdigest()
        return self.folder / f"{kind}-{key[:32]}"

    def has(self, path: Path, used: Iterable[Label] = ()) -> bool:
        """If it does, the file stays for as long as this object lives, and so do its records that are `used`."""
        lease = Path(self._lease.lock_file)
        with self._turn():
            with lease.with_suffix(".held").open("a", encoding="utf-8") as names:
                print(path.name, file=names)
            with lease.with_suffix(".images").open("a", encoding="utf-8") as images:
                images.writelines(set(map(_image_line, used)))
            try:
                os.utime(path)
            except FileNotFoundError:
                return False
            except PermissionError as error:
                raise LookalikeError(f"The cache {self.folder} is another user's. Set --cache-dir.") from error
        return True

    def record_files(self, stem: Path, known: Collection[str]) -> list[str]:
        """The names of the others that `writing` has made for this `path`, oldest first."""
        start, names = f"{stem.name}-", os.listdir(self.folder)  # noqa: PTH208 (paths take ten times as long)
        return sorted(name for name in names if name.startswith(start) and name not in known and _ENTRY.fullmatch(name))

    def writers_turn(self, stem: Path, key: bytes) -> FileLock:
        return FileLock(self._leases / f"{stem.name.partition('-')[0]}-{key[:1].hex()}")

    @contextmanager
    def writing(self, stem: Path) -> Iterator[Callable[[Label, bytes], None]]:
        """A new file of records, which stays for as long as this object lives."""
        path = stem.with_name(f"{stem.name}-{time.time_ns():016x}{uuid.uuid4().hex[:8]}{_RECORDS}")
        with atomic_path(path) as temporary:
            self.has(path)
            self.has(temporary)
            images = Path(self._lease.lock_file).with_suffix(".images")
            with writing_records(temporary) as write, images.open("a", encoding="utf-8", buffering=1) as used:

                def add(label: Label, content: bytes) -> None:
                    used.write(_image_line(label))
                    write(label, content)

                yield add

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

    def forget(self, digests: Collection[str], paths: Collection[Path]) -> None:
        """Delete all that was made of these images, and of any other content that these paths have had.

        Files that cannot be searched go whole: pages, unfinished and damaged files, and those of version 0.1.
        The galleries of `serve DATA` are runs of their own, and stay.
        If a running command uses one of these very images, this refuses and deletes nothing. Other commands go on.
        """
        if not digests and not paths:
            return
        gc.collect()  # An object of this process that is no longer used must not count as a running command.
        with self._turn():
            entries, sources, contents = (
                [one for one in self.entries() if one.kind != _GALLERY],
                set(map(source_of, paths)),
                set(digests),
            )
            for entry in (one for one in entries if one.kind in ("images", "survey")):
                contents.update(label.digest for label in _labels(entry) if label.source in sources)
            contents.discard("")  # The digest of every unreadable file.

            def goes(label: Label) -> bool:
                return label.digest in contents or label.source in sources

            if self._is_in_use(contents | {source.hex() for source in sources}):
                raise LookalikeError(
                    f"A running command is using these images in the cache {self.folder}. "
                    "Wait for it to end, or stop it, and repeat this one."
                )
            unused = set(self._unused(entries))
            affected = [
                one for one in entries if (any(map(goes, labels)) if (labels := _labels(one)) else one in unused)
            ]
            # The records that lead from a path to its digests go last, so that a killed call can be repeated.
            for entry in sorted(affected, key=lambda one: (one.kind != "unfinished", one.kind in ("images", "survey"))):
                if not _replaced_without(entry, goes):
                    _deleted(entry)

    def entries(self) -> list[Entry]:
        """Oldest first."""
        found = []
        for path in self.folder.iterdir():
            with suppress(FileNotFoundError):
                if (name := _ENTRY.fullmatch(path.name)) and path.is_dir() == (name[1] == _GALLERY):
                    size = sum(file.stat().st_size for file in (path.rglob("*") if path.is_dir() else [path]))
                    found.append(Entry(path, name[1] or "unfinished", size, path.stat().st_mtime_ns))
        return sorted(found, key=lambda entry: entry.used)

    def _keep_private(self) -> None:
        """It holds copies of the images. In a folder that also holds a user's files, only our own are changed."""
        if self.folder.stat().st_mode & 0o077:
            paths = list(self.folder.iterdir())
            own = [path for path in paths if _ENTRY.fullmatch(path.name) or _OTHER_OWN_NAMES.fullmatch(path.name)]
            for path in [self.folder] if len(own) == len(paths) else own:
                with suppress(FileNotFoundError):
                    make_private(path)

    def _turn(self) -> FileLock:
        return FileLock(self._leases / "turn")

    @cached_property
    def _lease(self) -> FileLock:
        """The lock ends with this object or its process, however that dies."""
        with self._turn():
            lease = FileLock(self._leases / f"{uuid.uuid4().hex}.lease", thread_local=False)
            lease.acquire()
            for suffix in (".held", ".images", ".since"):
                Path(lease.lock_file).with_suffix(suffix).touch()
        return lease

    def _living_leases(self) -> list[Path]:
        """The `.since` file of each. The files of the others are deleted."""
        living = []
        for since in self._leases.glob("*.since"):
            try:
                FileLock(since.with_suffix(".lease"), timeout=0).acquire().lock.release()
            except Timeout:
                living.append(since)
            else:
                for suffix in (".lease", ".held", ".images", ".since"):
                    since.with_suffix(suffix).unlink(missing_ok=True)
        return living

    def _is_in_use(self, marks: set[str]) -> bool:
        """Whether a running command uses an image with one of these digests or sources."""
        for since in self._living_leases():
            with suppress(FileNotFoundError), since.with_suffix(".images").open(encoding="utf-8") as lines:
                if any(not marks.isdisjoint(line.split()) for line in lines):
                    return True
        return False

    def _unused(self, entries: list[Entry]) -> list[Entry]:
        """Those that may be deleted."""
        leases = self._living_leases()
        oldest = min((since.stat().st_mtime_ns for since in leases), default=float("inf"))
        held = {name for since in leases for name in since.with_suffix(".held").read_text(encoding="utf-8").split()}
        # No lease lists an unfinished page, or one of 0.1's. It is dead if it was last written before they all began.
        return [
            one
            for one in entries
            if one.path.name not in held
            and (one.kind != "unfinished" or one.path.suffix == _RECORDS or one.used < oldest)
            and not one.holds_labels
        ]


def _default_folder() -> Path:
    return Path(os.environ.get("LOOKALIKE_CACHE") or user_cache_path("lookalike")).expanduser()


def _image_line(label: Label) -> str:
    return f"{label.digest} {label.source.hex()}\n"


def _labels(entry: Entry) -> list[Label]:
    """Empty if the file cannot be searched."""
    if entry.kind != "unfinished" and entry.path.suffix == _RECORDS:
        with suppress(sqlite3.Error), closing(RecordFile(entry.path)) as file:
            return file.labels()
    return []


def _replaced_without(entry: Entry, goes: Callable[[Label], bool]) -> bool:
    """Replace the file by a fresh one, since SQLite leaves traces of deleted rows. False if nothing of it can stay.

    The file keeps its name and the other records keep their numbers, so a command that reads them goes on.
    """
    labels = [ERASED if goes(label) else label for label in _labels(entry)]
    if all(label == ERASED for label in labels):
        return False
    try:
        with atomic_path(entry.path) as temporary:
            with closing(RecordFile(entry.path)) as file, writing_records(temporary) as add:
                for number, label in enumerate(labels, 1):
                    add(label, b"" if label == ERASED else file.read(number))
            os.utime(temporary, ns=(entry.used, entry.used))
    except sqlite3.DatabaseError:
        return False
    return True


def _deleted(entry: Entry) -> int:
    try:
        shutil.rmtree(entry.path) if entry.kind == _GALLERY else entry.path.unlink(missing_ok=True)
    except OSError as error:
        raise LookalikeError(f"Cannot delete {entry.path}: {error.strerror}. Delete it yourself.") from error
    return entry.size


def _limit() -> int:
    text = os.environ.get("LOOKALIKE_CACHE_GB") or str(_DEFAULT_GIGABYTES)
    if not re.fullmatch(r"\d+(\.\d+)?", text):
        raise LookalikeError(f"LOOKALIKE_CACHE_GB is {text!r}. Set it to a number of gigabytes, such as 20.")
    return round(float(text) * 1e9)
