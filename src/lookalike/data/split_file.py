"""Writing and reading a run's `split.csv`, and finding the run's images after they have been moved."""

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

_PROBES = 20
"""About this many of a run's images are searched for, to find out where all of them have moved."""


def write_split(path: Path, dataset: Dataset) -> None:
    has_cases = any(case.images for case in dataset.cases)
    names = [field.name for field in fields(Case) if field.name != "images" or has_cases] * bool(dataset)
    write_text(
        path, csv_lines(chain([names], ([str(getattr(entry, name)) for name in names] for entry in dataset.cases)))
    )


def read_split(path: Path) -> Dataset:
    return Dataset(list(iter_split_cases(path)))


def iter_split_cases(path: Path, with_withdrawn: bool = False) -> Iterator[Case]:
    """Yield the cases of a split file one at a time, since a million cases at once take most of a gigabyte.

    Cases that an unfinished `remove` is deleting are left out, unless `with_withdrawn` is true.
    """
    withdrawn = frozenset() if with_withdrawn else paths_being_removed(path.parent)
    try:
        with closing(csv_rows(path)) as rows:
            yield from (Case(Path(row.pop("path")), **row) for row in rows if row["path"] not in withdrawn)
    except (OSError, csv.Error, KeyError, TypeError, AttributeError) as error:
        raise LookalikeError(f"{path} is missing or damaged. Restore it from a copy.") from error


def paths_being_removed(run: Path) -> frozenset[str]:
    """Return the paths of the cases that a `remove` command has recorded but not finished deleting.

    Every reader of the run's split or gallery hides these cases.
    """
    try:
        status = (marker := run / MARKER).stat()
    except OSError:
        return frozenset()
    return _recorded_paths(marker, (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))


@lru_cache(16)
def _recorded_paths(marker: Path, stamp: tuple[int, ...]) -> frozenset[str]:
    """Read the paths of an unfinished removal from the run's manifest.

    The result is cached, since a server asks at every request. `stamp` only serves to renew the cache when the manifest
    changes.
    """
    withdrawing = RunFolder(marker.parent).read_manifest().withdrawing
    return frozenset(withdrawing.paths if withdrawing else ())


@dataclass(frozen=True)
class Move:
    """A move of files: everything that lay under the folder `old` now lies under the folder `new`."""

    old: Path
    new: Path

    def __call__(self, path: str | Path) -> Path:
        """Return the path's new location if something exists there, and otherwise the path unchanged."""
        if (
            Path(path).is_relative_to(self.old)
            and file_of(moved := self.new / Path(path).relative_to(self.old)).exists()
        ):
            return moved
        return Path(path)

    def image(self, path: str | Path, digest: str) -> Path:
        """Return an image's location after the move.

        If the image still exists at its old path, the new path is used only if the file there has the same `digest`.
        """
        moved = self(path)
        return (
            Path(path)
            if moved != Path(path) and file_of(Path(path)).exists() and (moved.is_dir() or digest_of(moved) != digest)
            else moved
        )


def find_move(cases: list[Case], folder: Path) -> Move:
    """Work out how the cases' files were moved into `folder`.

    A few images are searched for by name and content. Each match suggests a move, and the move that locates the most
    missing images is returned.
    """
    probes, moves, cases = defaultdict(list), set(), list(map(_by_its_first_file, cases))
    missing = [case for case in cases if not file_of(case.path).exists()] or cases
    for case in missing[:: max(1, len(missing) // _PROBES)]:
        probes[case.path.name].append(case)
    parent_names = {case.path.parent.name for namesakes in probes.values() for case in namesakes}

    def images_in(file: Path) -> list[Path]:
        return (
            [file / name for name in probes]
            if file.name in parent_names and (is_archive(file) or is_slide(file, True))
            else [file]
        )

    for file in (image for path in walk(folder) for image in images_in(path) if image.name in probes):
        digest = digest_of(file)
        moves |= {_move_between(case.path, file) for case in probes[file.name] if case.digest in (digest, "")}
    if not moves:
        raise LookalikeError(
            f"{folder} holds none of the run's images, such as {missing[0].path.name}, under the same name and with "
            "the same content. Give the folder that they lie in now, or one above it."
        )
    return max(sorted(moves, key=str), key=lambda move: sum(move(case.path) != case.path for case in missing))


def _by_its_first_file(case: Case) -> Case:
    """Return a case that stands for this case's first file.

    The digest of a case of several files covers them all, so it is dropped and the file is matched by name alone.
    """
    item = case.input
    return (
        Case(Path(str(item.members[0])), digest=case.digest * (len(item.members) == 1))
        if isinstance(item, CaseFiles)
        else case
    )


def _move_between(old: Path, new: Path) -> Move:
    """Return the move that takes `old` to `new`, by removing the trailing names that the two paths share."""
    while old.name and old.name == new.name:
        old, new = old.parent, new.parent
    return Move(old, new)
