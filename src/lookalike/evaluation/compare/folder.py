"""A comparison's folder: running only the cells that are missing, and keeping file names and ids out of it.

Each cell is computed once, so the same command continues an interrupted comparison. A cell is an ordinary run while it
trains, and its working records are deleted afterwards.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import tomli_w
import torch

from lookalike.config.settings import read_settings_file
from lookalike.console import note, warn
from lookalike.data.settings import PATH_SETTINGS
from lookalike.errors import LookalikeError, message_of
from lookalike.evaluation.compare.cells import COSTS
from lookalike.settings import Table, flatten, nest
from lookalike.storage.atomic import is_unfinished, remove, write_text
from lookalike.storage.run_folder import CACHE_RECORD, LOCK, RunFolder, locked
from lookalike.storage.versions import read_json, write_json

_NOT_RECORDED = "(not recorded)"


@dataclass(frozen=True)
class Work:
    """One cell of a comparison as a task: its title, and the function that computes it."""

    title: str
    result: Path
    """The file that the task writes last. The task is done if this file exists."""
    do: Callable[[], None]


@dataclass(frozen=True)
class ComparisonFolder:
    path: Path
    marker: str
    """The name of the file in this folder that records the settings and data that all cells share."""
    kind: str
    """The name of the marker file's format, under which its version is checked."""

    def check(self) -> None:
        """Refuse a path that already holds anything other than a comparison of this kind."""
        if self.path.is_file() or (
            self.path.exists()
            and not (self.path / self.marker).exists()
            and any(entry.name != LOCK and not is_unfinished(entry) for entry in self.path.iterdir())
        ):
            raise LookalikeError(f"{self.path} already exists and is not a comparison of this kind. Choose another -o.")

    def check_replaceable(self, overwrite: bool) -> None:
        """Refuse a folder that holds trained models, or that holds an earlier result unless it may be overwritten."""
        self.check()
        if (self.path / "cells").exists():
            raise LookalikeError(f"{self.path} holds a comparison with trained models. Choose another -o.")
        if (self.path / self.marker).exists() and not overwrite:
            raise LookalikeError(f"{self.path} already holds a comparison. Choose another -o, or pass --overwrite.")

    @contextmanager
    def opened(self, overwrite: bool) -> Iterator[Table | None]:
        """Lock the folder, and yield the stored conditions of the comparison to continue, or None for a new one."""
        with locked(self.path):
            marker = self.path / self.marker
            yield read_json(marker, self.kind) if marker.exists() and not overwrite else None

    def begin(self, conditions: Table, *stale: str) -> None:
        """Delete the `stale` subfolders, and record the data and settings that all its trainings share."""
        for name in stale:
            remove(self.path / name)
        write_json(self.path / self.marker, self.kind, conditions)


def complete(cells: Sequence[Work]) -> dict[str, str]:
    """Compute the cells that are not done yet. Return the error message of each failed cell, by the cell's title."""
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
        raise LookalikeError(
            "Every cell failed, so the comparison has no trained model. The first error was: "
            f"{next(iter(failures.values()))}"
        )


def split_off_hide_names(settings: Table) -> tuple[Table, bool]:
    """Return the settings without `hide_names`, and the value of that flag.

    The flag changes no result, so it is not a setting of the cells and may be added to a comparison that has begun.
    """
    data = dict(settings.get("data", {}))
    hides = bool(data.pop("hide_names", False))
    return settings | {"data": data}, hides


def split_off_paths_and_device(settings: Table) -> tuple[Table, Table]:
    """Return two tables: the settings that affect results, and the data's paths and the device, which do not."""
    data, hardware = dict(settings.get("data", {})), dict(settings.get("hardware", {}))
    paths = {key: data.pop(key) for key in PATH_SETTINGS if key in data}
    device = {"hardware": {"device": hardware.pop("device")}} if "device" in hardware else {}
    remaining = {key: value for key, value in settings.items() if key != "hardware"} | {"data": data}
    return remaining | ({"hardware": hardware} if hardware else {}), {"data": paths} | device


def without_private_values(settings: Table) -> Table:
    """Return the settings with a placeholder for each value that could reveal names.

    A group pattern may quote patient ids, and a path to local weights or to an earlier run names folders.
    """
    return nest({key: _NOT_RECORDED if _is_private(key, value) else value for key, value in flatten(settings).items()})


def with_private_values(recorded: Table, given: Table) -> Table:
    """Return the `recorded` settings, with each placeholder filled in from the settings that are `given` now."""
    now = flatten(given)
    return nest(
        {
            key: now[key] if value == _NOT_RECORDED else value
            for key, value in flatten(recorded).items()
            if value != _NOT_RECORDED or key in now
        }
    )


def _is_private(key: str, value: object) -> bool:
    is_local = key == "backbone.name" and (Path(str(value)).is_absolute() or Path(str(value)).expanduser().exists())
    return is_local or key in ("data.group_pattern", "start_from") or (key == "learners" and bool(value))


def hide_cells(cells: Iterable[Path]) -> None:
    """Delete the records of these cells that hold file names or ids.

    A trained cell keeps its model, its settings and its results. An unfinished cell is deleted, and will start again.
    """
    for run in map(RunFolder, sorted(filter(Path.is_dir, cells))):
        if run.gallery.exists() or run.segmenter.exists():
            warn(
                f"{run.path} is in use as a run, so its file names and ids were not deleted. Move it away before "
                "you share the comparison's folder."
            )
        elif not (run.path / COSTS).exists():
            remove(run.path)
        elif run.marker.exists():
            settings = without_private_values(split_off_paths_and_device(read_settings_file(run.config))[0])
            write_text(run.config, tomli_w.dumps(settings))
            for record in (
                run.split,
                run.card,
                run.report,
                run.predictions,
                run.inspection,
                run.inspection_findings,
                run.clusters,
                run.path / CACHE_RECORD,
                run.marker,
            ):
                remove(record)
