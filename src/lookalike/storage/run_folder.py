"""A run's folder: where its files lie, who may write there, and which caches it has used.

The caches' paths are recorded in `caches.json`, so that they stay out of `model/` and the reports, which may be shared.
"""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from platformdirs import user_cache_path

from lookalike.console import note, warn
from lookalike.errors import LookalikeError, without_names
from lookalike.storage.atomic import RUN_MARKER, is_unfinished, private_folder, remove, write_bytes, write_text
from lookalike.storage.cache import LABEL_EDITS, MASK_EDITS, Cache
from lookalike.storage.manifest import Manifest
from lookalike.storage.versions import read_json, write_json

MARKER = RUN_MARKER
LOCK = ".lock"
CLASS_NAMES = "class-names.json"


CACHE_RECORD = "caches.json"
_CACHE_VARIABLE = "LOOKALIKE_CACHE"


class RunFolder:
    """The paths of the files in a run's folder, and access to the run's manifest."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.marker = self.path / MARKER
        self.config = self.path / "config.toml"
        self.split = self.path / "split.csv"
        self.history = self.path / "history.csv"
        self.tensorboard_log = self.path / "tensorboard"
        self.card = self.path / "model-card.md"
        self.checkpoint = self.path / "checkpoint.safetensors"
        self.learner_checkpoints = self.path / "learner-checkpoints"
        self.model = self.path / "model"
        self.predictor = self.model / "predictor.safetensors"
        self.untrained = self.path / "untrained"
        self.metrics = self.path / "metrics.json"
        self.predictions = self.path / "predictions.csv"
        self.report = self.path / "report.html"
        self.inspection = self.path / "inspection.html"
        self.inspection_findings = findings_beside(self.inspection)
        self.audit = self.path / "audit"
        self.plots = self.path / "figures"
        self.gallery = self.path / "gallery"
        self.clusters = self.path / "clusters"
        self.segmenter = self.path / "segmenter"
        self.segmenter_checkpoint = self.path / "segmenter-checkpoint.safetensors"
        self.learned_masks = self.path / "learned-masks.txt"
        self.mask_metrics = self.path / "mask-metrics.json"
        self.mask_comparison = self.path / "mask-comparison"
        self.label_edits = self.path / LABEL_EDITS
        self.mask_edits = self.path / MASK_EDITS
        self.shared_cases = self.path / "shared-cases.csv"
        self.replaced = self.path / "replaced"

    def checkpoint_of(self, learner: int) -> Path:
        """Return the checkpoint file of the first learner, whose number is 0, or of an added learner."""
        return self.learner_checkpoints / f"{learner + 1}.safetensors" if learner else self.checkpoint

    def read_manifest(self) -> Manifest:
        if not self.marker.exists():
            raise LookalikeError(f"{self.path} is not a run. Give a folder that `lookalike run` or `train` wrote.")
        try:
            return Manifest.from_json(read_json(self.marker, "run"))
        except (KeyError, TypeError) as error:
            raise LookalikeError(f"{self.marker} is damaged ({error}). Restore it from a copy.") from error

    def write_manifest(self, manifest: Manifest) -> None:
        write_json(self.marker, "run", manifest.to_json())

    def update_manifest(self, **changes: Any) -> None:
        """Change the named fields of the stored manifest. The caller holds the run's lock."""
        self.write_manifest(replace(self.read_manifest(), **changes))

    def warnings_for_results(self, more: Iterable[str] = ()) -> list[str]:
        """Return the run's warnings and the `more` warnings without repeats, and with file names and ids removed."""
        return list(dict.fromkeys(map(without_names, [*self.read_manifest().warnings, *more])))

    @property
    def hides_names(self) -> bool:
        """Whether the run was trained, or ever evaluated, with --hide-names. It is False for a bare `model/` folder."""
        return self.marker.exists() and self.read_manifest().hide_names

    def require_model(self) -> None:
        self.read_manifest()
        if not self.model.exists():
            raise LookalikeError(f"{self.path} has no model yet. Finish its training with --resume.")

    def check_can_start(self, overwrite: bool) -> None:
        """Raise an error unless a new run may be written to this folder."""
        if self.path.is_file():
            raise LookalikeError(f"{self.path} is a file. Give -o a new folder.")
        if not self.path.exists() or all(entry.name == LOCK or is_unfinished(entry) for entry in self.path.iterdir()):
            return
        if not self.marker.exists():
            raise LookalikeError(f"{self.path} already exists and holds files that are not a run. Choose another -o.")
        if not overwrite:
            resume = "" if self.model.exists() else "--resume to continue it, or "
            raise LookalikeError(f"{self.path} already exists. Choose another -o, or pass {resume}--overwrite.")

    def set_old_run_aside(self) -> None:
        """Clear the folder for a new run, touching only the files that lookalike wrote.

        The files of a finished run are moved to `replaced/`, where they stay until the new run has a model.
        """
        finished = self.model.exists()
        if self.label_edits.exists():
            warn(
                f"The labels that were edited on the page stay, in {self.label_edits}. The new gallery shows them for "
                "the same pictures, but the training uses only the labels in its data. "
                "To discard the edited labels, delete that file."
            )
        if self.mask_edits.exists():
            note(f"The masks that were accepted on the page stay, in {self.mask_edits}. `segment train` uses them.")
        if finished:
            if (self.replaced / self.model.name).exists():
                remove(self.replaced)
            write_bytes(self.replaced / MARKER, self.marker.read_bytes())
        records = self.split, self.history, self.tensorboard_log, self.card, self.metrics, self.predictions
        pages = self.report, self.inspection, self.inspection_findings, self.audit
        masks = self.segmenter_checkpoint, self.segmenter, self.learned_masks, self.mask_metrics, self.mask_comparison
        others = self.plots, self.untrained, self.gallery, self.clusters
        # With this order, and with the manifest left in place, the same command can continue after being killed at any
        # point.
        checkpoints = self.checkpoint, self.learner_checkpoints
        for entry in (*checkpoints, self.config, *records, *pages, *masks, *others, self.model):
            if finished and entry.exists():
                remove(self.replaced / entry.name)
                entry.rename(self.replaced / entry.name)
            else:
                remove(entry)

    def stamp(self) -> list[int | None]:
        """Return the modification times of the config, checkpoint and model, which change when a training writes."""
        return [
            path.stat().st_mtime_ns if path.exists() else None for path in (self.config, self.checkpoint, self.model)
        ]


