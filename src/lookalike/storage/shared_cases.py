"""The owner's key to shared copies: the table `shared-cases.csv`, which says which file each case number stands for.

The table stays in the owner's run. A case keeps its number in every copy, and no number is ever given out twice.
It also has each case's group, so that a withdrawal finds the cases that the run itself no longer holds.
"""

import csv
import re
import secrets
from collections.abc import Callable, Sequence, Set
from pathlib import Path

from lookalike.errors import LookalikeError
from lookalike.storage.run_folder import RunFolder
from lookalike.storage.spreadsheet import read_csv, write_csv

_COLUMNS = ("case", "path", "digest", "group")
_CASE_NAME = re.compile(r"case-\d+")
_FEWEST_DIGITS = 6


def is_case_number(name: str | Path) -> bool:
    """Return whether a name has the form `case-123456`, which a shared copy stores in place of a path."""
    return bool(_CASE_NAME.fullmatch(str(name)))


def number_cases(run: RunFolder, cases: Sequence[tuple[str, str, str]]) -> list[str]:
    """Return the number of each case, given as its path, digest and group, and record the numbers that are new.

    The numbers come from the system's source of randomness and never from a seed, so that they reveal nothing about
    the files' names, or about the order in which the files were indexed. The caller must hold the run's lock.
    """
    rows = _read(run)
    known, taken = {(row["path"], row["digest"]): row for row in rows}, {row["case"] for row in rows}
    new = [(path, digest) for path, digest, _ in cases if (path, digest) not in known]
    lowest, has_changed = 10 ** max(_FEWEST_DIGITS - 1, len(str(len(rows) + len(new)))), bool(new)
    for path, digest in new:
        while (number := f"case-{lowest + secrets.randbelow(9 * lowest)}") in taken:
            pass
        taken.add(number)
        known[path, digest] = {"case": number, "path": path, "digest": digest, "group": ""}
        rows.append(known[path, digest])
    for path, digest, group in cases:
        if group and group != known[path, digest]["group"]:
            known[path, digest]["group"], has_changed = group, True
    if has_changed:
        write_csv(run.shared_cases, sorted(rows, key=lambda row: row["case"]))
    return [known[path, digest]["case"] for path, digest, _ in cases]


def shared_images(run: RunFolder) -> list[tuple[str, str, str]]:
    """Return the path, digest and group of every case that has been shared and not withdrawn."""
    return [(row["path"], row["digest"], row["group"]) for row in _read(run) if row["path"]]


def shared_among(run: RunFolder, paths: Set[str], digests: Set[str]) -> list[str]:
    """Return the numbers under which the images with these paths or digests have been shared."""
    return [row["case"] for row in _read(run) if row["path"] in paths or row["digest"] in digests]


def forget_shared(run: RunFolder, numbers: Set[str]) -> None:
    """Erase these cases from the table. Only their numbers stay, so that they are not used again."""
    if numbers:
        erased = dict.fromkeys(_COLUMNS[1:], "")
        write_csv(run.shared_cases, [row | erased if row["case"] in numbers else row for row in _read(run)])


def move_shared(run: RunFolder, new_path: Callable[[str, str], Path]) -> None:
    """Update the table after the images have moved. `new_path` takes an image's old path and its digest."""
    if rows := _read(run):
        moved = [row | {"path": str(new_path(row["path"], row["digest"]))} if row["path"] else row for row in rows]
        write_csv(run.shared_cases, moved)


def _read(run: RunFolder) -> list[dict[str, str]]:
    if not run.shared_cases.exists():
        return []
    try:
        return [{column: row[column] for column in _COLUMNS} for row in read_csv(run.shared_cases)]
    except (OSError, csv.Error, KeyError, AttributeError) as error:
        raise LookalikeError(
            f"{run.shared_cases} is damaged. Restore it from a copy, since it maps shared cases back to their files."
        ) from error
