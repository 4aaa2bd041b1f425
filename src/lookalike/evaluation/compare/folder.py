"""A comparison's folder, and its cells. Each is done once, so the same command continues an interrupted comparison."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from lookalike.console import note, warn
from lookalike.errors import LookalikeError, message_of
from lookalike.settings import Table
from lookalike.storage.atomic import is_unfinished, remove
from lookalike.storage.run_folder import LOCK, locked
from lookalike.storage.versions import read_json, write_json


@dataclass(frozen=True)
class Work:
    title: str
    result: Path
    """The file that proves it done."""
    do: Callable[[], None]


@dataclass(frozen=True)
class ComparisonFolder:
    path: Path
    marker: str
    """The name of the file that holds the conditions of all cells."""
    kind: str
    """That file's format."""

    def check(self) -> None:
        if self.path.is_file() or (
            self.path.exists()
            and not (self.path / self.marker).exists()
            and any(entry.name != LOCK and not is_unfinished(entry) for entry in self.path.iterdir())
        ):
            raise LookalikeError(f"{self.path} already exists and is not a comparison of this kind. Choose another -o.")

    @contextmanager
    def opened(self, overwrite: bool) -> Iterator[Table | None]:
        """Lock it, and yield the conditions of the comparison to continue, if there is one."""
        with locked(self.path):
            marker = self.path / self.marker
            yield read_json(marker, self.kind) if marker.exists() and not overwrite else None

    def begin(self, conditions: Table, *stale: str) -> None:
        for name in stale:
            remove(self.path / name)
        write_json(self.path / self.marker, self.kind, conditions)


def complete(cells: Sequence[Work]) -> dict[str, str]:
    """Do what is still missing. Returns why cells failed, by their titles."""
    failures = {}
    for number, cell in enumerate(cells, 1):
        note(f"Cell {number}/{len(cells)}: {cell.title}{', is already done' if cell.result.exists() else ''}.")
        try:
            if not cell.result.exists():
                cell.do()
        except (LookalikeError, MemoryError, torch.OutOfMemoryError) as error:
            warn(f"{cell.title}, failed: {error}")
            failures[cell.title] = message_of(error)
    return failures


def refuse_if_all_failed(cells: Sequence[Work], failures: dict[str, str]) -> None:
    if len(failures) == len(cells):
        raise LookalikeError(f"Every cell failed. The first: {next(iter(failures.values()))}")
