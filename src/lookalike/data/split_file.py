"""The split that a run used, as a CSV file."""

import csv
from collections.abc import Iterator
from contextlib import closing
from dataclasses import fields
from functools import lru_cache
from itertools import chain
from pathlib import Path

from lookalike.data.dataset import Case, Dataset
from lookalike.errors import LookalikeError
from lookalike.storage.atomic import write_text
from lookalike.storage.run_folder import MARKER, RunFolder
from lookalike.storage.spreadsheet import csv_lines, csv_rows


def write_split(path: Path, dataset: Dataset) -> None:
    has_cases = any(case.images for case in dataset.cases)
    names = [field.name for field in fields(Case) if field.name != "images" or has_cases] * bool(dataset)
    write_text(path, csv_lines(chain([names], ([str(getattr(one, name)) for name in names] for one in dataset.cases))))


def read_split(path: Path) -> Dataset:
    return Dataset(list(split_samples(path)))


def split_samples(path: Path, with_withdrawn: bool = False) -> Iterator[Case]:
    """One at a time, since a million at once take most of a gigabyte."""
    withdrawn = frozenset() if with_withdrawn else being_withdrawn(path.parent)
    try:
        with closing(csv_rows(path)) as rows:
            yield from (Case(Path(row.pop("path")), **row) for row in rows if row["path"] not in withdrawn)
    except (OSError, csv.Error, KeyError, TypeError, AttributeError) as error:
        raise LookalikeError(f"{path} is missing or damaged. Restore it from a copy.") from error


def being_withdrawn(run: Path) -> frozenset[str]:
    """The paths of a removal that was recorded and has not ended. No reader of the split or the gallery sees them."""
    try:
        status = (marker := run / MARKER).stat()
    except OSError:
        return frozenset()
    return _recorded_paths(marker, (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))


@lru_cache(16)
def _recorded_paths(marker: Path, stamp: tuple[int, ...]) -> frozenset[str]:
    """The stamp only keys the cache, since a server asks at every request."""
    withdrawing = RunFolder(marker.parent).read_manifest().withdrawing
    return frozenset(withdrawing.paths if withdrawing else ())
