"""Keeping a gallery's files compact, and caching values until the gallery changes.

Lance only ever adds files, and a deletion only marks rows as deleted. So a table has to be compacted to free disk
space, and purged to really erase a case.
"""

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

_FEWEST_FRAGMENT_ROWS, _MOST_FRAGMENT_ROWS = 16, 16_384
_MOST_WASTE, _MOST_DELETED_SHARE, _SPARE_FRAGMENTS = 0.15, 0.05, 12
_COARSEST_FILE_TIME = 2
"""The coarsest resolution of file timestamps in seconds, as found on FAT and some network disks."""


T = TypeVar("T")


def fragment_rows(rows: int) -> int:
    """Return how many rows each Lance fragment (data file) should hold in a table with this many rows.

    The size is at most an eighth of the table, so that no change rewrites much of it. It is a power of two, so that it
    seldom changes as the table grows.
    """
    return min(max(2 ** (rows.bit_length() - 4), _FEWEST_FRAGMENT_ROWS), _MOST_FRAGMENT_ROWS)


def compact_if_due(table: Any, folder: Path) -> None:
    """Compact the table if deleted rows and old versions waste too much disk, or if small fragments slow searches."""
    stats = table.stats()
    rows, fragments = stats["num_rows"], stats["fragment_stats"]["num_fragments"]
    live = stats["total_bytes"] * rows / max(rows + stats["num_deleted_rows"], 1)
    if _size(folder) > (1 + _MOST_WASTE) * live or fragments > 1.25 * rows / fragment_rows(rows) + _SPARE_FRAGMENTS:
        _compact(table, _MOST_DELETED_SHARE)


def purge(table: Any, folder: Path) -> None:
    """Rewrite the table's files so that they hold no trace of any row that was ever deleted or replaced."""
    # A killed write leaves such temporary files, and Lance's cleanup does not recognise them.
    for path in [*folder.rglob(".tmp*"), *folder.rglob("*#*")]:
        remove(path)
    _compact(table, 0.0)
    for pause in (0, _COARSEST_FILE_TIME):
        # Lance keeps files that are no older than the latest version, and that version's transaction may name deleted
        # ids. So commit an empty deletion as a newer version, and try again later if file times are coarse.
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
    """Merge small fragments, and rewrite those in which more than `deleted_share` of the rows are deleted.

    A quarter of the rows is handled at a time, since rows are briefly on the disk twice while they are rewritten.
    """
    rows = table.count_rows()
    options = {"target_rows_per_fragment": fragment_rows(rows), "materialize_deletions_threshold": deleted_share}
    # The second pass has no limit, for any single fragment that is larger than the first pass's limit.
    for limit in ({"max_source_rows": max(rows // 4, 3 * fragment_rows(rows))}, {}):
        before = None
        while before != (now := table.stats()):
            _optimize(table, **options, **limit)
            before = now


def _optimize(table: Any, **options: Any) -> None:
    """Run Lance's compaction, and delete all old versions of the table.

    This is safe because there is only one writer, and a reader whose version disappears retries with the new version.
    """
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"optimize\(cleanup_older_than=0\)")
        table.optimize(cleanup_older_than=timedelta(0), delete_unverified=True, compaction_options=options)


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


class Memo:
    """A thread-safe cache that keeps the latest value under each name.

    Threads that ask for the same name at the same time wait for a single computation.
    """

    def __init__(self) -> None:
        self._values: dict[str, tuple[Hashable, Any]] = {}
        self._locks: dict[str, threading.Lock] = defaultdict(threading.Lock)

    def get(self, name: str, key: Hashable, make: Callable[[], T]) -> T:
        """Return the value cached under `name`, calling `make` first if `key` has changed since the last call.

        The key is usually a gallery's `state` or `version`.
        """
        with self._locks[name]:
            if name not in self._values or self._values[name][0] != key:
                # Drop the old value first, so that two large values are never in memory at once.
                self._values.pop(name, None)
                self._values[name] = key, make()
            return self._values[name][1]
