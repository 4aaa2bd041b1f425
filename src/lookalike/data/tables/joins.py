"""Columns from a second table."""

from collections.abc import Sequence
from dataclasses import replace

from lookalike.console import note
from lookalike.data.images.files import without_suffix
from lookalike.data.path_endings import Names, PathEndings, names_in
from lookalike.data.settings import DataSettings
from lookalike.data.tables.cells import Cells
from lookalike.errors import LookalikeError, some_of


def joined(
    first: Cells, second: Cells, wanted: Sequence[str], keys: tuple[int, int], by_images: bool = True
) -> tuple[Cells, list[int]]:
    """The first table with those `wanted` columns that only the second has, and its lines that found no row there."""
    empty = {index for name in wanted if (index := first.find(name)) is not None and second.find(name) is not None}
    empty = {index for index in empty if not any(row[index] for row in first.rows)}
    first = replace(first, header=["" if index in empty else title for index, title in enumerate(first.header)])
    names_of = _path_names if by_images else lambda cell: (cell.casefold(),) * bool(cell)
    indices = [second.find(name) for name in wanted if first.find(name) is None]
    taken = [index for index in dict.fromkeys(indices) if index is not None]
    if not taken:
        raise LookalikeError(
            f"{second.path} adds no column that is used. Its columns are: {', '.join(filter(None, second.header))}. "
            "Name one with --group, --label or --split."
        )
    first.check_saved(keys[:1])
    second.check_saved([keys[1], *taken])
    offers: dict[Names, dict[tuple[str, ...], int]] = {}
    for line, row in zip(second.lines, second.rows, strict=True):
        offers.setdefault(names_of(row[keys[1]]), {}).setdefault(tuple(row[index] for index in taken), line)

    endings, rows, unmatched = PathEndings(offers.items()), [], []
    for line, row in zip(first.lines, first.rows, strict=True):
        # Either table may have the longer path, but one must be all of the other's end.
        names = names_of(row[keys[0]])
        partners = next((own for ending, own in endings.matches(names) if ending == names or ending in offers), [])
        found = {values: number for offer in reversed(partners) for values, number in offer.items()}
        if len(found) > 1:
            raise LookalikeError(
                f"{second.path}: lines {some_of(sorted(found.values()))} disagree about {row[keys[0]]!r}. "
                "Keep one, or choose the column to join by with --join-on."
            )
        unmatched += [] if found else [line]
        rows.append([*row, *next(iter(found), [""] * len(taken))])
    if len(unmatched) == len(rows):
        raise LookalikeError(
            f"No {first.header[keys[0]]} of {first.path} is a {second.header[keys[1]]} of {second.path}. "
            "Choose the column to join by with --join-on."
        )
    header = [*first.header, *(second.header[index] for index in taken)]
    return replace(first, header=header, rows=rows, doubts=first.doubts + second.doubts), unmatched


def key_columns(first: Cells, second: Cells, image_column: int, settings: DataSettings) -> tuple[int, int]:
    if settings.join_on:
        ours, _, theirs = settings.join_on.partition("=")
        return first.require(ours, "--join-on"), second.require(theirs or ours, "--join-on")
    if (index := second.find(first.header[image_column])) is not None:
        return image_column, index
    never = second.find(settings.label or "label"), second.find(settings.split or "split")
    others = {index: first.find(title) for index, title in enumerate(second.header) if title and index not in never}
    ids = _names(first, image_column)
    by_name = [(own, index) for index, own in others.items() if own is not None and any(row[own] for row in first.rows)]
    by_content = [
        (image_column, index)
        for index, own in others.items()
        if own is None and len((names := _names(second, index)) & ids) > min(len(ids), len(names)) / 2
    ]
    # Any two columns of small numbers overlap, so those cannot settle a doubt.
    if by_content and not all(row[index].isdecimal() for _, index in by_content for row in second.rows):
        by_name = []
    if len(pairs := by_name + by_content) != 1:
        first.check_saved(others.values())
        second.check_saved(others)
        raise LookalikeError(
            f"It is not clear which columns link {first.path} ({', '.join(first.header)}) and {second.path} "
            f"({', '.join(second.header)}). Name them with --join-on NAME, or --join-on FIRST=SECOND."
        )
    note(f"Joining {second.path.name} by its column {second.header[pairs[0][1]]}.")
    return pairs[0]


def _names(cells: Cells, column: int) -> set[str]:
    return {name for row in cells.rows for name in _path_names(row[column])[-1:]}


def _path_names(cell: str) -> Names:
    return names_in(without_suffix(cell.casefold()))
