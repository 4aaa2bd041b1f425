"""Columns from a second table."""

from collections import defaultdict
from collections.abc import Sequence

from lookalike.console import note
from lookalike.data.image_files import without_suffix
from lookalike.data.table_cells import Cells, column_key
from lookalike.errors import LookalikeError, some_of


def joined(first: Cells, second: Cells, wanted: Sequence[str], keys: tuple[int, int]) -> tuple[Cells, list[int]]:
    """The first table with those `wanted` columns that only the second has, and its lines that found no row there."""
    indices = [second.find(name) for name in wanted if first.find(name) is None]
    taken = [index for index in dict.fromkeys(indices) if index is not None]
    if not taken:
        raise LookalikeError(
            f"{second.path} adds no column that is used. Its columns are: {', '.join(filter(None, second.header))}. "
            "Name one with --group, --label or --split."
        )
    by_ending: dict[str, dict[tuple[str, ...], int]] = defaultdict(dict)
    whole = set()
    for line, row in zip(second.lines, second.rows, strict=True):
        endings = _endings(row[keys[1]])
        whole.update(endings[:1])
        for ending in endings:
            by_ending[ending].setdefault(tuple(row[index] for index in taken), line)

    rows, unmatched = [], []
    for line, row in zip(first.lines, first.rows, strict=True):
        # Either table may have the longer path, but one must be all of the other's end.
        endings = _endings(row[keys[0]])
        key = next((one for one in endings if one in whole or (one == endings[0] and one in by_ending)), None)
        found = by_ending[key] if key else {}
        if len(found) > 1:
            raise LookalikeError(
                f"{second.path}: lines {some_of(found.values())} disagree about {row[keys[0]]!r}. "
                "Keep one, or choose the column to join by with --join-on."
            )
        unmatched += [] if found else [line]
        rows.append([*row, *next(iter(found), [""] * len(taken))])
    if len(unmatched) == len(rows):
        raise LookalikeError(
            f"No {first.header[keys[0]]} of {first.path} is a {second.header[keys[1]]} of {second.path}. "
            "Choose the column to join by with --join-on."
        )
    return Cells(first.path, [*first.header, *(second.header[i] for i in taken)], first.lines, rows), unmatched


def key_columns(
    first: Cells, second: Cells, image_column: int, on: str | None, roles: Sequence[str]
) -> tuple[int, int]:
    """`on` is a name that both have, or `ours=theirs`. Columns with `roles` are never taken for the key."""
    if on:
        ours, _, theirs = on.partition("=")
        return first.require(ours, "--join-on"), second.require(theirs or ours, "--join-on")
    if (index := second.find(first.header[image_column])) is not None:
        return image_column, index
    ids = {ending for row in first.rows for ending in _endings(row[image_column])[-1:]}
    others = {
        i: title for i, title in enumerate(second.header) if title and column_key(title) not in map(column_key, roles)
    }
    by_name = [(own, index) for index, title in others.items() if (own := first.find(title)) is not None]
    by_content = [
        (image_column, index)
        for index in others
        if len((theirs_ids := {e for row in second.rows for e in _endings(row[index])[-1:]}) & ids)
        > min(len(ids), len(theirs_ids)) / 2
    ]
    # Any two columns of small numbers overlap, so that counts only where no name is shared.
    pairs = (by_name or by_content) if all(map(str.isdecimal, ids)) else (by_content or by_name)
    if len(pairs) != 1:
        raise LookalikeError(
            f"It is not clear which columns link {first.path} ({', '.join(first.header)}) and {second.path} "
            f"({', '.join(second.header)}). Name them with --join-on NAME, or --join-on FIRST=SECOND."
        )
    note(f"Joining {second.path.name} by its column {second.header[pairs[0][1]]}.")
    return pairs[0]


def _endings(cell: str) -> list[str]:
    """`a\\b.png` gives `a/b` and `b`."""
    parts = [part for part in without_suffix(cell.casefold()).replace("\\", "/").split("/") if part not in ("", ".")]
    return ["/".join(parts[start:]) for start in range(len(parts))]