def drop_stored_mask_names(run: RunFolder) -> None:
    """Rewrite the stored mask metrics in the current format, which removes the file paths that old releases listed."""
    if run.mask_metrics.exists():
        write_json(run.mask_metrics, "mask metrics", read_json(run.mask_metrics, "mask metrics"))


def findings_beside(inspection: Path) -> Path:
    return inspection.with_name(f"{inspection.stem}-findings.csv")


@contextmanager
def locked(folder: Path, wait: bool = False) -> Iterator[None]:
    """Hold the folder's write lock during the block.

    If another command holds the lock, this raises an error, or waits for the lock if `wait` is set.
    """
    lock = FileLock(folder / LOCK, timeout=0)
    try:
        private_folder(folder, is_ours=True)
        lock.acquire()
    except Timeout:
        if not wait:
            raise LookalikeError(
                f"Another command is writing {folder}. Wait for it to end, or choose another folder."
            ) from None
        note(f"Waiting for another command that is writing {folder}.")
        lock.acquire(timeout=-1)
    except OSError as error:
        raise LookalikeError(f"Cannot write {folder}: {error.strerror}.") from error
    try:
        yield
    finally:
        lock.release()


@dataclass(frozen=True)
class _CacheRecord:
    """The content of a run's `caches.json`, which says which caches may hold the run's images."""

    training: str | None = None
    """The folder of the cache that the run was trained with, unless that was the user's default cache."""
    was_given: bool = False
    """Whether the training's cache was given with `--cache-dir`. If not, a new `LOOKALIKE_CACHE` overrules it."""
    used: list[str] = field(default_factory=list)
    """The folder of every cache that a command has used for this run."""


def cache_of(run: RunFolder, cache_dir: str | Path | None = None) -> Cache:
    """Return the cache in `cache_dir` if that is given, and otherwise the cache that the run was trained with.

    The cache is recorded in the run, so that `lookalike remove` can erase images from it. `run` may also be a `model/`
    folder, or may not exist yet.
    """
    record = _read_cache_record(run)
    if not cache_dir and record.training and (record.was_given or not os.environ.get(_CACHE_VARIABLE)):
        if Path(record.training).parent.is_dir():
            cache_dir = record.training
        else:
            warn(f"The run's cache {record.training} is not on this machine, so the default cache is used.")
    cache = Cache(cache_dir)
    if run.marker.exists() and (folder := _absolute(cache.folder)) not in record.used:
        with suppress(LookalikeError):  # The run may be read-only.
            _write_cache_record(run, replace(record, used=[*record.used, folder]))
    return cache


def record_training_cache(run: RunFolder, cache: Cache) -> None:
    """Record the cache as the one that the run is trained with.

    Earlier caches stay on record, since they may still hold the run's images.
    """
    record, folder = _read_cache_record(run), _absolute(cache.folder)
    from_environment = bool(os.environ.get(_CACHE_VARIABLE)) and folder == _absolute(os.environ[_CACHE_VARIABLE])
    training = None if folder == _absolute(user_cache_path("lookalike")) else folder
    was_given = not from_environment or (record.was_given and record.training == folder)
    _write_cache_record(run, _CacheRecord(training, was_given, list(dict.fromkeys([*record.used, folder]))))


def caches_holding(run: RunFolder, cache_dir: str | Path | None = None) -> list[Cache]:
    """Return every cache that may hold the run's images: the recorded caches, the default cache and `cache_dir`."""
    record = _read_cache_record(run)
    if absent := [folder for folder in record.used if not Path(folder).is_dir()]:
        warn(
            f"The run has used a cache that is not there now, so nothing is erased from it: {', '.join(absent)}. "
            "If it was moved or is not mounted, empty it with `lookalike cache clear --cache-dir FOLDER`."
        )
    folders = [*record.used, os.environ.get(_CACHE_VARIABLE) or user_cache_path("lookalike"), cache_dir]
    distinct = dict.fromkeys(_absolute(folder) for folder in folders if folder)
    return [Cache(folder) for folder in distinct if Path(folder).is_dir()]


def _absolute(folder: str | Path) -> str:
    return str(Path(folder).expanduser().resolve())


def _read_cache_record(run: RunFolder) -> _CacheRecord:
    file = run.path / CACHE_RECORD
    try:
        return _CacheRecord(**json.loads(file.read_bytes())) if file.is_file() else _CacheRecord()
    except (OSError, TypeError, ValueError) as error:
        raise LookalikeError(f"Cannot read {file}. Delete it, and give the run's cache as --cache-dir.") from error


def _write_cache_record(run: RunFolder, record: _CacheRecord) -> None:
    write_text(run.path / CACHE_RECORD, json.dumps(asdict(record), indent=2))
