"""Keeping a Lance table's files close to its live rows. Lance only ever adds files, and a deletion only marks rows."""

import time
import warnings
from datetime import timedelta
from pathlib import Path
from typing import Any

from lookalike.errors import LookalikeError
from lookalike.storage.atomic import remove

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
