"""Looking up cache records by key.

A record is read from whichever file holds it, and only missing records are written.
"""

import os
import sqlite3
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cache as once
from pathlib import Path

import numpy as np

from lookalike.errors import LookalikeError
from lookalike.storage.cache import KEY_BYTES, Cache
from lookalike.storage.record_file import Label, RecordFile

Add = Callable[[int, bytes, str, bytes], None]
"""A function that stores one record, given its row, its content, the image's digest and the hash of the image's path.
"""

_KEY = np.dtype(f"S{KEY_BYTES}")
# Use only a part of the limit on open files, since several sets of records are read at once and the process opens other
# files too.
_MOST_OPEN_FILES = int(np.clip(os.sysconf("SC_OPEN_MAX") // 8, 16, 512)) if hasattr(os, "sysconf") else 512


class Records:
    """The cache records for a list of keys, addressed by row, which is a key's position in that list.

    The files that hold the records are protected from deletion for as long as this object lives.
    """

    def __init__(self, cache: Cache, kind: str, settings: object, keys: Iterable[bytes]) -> None:
        """Find the records that are already cached for the keys, which come from `key_of`.

        `settings` must hold everything besides the key that affects a record's content.
        """
        self.cache, self._stem = cache, cache.path(kind, settings)
        self._keys, self._first_rows, self._slots = np.unique(
            np.fromiter(keys, _KEY), return_index=True, return_inverse=True
        )
        # For each distinct key, the position of its file in `_paths` and its record number in that file. The record
        # number is 0 while the record is missing.
        self._places = np.zeros((len(self._keys), 2), np.int32)
        self._paths: list[Path] = []
        self._seen: set[str] = set()
        self._open: dict[int, RecordFile] = {}
        weakref.finalize(self, _close, self._open)
        self.look_again()

    def missing(self) -> np.ndarray:
        """Return the rows whose records are not in the cache yet."""
        return np.flatnonzero(self._places[self._slots, 1] == 0)

    def lacks(self, row: int) -> bool:
        return not self._places[self._slots[row], 1]

    def read(self, row: int, limit: int | None = None) -> bytes:
        file, number = self._places[self._slots[row]].tolist()
        try:
            if file in self._open:
                # On a network disk, an open file goes stale when `Cache.forget` replaces it.
                with suppress(sqlite3.Error):
                    return self._open[file].read(number, limit)
                self._open.pop(file).close()
            if len(self._open) >= _MOST_OPEN_FILES:
                self._open.popitem()[1].close()
            self._open[file] = RecordFile(self._paths[file])
            return self._open[file].read(number, limit)
        except sqlite3.Error as error:
            raise LookalikeError(
                f"Cannot read the cache file {self._paths[file]}: {error}. Delete it, and it will be rebuilt."
            ) from error

    def look_again(self) -> None:
        """Search the cache files that have appeared since the last call for the missing records.

        If a key has several records the oldest is used, so that a resumed training reads the same data as before.
        """
        for name in self.cache.record_files(self._stem, self._seen) if len(self._keys) else []:
            self._seen.add(name)
            path = self._stem.with_name(name)
            # A deleted or damaged file counts as empty. A damaged file is never marked as used, so the cache eventually
            # evicts it.
            with suppress(sqlite3.Error), closing(RecordFile(path)) as file:
                labels = file.labels()
                keys = np.array([label.key for label in labels], _KEY)
                slots = np.searchsorted(self._keys, keys).clip(max=len(self._keys) - 1)
                wanted = np.flatnonzero((self._keys[slots] == keys) & (self._places[slots, 1] == 0))
                if len(wanted) and self.cache.has(path, (labels[place] for place in wanted.tolist())):
                    self._places[slots[wanted], 0], self._places[slots[wanted], 1] = len(self._paths), wanted + 1
                    self._paths.append(path)

    def gaps(self, size: int) -> list[np.ndarray]:
        """Divide the rows into consecutive blocks of `size`, and return the missing rows of each block that has any."""
        missing = self.missing()
        return np.split(missing, np.flatnonzero(np.diff(missing // size)) + 1) if len(missing) else []

    def fill(self, gaps: Iterable[np.ndarray], make: Callable[[np.ndarray], Iterable[tuple[bytes, str]]]) -> None:
        """Compute and cache the missing records, writing one file for each array of rows in `gaps`.

        `make` takes an array of rows, and yields each row's content and the digest of its image.
        """
        for rows in gaps:
            with self.adding(rows) as add:
                if any(map(self.lacks, rows)):
                    for row, (content, digest) in zip(rows, make(rows), strict=True):
                        add(row, content, digest, b"")

    @contextmanager
    def adding(self, rows: np.ndarray) -> Iterator[Add]:
        """Yield a function that adds the records of these rows to one new cache file.

        Another command that wants to write the same rows waits here, and then finds that they are no longer missing.
        """

        def add(row: int, content: bytes, digest: str, source: bytes) -> None:
            if self.lacks(row) and self._first_rows[self._slots[row]] == row:
                writer()(Label(self._key(row), digest, source), content)

        with self.cache.writers_turn(self._stem, self._key(rows[0])), ExitStack() as stack:
            self.look_again()
            writer = once(lambda: stack.enter_context(self.cache.writing(self._stem)))
            yield add
        self.look_again()

    def _key(self, row: int) -> bytes:
        return self._keys[self._slots[row]].ljust(KEY_BYTES, b"\0")


def _close(files: dict[int, RecordFile]) -> None:
    for file in files.values():
        file.close()
