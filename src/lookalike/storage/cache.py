"""The cache folder: its files, which commands are using them, and which files are deleted when it is full.

Each command takes a lease, which is a file lock with a list of the cache files that the command has opened. A file may
be deleted if no running command's lease lists it. A lease also lists the images whose records the command uses, and
those images cannot be erased from the cache until the command ends.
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

# This version is hashed into every cache file's name. Raise it when the same inputs would give different records.
_CACHE_VERSION = 1
_SPARE_BYTES, _DEFAULT_GIGABYTES = 500_000_000, 50
# The names of cache entries. The folder may also hold a user's files, so nothing with another name is ever deleted. The
# second alternative matches the temporary files that a killed command leaves.
_ENTRY = re.compile(
    r"(images|survey|features|embeddings|inspection|gallery)-[0-9a-f]{32}(\.html|-findings\.csv|-[0-9a-f]{24}\.sqlite)?"
    r"|\.[0-9a-f]{12}\.partial(\.html|\.csv|\.sqlite)?"
)
_RECORDS, KEY_BYTES = ".sqlite", 16
LABEL_EDITS, MASK_EDITS = "label-edits.jsonl", "mask-edits.jsonl"
_GALLERY = "gallery"
"""The kind of entry that holds a gallery of `serve DATA`. It is the only kind that is a folder and not a file."""
_LEASES = ".leases"
# Beside the entries, a cache folder holds its leases and the images of `demo`.
_OTHER_OWN_NAMES = re.compile(r"\.leases|demo-[0-9a-f]{32}")


@dataclass(frozen=True)
class Entry:
    """A file or a gallery folder in the cache."""

    path: Path
    kind: str
    size: int
    used: int
    """The time at which the entry was last opened, in nanoseconds since the epoch."""

    @property
    def holds_labels(self) -> bool:
        """Whether this entry is a gallery with label edits, as release 0.2.0 allowed.

        Such an entry is never deleted.
        """
        return self.kind == _GALLERY and any(self.path.rglob(LABEL_EDITS))


def key_of(*values: object) -> bytes:
    """Return the key of a cache record, which is a hash of the given values."""
    return hashlib.sha256(repr(values).encode()).digest()[:KEY_BYTES]


def source_of(path: Path) -> bytes:
    """Return the hash of an image's path that a cache record stores, so that `Cache.forget` can find it by path."""
    return key_of(os.path.normpath(path.absolute()))


def cache_holding(path: Path) -> Path | None:
    """Return the cache folder that contains this path, or None if there is none.

    Symbolic links are resolved, and any folder that a command has used as a cache counts, not only the default folder.
    """
    usual = {Path(os.path.realpath(folder)) for folder in (_default_folder(), user_cache_path("lookalike"))}
    parents = Path(os.path.realpath(path)).parents
    return next((folder for folder in parents if folder in usual or os.path.isdir(folder / _LEASES)), None)  # noqa: PTH112


