"""An SQLite file of cache records.

The file is written once and never changed, so it needs no lock or journal, even on NFS.
"""

import errno
import os
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

# Two tables, so that listing the labels reads none of the contents.
_TABLES = """
    PRAGMA page_size = 16384; PRAGMA journal_mode = OFF; BEGIN;
    CREATE TABLE labels (key BLOB, digest TEXT, source BLOB); CREATE TABLE contents (content BLOB);
"""


class Label(NamedTuple):
    """The key of a cache record, and the identity of the image that the record was made from."""

    key: bytes
    digest: str
    """The digest of the image that the record was made from."""
    source: bytes = b""
    """A hash of the image's path if the record's key depends on that path, and otherwise empty."""


ERASED = Label(b"", "")
"""The placeholder label of an erased record, which lets the other records keep their numbers."""


class RecordFile:
    """Reads a file of cache records, which are numbered from 1. A damaged file raises `sqlite3.Error`."""

    def __init__(self, path: Path) -> None:
        self._database = _connect(path, "immutable=1&mode=ro")
        self.close = self._database.close

    def labels(self) -> list[Label]:
        return list(map(Label._make, self._database.execute("SELECT * FROM labels ORDER BY rowid")))

    def read(self, number: int, limit: int | None = None) -> bytes:
        """Return the content of the record with this number, or only its first `limit` bytes."""
        # Avoid `blobopen` here, since Python keeps a reference to every opened blob, and these would pile up in a long
        # training.
        if limit is None:
            row = self._database.execute("SELECT content FROM contents WHERE rowid = ?", (number,)).fetchone()
            if row is None:
                raise sqlite3.DataError("an image has just been withdrawn from it")
            return row[0]
        with self._database.blobopen("contents", "content", number, readonly=True) as blob:
            return blob.read(limit)


@contextmanager
def writing_records(path: Path) -> Iterator[Callable[[Label, bytes], None]]:
    def add(label: Label, content: bytes) -> None:
        number = database.execute("INSERT INTO labels VALUES (?, ?, ?)", label).lastrowid
        if label != ERASED:
            database.execute("INSERT INTO contents (rowid, content) VALUES (?, ?)", (number, content))

    try:
        with closing(_connect(path, "nolock=1")) as database:
            database.executescript(_TABLES)
            yield add
            database.commit()
    except sqlite3.OperationalError as error:
        raise OSError(errno.ENOSPC if error.sqlite_errorname == "SQLITE_FULL" else errno.EIO, str(error)) from error


def _connect(path: Path, options: str) -> sqlite3.Connection:
    database = sqlite3.connect(f"file:{quote(os.fsencode(path), '')}?{options}", uri=True, check_same_thread=False)
    try:
        # Keep SQLite's page cache tiny, since hundreds of files may be open and the system already caches their pages.
        database.execute("PRAGMA cache_size = 4")
    except sqlite3.Error:
        database.close()
        raise
    return database
