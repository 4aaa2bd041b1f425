"""The log of the labels that users have edited, with one line of JSON appended for each edit and each undo.

The log identifies an image by its digest. It therefore holds no file names, and an edit follows a file that is moved.
"""

import json
import os
import threading
import uuid
from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock

from lookalike.errors import LookalikeError, Message
from lookalike.storage.atomic import make_private, write_bytes
from lookalike.storage.cache import LABEL_EDITS, cache_holding
from lookalike.storage.versions import FORMAT_VERSIONS, check_version


@dataclass(frozen=True)
class Edit:
    """One labelling action of a user, which may cover many images."""

    number: int
    time: str
    pictures: dict[str, list[str]]
    """For each label that this edit assigned, the digests of the images that received it."""

    @property
    def labels(self) -> list[str]:
        return list(self.pictures)

    @property
    def count(self) -> int:
        return sum(map(len, self.pictures.values()))

    def by_digest(self) -> dict[str, str]:
        return {digest: label for label, digests in self.pictures.items() for digest in digests}


def refuse_labels_in_cache(file: Path) -> None:
    """Raise an error if the file lies inside a cache folder, where lookalike or the user may delete it at any time."""
    if cache := cache_holding(file):
        raise LookalikeError(
            Message(
                "Labels cannot be kept in a cache folder, where they could be deleted. Move the run out of it, or "
                "write it elsewhere with -o. If the folder is no longer a cache, delete `.leases` in it.",
                [cache],
            )
        )


class LabelLog:
    """Reads and appends to one run's log of label edits.

    Writers use a separate lock for the log, since `index` may hold the run's lock for hours. Readers need no lock.
    """

    _FILE, _KIND, _NOUN = LABEL_EDITS, "label edits", "labels"

    def __init__(self, run: Path) -> None:
        self._file, self._threads = run / self._FILE, threading.RLock()
        self._labels: dict[str, str] | None = None
        self._start_over(b"")

    def state(self) -> tuple[bytes, int]:
        """Return a cache key that changes with every write to the log."""
        with self._threads:
            self._catch_up()
            return self._header, self._read_to

    def labels(self) -> Mapping[str, str]:
        """Return the current label of each edited image, by the image's digest."""
        with self._threads:
            self._catch_up()
            if self._labels is None:
                self._labels = {
                    key: label for edit in self._standing.values() for key, label in edit.by_digest().items()
                }
            return self._labels

    def edits(self) -> list[Edit]:
        """Return the edits that have not been undone, the oldest first."""
        with self._threads:
            self._catch_up()
            return list(self._standing.values())

    def add(self, labels: Callable[[], Mapping[str, str]]) -> Edit:
        """Append an edit that assigns the labels which `labels()` returns by digest, and return that edit.

        `labels` is called under the log's lock, so no other edit can come between what it reads and what is written.
        """
        refuse_labels_in_cache(self._file)
        with self._writing():
            pictures: dict[str, list[str]] = {}
            for digest, label in labels().items():
                pictures.setdefault(label, []).append(digest)
            edit = Edit(self._last + 1, _now(), pictures)
            self._append(vars(edit))
            return edit

    def undo(self, number: int | None = None) -> Edit:
        """Undo the edit with this number, or the latest edit by default, and return the edit that was undone."""
        with self._writing():
            edit = self._standing.get(max(self._standing, default=0) if number is None else number)
            if edit is None:
                raise LookalikeError(Message("There is no such edit to undo. It may have been undone already."))
            digests = edit.by_digest().keys()
            if any(
                digests & later.by_digest().keys() for later in self._standing.values() if later.number > edit.number
            ):
                raise LookalikeError(Message("A later edit has changed some of these cases again. Undo that first."))
            self._append({"undo": edit.number, "time": _now()})
            return edit

    def forget(self, digests: Set[str]) -> None:
        """Rewrite the log without the images that have these digests, and without the edits that were undone.

        The numbers of the dropped edits are never used again.
        """
        if not self._file.exists():
            return
        with self._writing():
            lines = [_new_header(self._KIND, self._last)]
            for edit in self._standing.values():
                kept = {
                    label: [digest for digest in labelled if self._case_of(digest) not in digests]
                    for label, labelled in edit.pictures.items()
                }
                if kept := {label: labelled for label, labelled in kept.items() if labelled}:
                    lines.append(_line(vars(edit) | {"pictures": kept}))
            write_bytes(self._file, b"".join(lines))

    def _case_of(self, key: str) -> str:
        """Return the digest of the case that a key of the log belongs to."""
        return key

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            with FileLock(self._file.with_name(f".{self._file.stem}.lock")), self._threads:
                self._catch_up()
                make_private(self._file.parent)
                yield
        except OSError as error:
            raise LookalikeError(Message(f"Cannot save the {self._NOUN}: {error.strerror}.", [self._file])) from error

    def _append(self, record: dict[str, Any]) -> None:
        if not self._header:
            write_bytes(self._file, _new_header(self._KIND, 0))
            self._catch_up()
        with self._file.open("r+b") as file:
            # Any bytes after the last whole line come from a killed write, which was never reported as saved.
            file.seek(self._read_to)
            file.truncate()
            file.write(_line(record))
            file.flush()
            os.fsync(file.fileno())

    def _start_over(self, header: bytes) -> None:
        self._header, self._read_to, self._last = header, len(header), 0
        self._standing: dict[int, Edit] = {}
        self._labels = None

    def _catch_up(self) -> None:
        """Read the lines that were appended since the last call, or the whole log if a new header shows it was
        rewritten.
        """
        try:
            with self._file.open("rb") as file:
                self._read(file)
        except FileNotFoundError:
            self._start_over(b"")
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            advice = f"Restore it, or repair the line that starts at byte {self._read_to}."
            self._start_over(b"")
            raise LookalikeError(Message(f"The log of {self._NOUN} is damaged. {advice}", [self._file])) from error

    def _read(self, file: BinaryIO) -> None:
        if (header := file.readline()) != self._header or os.fstat(file.fileno()).st_size < self._read_to:
            self._start_over(b"")
            fields = json.loads(header)
            check_version(self._KIND, fields["format_version"], self._file)
            self._start_over(header)
            self._last = int(fields["last"])
        file.seek(self._read_to)
        # Read everything in one call, since a writer may replace the bytes of a killed write between two calls.
        for line in file.read().split(b"\n")[:-1]:
            if "undo" in (record := json.loads(line)):
                del self._standing[record["undo"]]
            else:
                edit = Edit(**record)
                self._standing[edit.number], self._last = edit, max(self._last, edit.number)
            self._read_to, self._labels = self._read_to + len(line) + 1, None


def _new_header(kind: str, last: int) -> bytes:
    return _line({"format_version": FORMAT_VERSIONS[kind], "log": uuid.uuid4().hex, "last": last})


def _line(record: dict[str, Any]) -> bytes:
    return json.dumps(record).encode() + b"\n"


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