class Cache:
    """A cache folder of limited size, which several commands can use at the same time."""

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
        """Leave the lease out when the cache is pickled, so that another process takes a separate lease."""
        return {name: value for name, value in vars(self).items() if name != "_lease"}

    def path(self, kind: str, *inputs: object) -> Path:
        key = hashlib.sha256(json.dumps([_CACHE_VERSION, *inputs], sort_keys=True).encode()).hexdigest()
        return self.folder / f"{kind}-{key[:32]}"

    def has(self, path: Path, used: Iterable[Label] = ()) -> bool:
        """Return whether the cache file exists, and protect it from deletion for as long as this object lives.

        The images of the records in `used` are likewise protected from `forget`.
        """
        lease = Path(self._lease.lock_file)
        with self._folder_lock():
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
        """Return the names of the record files that `writing` made for this `stem`, oldest first, except the `known`
        names.
        """
        start, names = f"{stem.name}-", os.listdir(self.folder)  # noqa: PTH208 (paths take ten times as long)
        return sorted(name for name in names if name.startswith(start) and name not in known and _ENTRY.fullmatch(name))

    def writers_turn(self, stem: Path, key: bytes) -> FileLock:
        """Return the lock that makes commands take turns when they would write the same records."""
        return FileLock(self._leases / f"{stem.name.partition('-')[0]}-{key[:1].hex()}")

    @contextmanager
    def writing(self, stem: Path) -> Iterator[Callable[[Label, bytes], None]]:
        """Create a file of records, and yield a function that adds one record to it.

        The file is protected from deletion for as long as this object lives.
        """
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
        """Delete the least recently used entries until `needed` more bytes fit both the cache's limit and the disk.

        Returns whether the bytes fit. If they cannot be made to fit, nothing is deleted.
        """
        with self._folder_lock():
            entries = self.entries()
            spare = min(
                self.limit - sum(entry.size for entry in entries), shutil.disk_usage(self.folder).free - _SPARE_BYTES
            )
            unused = self._unused(entries)
            if needed and spare + sum(entry.size for entry in unused) < needed:
                return False
            while spare < needed and unused:
                spare += _delete(unused.pop(0))
        return spare >= needed

    def clear(self) -> int:
        """Delete every entry that no running command is using, and return the number of bytes freed."""
        with self._folder_lock():
            return sum(map(_delete, self._unused(self.entries())))

    def forget(self, digests: Collection[str], paths: Collection[Path]) -> None:
        """Erase all cached data that was made from images with these digests, or from any content that these paths have
        had.

        Files that cannot be searched by image are deleted whole: HTML pages, unfinished or damaged files, and the files
        of release 0.1. The galleries of `serve DATA` are separate runs, and are kept. If a running command is using one
        of these images, this raises an error and deletes nothing. Commands that use other images are not disturbed.
        """
        if not digests and not paths:
            return
        gc.collect()  # An object of this process that is no longer used must not count as a running command.
        with self._folder_lock():
            entries = [entry for entry in self.entries() if entry.kind != _GALLERY]
            sources, contents = set(map(source_of, paths)), set(digests)
            for entry in entries:
                if entry.kind in ("images", "survey"):
                    contents.update(label.digest for label in _labels(entry) if label.source in sources)
            # Every unreadable file has the empty digest, so it identifies no image.
            contents.discard("")

            def is_erased(label: Label) -> bool:
                return label.digest in contents or label.source in sources

            if self._is_in_use(contents | {source.hex() for source in sources}):
                raise LookalikeError(
                    f"A running command is using these images in the cache {self.folder}. "
                    "Wait for that command to end or stop it, and then try again."
                )
            unused = set(self._unused(entries))
            affected = [
                entry
                for entry in entries
                if (any(map(is_erased, labels)) if (labels := _labels(entry)) else entry in unused)
            ]
            # The records that lead from a path to its digests go last, so that a killed call can be repeated.
            for entry in sorted(
                affected, key=lambda entry: (entry.kind != "unfinished", entry.kind in ("images", "survey"))
            ):
                if not _rewrite_without(entry, is_erased):
                    _delete(entry)

    def entries(self) -> list[Entry]:
        """Return the cache's entries, the least recently used first."""
        entries = []
        for path in self.folder.iterdir():
            with suppress(FileNotFoundError):
                if (name := _ENTRY.fullmatch(path.name)) and path.is_dir() == (name[1] == _GALLERY):
                    size = sum(file.stat().st_size for file in (path.rglob("*") if path.is_dir() else [path]))
                    entries.append(Entry(path, name[1] or "unfinished", size, path.stat().st_mtime_ns))
        return sorted(entries, key=lambda entry: entry.used)

    def _keep_private(self) -> None:
        """Close the cache folder to other users, since it holds copies of the images.

        If the folder also holds a user's files, only the cache's entries are made private.
        """
        if self.folder.stat().st_mode & 0o077:
            paths = list(self.folder.iterdir())
            cache_paths = [
                path for path in paths if _ENTRY.fullmatch(path.name) or _OTHER_OWN_NAMES.fullmatch(path.name)
            ]
            for path in [self.folder] if len(cache_paths) == len(paths) else cache_paths:
                with suppress(FileNotFoundError):
                    make_private(path)

    def _folder_lock(self) -> FileLock:
        return FileLock(self._leases / "turn")

    @cached_property
    def _lease(self) -> FileLock:
        """This object's lease: a file lock that is released when the object is collected or its process ends in any
        way.
        """
        with self._folder_lock():
            lease = FileLock(self._leases / f"{uuid.uuid4().hex}.lease", thread_local=False)
            lease.acquire()
            for suffix in (".held", ".images", ".since"):
                Path(lease.lock_file).with_suffix(suffix).touch()
        return lease

    def _living_leases(self) -> list[Path]:
        """Return the `.since` file of each running command's lease, and delete the files of expired leases."""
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

    def _is_in_use(self, hashes: set[str]) -> bool:
        """Return whether a running command is using an image with one of these digests or path hashes."""
        for since in self._living_leases():
            with suppress(FileNotFoundError), since.with_suffix(".images").open(encoding="utf-8") as lines:
                if any(not hashes.isdisjoint(line.split()) for line in lines):
                    return True
        return False

    def _unused(self, entries: list[Entry]) -> list[Entry]:
        """Return the entries that may be deleted, because no running command uses them and they hold no label edits."""
        leases = self._living_leases()
        oldest = min((since.stat().st_mtime_ns for since in leases), default=float("inf"))
        held = {name for since in leases for name in since.with_suffix(".held").read_text(encoding="utf-8").split()}
        # No lease lists an unfinished HTML page, or an unfinished file of release 0.1. Such a file is abandoned if it
        # was last written before every running command began.
        return [
            entry
            for entry in entries
            if entry.path.name not in held
            and (entry.kind != "unfinished" or entry.path.suffix == _RECORDS or entry.used < oldest)
            and not entry.holds_labels
        ]


def _default_folder() -> Path:
    return Path(os.environ.get("LOOKALIKE_CACHE") or user_cache_path("lookalike")).expanduser()


def _image_line(label: Label) -> str:
    return f"{label.digest} {label.source.hex()}\n"


def _labels(entry: Entry) -> list[Label]:
    """Return the labels that say which image each record of the entry came from.

    The list is empty if the entry is not a readable file of records.
    """
    if entry.kind != "unfinished" and entry.path.suffix == _RECORDS:
        with suppress(sqlite3.Error), closing(RecordFile(entry.path)) as file:
            return file.labels()
    return []


def _rewrite_without(entry: Entry, is_erased: Callable[[Label], bool]) -> bool:
    """Rewrite a file of records without those for which `is_erased` is true, and return whether that succeeded.

    The result is False if no record would remain or the file is damaged, and the caller then deletes it. A fresh file
    is written because SQLite leaves traces of deleted rows. The file keeps its name and the other records keep their
    numbers, so a command that is reading them can go on.
    """
    labels = [ERASED if is_erased(label) else label for label in _labels(entry)]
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


def _delete(entry: Entry) -> int:
    """Delete the entry, and return its size in bytes."""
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
