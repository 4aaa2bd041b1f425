"""The labels that users gave, as a log that only grows: a line of JSON for each edit, and for each undo.

A picture is known by its digest, so the log holds no name, and follows a file wherever it moves.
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
from lookalike.storage.cache import LABEL_EDITS as LABEL_EDITS
from lookalike.storage.cache import cache_holding
from lookalike.storage.versions import FORMAT_VERSIONS, check_version

_LOCK, _KIND = ".label-edits.lock", "label edits"


@dataclass(frozen=True)
class Edit:
    number: int
    time: str
    pictures: dict[str, list[str]]
    """Each label that it gave, with the digests of those that got it."""

    @property
    def labels(self) -> list[str]:
        return list(self.pictures)

    @property
    def count(self) -> int:
        return sum(map(len, self.pictures.values()))

    def by_digest(self) -> dict[str, str]:
        return {digest: label for label, digests in self.pictures.items() for digest in digests}


def refuse_labels_in_cache(file: Path) -> None:
    """A cache is there to be deleted, by us and by users."""
    if cache := cache_holding(file):
        raise LookalikeError(
            Message(
                "Labels cannot be kept in a cache folder, where they could be deleted. Move the run out of it, or "
                "write it elsewhere with -o. If the folder is no longer a cache, delete `.leases` in it.",
                [cache],
            )
        )


class LabelLog:
    """Writers hold a lock of its own, since `index` may hold the run's for hours. Readers need none."""

    def __init__(self, run: Path) -> None:
        self._file, self._threads = run / LABEL_EDITS, threading.RLock()
        self._labels: dict[str, str] | None = None
        self._start_over(b"")

    def state(self) -> tuple[bytes, int]:
        """It changes with every write."""
        with self._threads:
            self._catch_up()
            return self._header, self._read_to

    def labels(self) -> Mapping[str, str]:
        """Each edited picture's label, by digest."""
        with self._threads:
            self._catch_up()
            if self._labels is None:
                self._labels = {key: label for one in self._standing.values() for key, label in one.by_digest().items()}
            return self._labels

    def edits(self) -> list[Edit]:
        """Those that were not undone, from the first."""
        with self._threads:
            self._catch_up()
            return list(self._standing.values())

    def add(self, labels: Callable[[], Mapping[str, str]]) -> Edit:
        """`labels` gives them by digest. It is called under the lock, so what it reads still holds."""
        refuse_labels_in_cache(self._file)
        with self._writing():
            pictures: dict[str, list[str]] = {}
            for digest, label in labels().items():
                pictures.setdefault(label, []).append(digest)
            edit = Edit(self._last + 1, _now(), pictures)
            self._append(vars(edit))
            return edit

    def undo(self, number: int | None = None) -> Edit:
        with self._writing():
            edit = self._standing.get(max(self._standing, default=0) if number is None else number)
            if edit is None:
                raise LookalikeError(Message("There is no such edit to undo. It may have been undone already."))
            own = edit.by_digest().keys()
            if any(own & one.by_digest().keys() for one in self._standing.values() if one.number > edit.number):
                raise LookalikeError(Message("A later edit has changed some of these cases again. Undo that first."))
            self._append({"undo": edit.number, "time": _now()})
            return edit

    def forget(self, digests: Set[str]) -> None:
        """Write the log anew without those pictures, and without what was undone. No number is used again."""
        if not self._file.exists():
            return
        with self._writing():
            lines = [_new_header(self._last)]
            for edit in self._standing.values():
                left = {label: [one for one in own if one not in digests] for label, own in edit.pictures.items()}
                if left := {label: own for label, own in left.items() if own}:
                    lines.append(_line(vars(edit) | {"pictures": left}))
            write_bytes(self._file, b"".join(lines))

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            with FileLock(self._file.with_name(_LOCK)), self._threads:
                self._catch_up()
                make_private(self._file.parent)
                yield
        except OSError as error:
            raise LookalikeError(Message(f"Cannot save the labels: {error.strerror}.", [self._file])) from error

    def _append(self, record: dict[str, Any]) -> None:
        if not self._header:
            write_bytes(self._file, _new_header(0))
            self._catch_up()
        with self._file.open("r+b") as file:
            # What follows the last whole line is a killed write, of which nobody was told that it was saved.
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
        """Only new lines are read. A log that was written anew has another header."""
        try:
            with self._file.open("rb") as file:
                self._read(file)
        except FileNotFoundError:
            self._start_over(b"")
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            advice = f"Restore it, or mend the line that starts at byte {self._read_to}."
            self._start_over(b"")
            raise LookalikeError(Message(f"The log of labels is damaged. {advice}", [self._file])) from error

    def _read(self, file: BinaryIO) -> None:
        if (header := file.readline()) != self._header or os.fstat(file.fileno()).st_size < self._read_to:
            self._start_over(b"")
            facts = json.loads(header)
            check_version(_KIND, facts["format_version"], self._file)
            self._start_over(header)
            self._last = int(facts["last"])
        file.seek(self._read_to)
        # One read, since a writer may replace a killed write's bytes between two.
        for line in file.read().split(b"\n")[:-1]:
            if "undo" in (record := json.loads(line)):
                del self._standing[record["undo"]]
            else:
                edit = Edit(**record)
                self._standing[edit.number], self._last = edit, max(self._last, edit.number)
            self._read_to, self._labels = self._read_to + len(line) + 1, None


def _new_header(last: int) -> bytes:
    return _line({"format_version": FORMAT_VERSIONS[_KIND], "log": uuid.uuid4().hex, "last": last})


def _line(record: dict[str, Any]) -> bytes:
    return json.dumps(record).encode() + b"\n"


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
