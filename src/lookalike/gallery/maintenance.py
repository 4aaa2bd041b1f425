"""Keeping a gallery's files compact, and values that are cached until the gallery changes."""

import errno
import os
import tempfile
import threading
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

from lookalike.errors import LookalikeError
from lookalike.storage.atomic import remove

# --- Keeping a Lance table's files close to its live rows. Lance only ever adds files, and a deletion only marks rows.

_FEWEST_FRAGMENT_ROWS, _MOST_FRAGMENT_ROWS = 16, 16_384
_MOST_WASTE, _MOST_DELETED_SHARE, _SPARE_FRAGMENTS = 0.15, 0.05, 12
_COARSEST_FILE_TIME = 2
"""In seconds, as FAT and some network disks have it."""


def fragment_rows(rows: int) -> int:
    """At most an eighth of the table, so that no change rewrites much. A power of two, so that it seldom changes."""
    return min(max(2 ** (rows.bit_length() - 4), _FEWEST_FRAGMENT_ROWS), _MOST_FRAGMENT_ROWS)


def compact_if_due(table: Any, folder: Path) -> None:
    """Once dead rows and old versions waste too much of the disk, or small fragments slow the search."""
    stats = table.stats()
    rows, fragments = stats["num_rows"], stats["fragment_stats"]["num_fragments"]
    live = stats["total_bytes"] * rows / max(rows + stats["num_deleted_rows"], 1)
    if _size(folder) > (1 + _MOST_WASTE) * live or fragments > 1.25 * rows / fragment_rows(rows) + _SPARE_FRAGMENTS:
        _compact(table, _MOST_DELETED_SHARE)


def purge(table: Any, folder: Path) -> None:
    """Leave no byte of any row that was ever deleted or replaced."""
    # Killed writes leave these, and Lance's own cleaning does not know them.
    for path in [*folder.rglob(".tmp*"), *folder.rglob("*#*")]:
        remove(path)
    _compact(table, 0.0)
    for pause in (0, _COARSEST_FILE_TIME):
        # Lance spares files that are no older than the latest version. That also holds its transaction, with any ids.
        time.sleep(pause)
        table.delete("false")
        _optimize(table, target_rows_per_fragment=1)
        stats = table.stats()
        stored = _size(folder / "data") + _size(folder / "_indices")
        if stored <= stats["total_bytes"] and not stats["num_deleted_rows"] and len(table.list_versions()) == 1:
            return
    raise LookalikeError(
        f"Old files in {folder} could not be deleted, and may hold removed cases. Stop any program that has them open, "
        "check that their dates do not lie in the future, and repeat the command."
    )


def _compact(table: Any, deleted_share: float) -> None:
    """A quarter of the rows at a time, since the disk holds those twice for a moment."""
    rows = table.count_rows()
    options = {"target_rows_per_fragment": fragment_rows(rows), "materialize_deletions_threshold": deleted_share}
    # The unlimited pass is for a fragment that is larger than that by itself.
    for limit in ({"max_source_rows": max(rows // 4, 3 * fragment_rows(rows))}, {}):
        before = None
        while before != (now := table.stats()):
            _optimize(table, **options, **limit)
            before = now


def _optimize(table: Any, **options: Any) -> None:
    """No version is kept: there is only one writer, and a reader that loses its version reads the new one."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"optimize\(cleanup_older_than=0\)")
        table.optimize(cleanup_older_than=timedelta(0), delete_unverified=True, compaction_options=options)


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


# --- Lance commits a version by making a hard link, for every kind of local address. LanceDB offers no other way.

# Linux, macOS, FUSE and Windows each say it in their own way.
_UNSUPPORTED = errno.EPERM, errno.EACCES, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS, errno.EINVAL, errno.EMLINK


class NoHardLinks(LookalikeError):
    """The disk can hold a gallery, but not change one."""


def require_hard_links(run: Path) -> None:
    """Try it in `run`, so that a command stops before it has done any work."""
    try:
        with tempfile.TemporaryDirectory(prefix=".link-", dir=run) as folder:
            (file := Path(folder, "file")).touch()
            _link(file, run)
    except OSError as error:
        raise LookalikeError(f"Cannot write {run}: {error.strerror}.") from error


def _link(file: Path, run: Path) -> None:
    try:
        os.link(file, file.with_name("link"))
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        raise NoHardLinks(
            f"A gallery cannot be written in {run}: its disk has no hard links, like exFAT and some network disks. "
            "Move the run to a disk that has them, such as the system's own, and fill or change the gallery there. "
            "A finished gallery can be searched and served from any disk."
        ) from error


# --- Values that are computed from a gallery, and cached until it changes.

T = TypeVar("T")


class Memo:
    """One value for each name. Threads that ask for the same one wait for a single computation."""

    def __init__(self) -> None:
        self._values: dict[str, tuple[Hashable, Any]] = {}
        self._locks: dict[str, threading.Lock] = defaultdict(threading.Lock)

    def get(self, name: str, key: Hashable, make: Callable[[], T]) -> T:
        """`make` runs again when the `key` differs from the last, such as a gallery's `state` or `version`."""
        with self._locks[name]:
            if name not in self._values or self._values[name][0] != key:
                self._values.pop(name, None)  # So that two large values are not held at once.
                self._values[name] = key, make()
            return self._values[name][1]
