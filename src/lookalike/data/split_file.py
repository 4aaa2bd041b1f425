"""A run's `split.csv`, and finding its images after they have moved."""

import csv
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, fields
from functools import lru_cache
from itertools import chain
from pathlib import Path

from lookalike.data.cases import CaseFiles
from lookalike.data.dataset import Case, Dataset
from lookalike.errors import LookalikeError
from lookalike.io.archives import file_of, is_archive
from lookalike.io.files import walk
from lookalike.io.frames import is_slide
from lookalike.io.pictures import digest_of
from lookalike.storage.atomic import write_text
from lookalike.storage.run_folder import MARKER, RunFolder
from lookalike.storage.spreadsheet import csv_lines, csv_rows

# --- The split that a run used, as a CSV file.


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


# --- Finding where a run's images have moved to.

_PROBES = 20


@dataclass(frozen=True)
class Move:
    """What lay under `old` now lies under `new`."""

    old: Path
    new: Path

    def __call__(self, path: str | Path) -> Path:
        """Its new place if something lies there, and else its old one."""
        if (
            Path(path).is_relative_to(self.old)
            and file_of(moved := self.new / Path(path).relative_to(self.old)).exists()
        ):
            return moved
        return Path(path)

    def image(self, path: str | Path, digest: str) -> Path:
        """One that still lies at its old place is not given up for another of the same name."""
        moved = self(path)
        return (
            Path(path)
            if moved != Path(path) and file_of(Path(path)).exists() and (moved.is_dir() or digest_of(moved) != digest)
            else moved
        )


def find_move(cases: list[Case], folder: Path) -> Move:
    """A few images are looked for by name and content. Of the moves that they suggest, the one that finds most wins."""
    probes, moves, cases = defaultdict(list), set(), list(map(_by_its_first_file, cases))
    missing = [case for case in cases if not file_of(case.path).exists()] or cases
    for case in missing[:: max(1, len(missing) // _PROBES)]:
        probes[case.path.name].append(case)
    homes = {case.path.parent.name for own in probes.values() for case in own}

    def images_in(file: Path) -> list[Path]:
        return (
            [file / name for name in probes]
            if file.name in homes and (is_archive(file) or is_slide(file, True))
            else [file]
        )

    for file in (image for one in walk(folder) for image in images_in(one) if image.name in probes):
        digest = digest_of(file)
        moves |= {_between(case.path, file) for case in probes[file.name] if case.digest in (digest, "")}
    if not moves:
        raise LookalikeError(
            f"{folder} holds none of the run's images, such as {missing[0].path.name}, under the same name and with "
            "the same content. Give the folder that they lie in now, or one above it."
        )
    return max(sorted(moves, key=str), key=lambda move: sum(move(one.path) != one.path for one in missing))


def _by_its_first_file(case: Case) -> Case:
    """A case's digest is that of all its files, so one of them is known by its name alone."""
    item = case.input
    return (
        Case(Path(str(item.members[0])), digest=case.digest * (len(item.members) == 1))
        if isinstance(item, CaseFiles)
        else case
    )


def _between(old: Path, new: Path) -> Move:
    while old.name and old.name == new.name:
        old, new = old.parent, new.parent
    return Move(old, new)
