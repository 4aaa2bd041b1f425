"""The `index` command, and the gallery that `run` fills."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from lookalike.console import note, progress_bar, warn
from lookalike.data.dataset import Dataset
from lookalike.data.image_cache import stamp
from lookalike.data.image_files import absolute
from lookalike.data.reading import read_dataset, with_columns_of
from lookalike.data.settings import DataSettings
from lookalike.errors import some_of
from lookalike.gallery.case import Case, as_jpeg
from lookalike.gallery.store import Gallery
from lookalike.models.network import Network
from lookalike.storage.cache import Cache
from lookalike.storage.run_folder import RunFolder, locked
from lookalike.training.config import read_config
from lookalike.training.devices import Runtime
from lookalike.training.inference import Encoded
from lookalike.workflows.embedding import encode_pictures, encode_rows, identity, read_pictures
from lookalike.workflows.opening import open_own_data
from lookalike.workflows.settling import keep_validation, settle

_CASES_IN_A_TRANSACTION = 512


@dataclass
class Changes:
    """Paths."""

    added: list[str] = field(default_factory=list)
    updated: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    unchanged: int = 0


def index(run: RunFolder, network: Network, data: DataSettings, prune: bool, dry_run: bool) -> Changes:
    run.require_model()
    settings = with_columns_of(read_config(run.config).data, data)
    source, dataset = absolute(settings.source), read_dataset(settings, labelled=False)
    with locked(run.path, wait=True):
        update = _Update(run, network, dataset.skipped, dry_run)
        if source.is_dir():
            _drop_doubtful_labels(dataset, update.stored, network)
        listed = [_updated(update.stored.get(case.path), case) for case in _cases_of(dataset, source)]
        update.apply(listed)
        gallery, changes = update.gallery, update.changes
        changes.removed = _vanished(update.stored, listed, source) if prune else []
        if gallery is not None and not dry_run:
            if changes.removed:
                gallery.remove([update.stored[path].id for path in changes.removed])
            settle(gallery, run, network)
    if gallery is None and not dry_run:
        dataset.drop_skipped()
    elif dataset.skipped:
        listing = some_of(f"{name} ({reason})" for name, reason in dataset.skipped.items())
        warn(f"{len(dataset.skipped)} images could not be read and are skipped: {listing}.")
    return changes


def index_training_split(run: RunFolder, network: Network, cache: Cache) -> None:
    """The same for the run's own images, whose features are in the cache."""
    settings, runtime = read_config(run.config).data, Runtime(network.device, "float32")
    dataset, images = open_own_data(run, network, cache)
    dataset.kept = read_dataset(settings).kept if settings.keep_columns else {}
    rows, cases = dataset.rows("train"), _cases_of(dataset, absolute(settings.source))
    encoded = encode_rows(network, images, rows, runtime, cache)
    with locked(run.path, wait=True):
        gallery = Gallery.open_or_create(run.gallery, identity(network), encoded)
        for start in range(0, len(rows), 4 * _CASES_IN_A_TRANSACTION):
            part = slice(start, start + 4 * _CASES_IN_A_TRANSACTION)
            gallery.put([cases[row] for row in rows[part]], encoded[part], [as_jpeg(images[row]) for row in rows[part]])
        keep_validation(gallery, encode_rows(network, images, dataset.rows("val"), runtime, cache).appearances)
        settle(gallery, run, network)


def _cases_of(dataset: Dataset, source: Path) -> list[Case]:
    return [
        Case(
            str(one.path),
            one.label,
            one.group,
            one.digest,
            str(stamp(one.path)),
            str(source),
            dataset.kept.get(one.path, {}),
        )
        for one in dataset.samples
    ]


def _drop_doubtful_labels(dataset: Dataset, stored: dict[str, Case], network: Network) -> None:
    """A folder's name need not be a class. A new name labels only new images, and only beside other folders."""
    known = {*network.description.classes, *(case.label for case in stored.values())}
    names = {sample.label for sample in dataset.samples} - {""}
    dataset.samples = [
        sample
        if sample.label in known or (len(names) > 1 and str(sample.path) not in stored)
        else replace(sample, label="")
        for sample in dataset.samples
    ]
    if new := sorted({sample.label for sample in dataset.samples} - known - {""}):
        note(f"Taking these folders' names as new labels: {some_of(new)}.")


def _updated(old: Case | None, new: Case) -> Case:
    """What the data do not say about an image stays as it was."""
    if old is None:
        return new
    return replace(
        new,
        label=new.label or old.label,
        group=new.group or old.group,
        digest=old.digest,
        columns=old.columns | new.columns,
    )


def _vanished(stored: dict[str, Case], listed: list[Case], source: Path) -> list[str]:
    """Only among the cases of this folder or table, so that a run that has moved does not lose all others."""
    present = {case.path for case in listed}
    return [
        path
        for path, case in stored.items()
        if path not in present
        and (case.source == str(source) or (Path(path).is_relative_to(source) and not Path(path).exists()))
    ]


class _Update:
    """Brings the gallery up to date with a list of cases, a transaction at a time."""

    def __init__(self, run: RunFolder, network: Network, skipped: dict[str, str], dry_run: bool) -> None:
        self._run, self._network, self._skipped, self._dry_run = run, network, skipped, dry_run
        self._model, self.changes = identity(network), Changes()
        self.gallery = Gallery(run.gallery, self._model) if Gallery.exists(run.gallery) else None
        self.stored = {} if self.gallery is None else {case.path: case for case in self.gallery.cases()}

    def apply(self, listed: list[Case]) -> None:
        pending = [case for case in listed if case != self.stored.get(case.path)]
        with progress_bar("Indexing", len(pending)) as advance:
            for start in range(0, len(pending), _CASES_IN_A_TRANSACTION):
                self._store({case.path: case for case in pending[start : start + _CASES_IN_A_TRANSACTION]}, advance)
        readable = sum(case.path not in self._skipped for case in listed)
        self.changes.unchanged = readable - len(self.changes.added) - len(self.changes.updated)

    def _store(self, cases: dict[str, Case], advance: Callable[[float], None]) -> None:
        """Only a touched file is read, and only new content is embedded."""
        touched = [
            Path(path)
            for path, case in cases.items()
            if path not in self.stored or case.stamp != self.stored[path].stamp
        ]
        new_content, encoded, previews = [], [], []
        for batch in read_pictures(self._network, touched, self._skipped):
            fresh = [picture for picture in batch if picture.digest != cases[str(picture.path)].digest]
            new_content += [replace(cases.pop(str(picture.path)), digest=picture.digest) for picture in fresh]
            if fresh and not self._dry_run:
                encoded.append(encode_pictures(self._network, fresh))
                previews += [as_jpeg(picture.reduced) for picture in fresh]
            advance(len(batch))
        old_content = [case for path, case in cases.items() if path not in self._skipped]
        for case in new_content + old_content:
            if (old := self.stored.get(case.path)) is None:
                self.changes.added.append(case.path)
            elif replace(case, stamp=old.stamp, source=old.source) != old:
                self.changes.updated.append(case.path)
        if self._dry_run or not (new_content or old_content):
            return

        if self.gallery is None:
            self.gallery = Gallery.open_or_create(self._run.gallery, self._model, encoded[0])
        if old_content:
            old_encoded, old_previews = self.gallery.contents([case.id for case in old_content])
            encoded, previews = [*encoded, old_encoded], previews + old_previews
        self.gallery.put(new_content + old_content, Encoded.joining(encoded), previews)
