"""Which cache a run uses, and which caches may hold its images.

A run records their folders in a working record of its own, outside `model/` and the reports.
"""

import json
import os
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from platformdirs import user_cache_path

from lookalike.console import warn
from lookalike.errors import LookalikeError
from lookalike.storage.atomic import write_text
from lookalike.storage.cache import Cache
from lookalike.storage.run_folder import RunFolder

CACHE_RECORD = "caches.json"
_VARIABLE = "LOOKALIKE_CACHE"


@dataclass(frozen=True)
class _Record:
    training: str | None = None
    """The folder of the cache that the run was trained with, unless that was the user's default cache."""
    was_given: bool = False
    """Whether that folder was given as `--cache-dir`. If not, a new value of `LOOKALIKE_CACHE` overrules it."""
    used: list[str] = field(default_factory=list)
    """The folder of every cache that a command has used for this run."""


def cache_of(run: RunFolder, cache_dir: str | Path | None = None) -> Cache:
    """The cache in `cache_dir` if that is given, and otherwise the cache that the run was trained with.

    The run records the cache, so that `remove` reaches it. `run` may also be a `model/` folder, or not exist yet.
    """
    record = _read(run)
    if not cache_dir and record.training and (record.was_given or not os.environ.get(_VARIABLE)):
        if Path(record.training).parent.is_dir():
            cache_dir = record.training
        else:
            warn(f"The run's cache {record.training} is not on this machine, so the default cache is used.")
    cache = Cache(cache_dir)
    if run.marker.exists() and (folder := _absolute(cache.folder)) not in record.used:
        with suppress(LookalikeError):  # The run may be read-only.
            _write(run, replace(record, used=[*record.used, folder]))
    return cache


def record_training_cache(run: RunFolder, cache: Cache) -> None:
    """Make this the run's cache. Earlier caches stay on record, since they may still hold its images."""
    record, folder = _read(run), _absolute(cache.folder)
    from_environment = bool(os.environ.get(_VARIABLE)) and folder == _absolute(os.environ[_VARIABLE])
    training = None if folder == _absolute(user_cache_path("lookalike")) else folder
    was_given = not from_environment or (record.was_given and record.training == folder)
    _write(run, _Record(training, was_given, list(dict.fromkeys([*record.used, folder]))))


def caches_holding(run: RunFolder, cache_dir: str | Path | None = None) -> list[Cache]:
    """Every cache that may hold the run's images: those on record, the default cache, and the one in `cache_dir`."""
    record = _read(run)
    if absent := [folder for folder in record.used if not Path(folder).is_dir()]:
        warn(
            f"The run has used a cache that is not there now, so nothing is erased from it: {', '.join(absent)}. "
            "If it was moved or is not mounted, empty it with `lookalike cache clear --cache-dir FOLDER`."
        )
    folders = [*record.used, os.environ.get(_VARIABLE) or user_cache_path("lookalike"), cache_dir]
    distinct = dict.fromkeys(_absolute(folder) for folder in folders if folder)
    return [Cache(folder) for folder in distinct if Path(folder).is_dir()]


def _absolute(folder: str | Path) -> str:
    return str(Path(folder).expanduser().resolve())


def _read(run: RunFolder) -> _Record:
    file = run.path / CACHE_RECORD
    try:
        return _Record(**json.loads(file.read_bytes())) if file.is_file() else _Record()
    except (OSError, TypeError, ValueError) as error:
        raise LookalikeError(f"Cannot read {file}. Delete it, and give the run's cache as --cache-dir.") from error


def _write(run: RunFolder, record: _Record) -> None:
    write_text(run.path / CACHE_RECORD, json.dumps(asdict(record), indent=2))
