"""Bringing a gallery up to date with a list of cases, a transaction at a time."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from lookalike.console import progress_bar
from lookalike.data.batches import read_pictures
from lookalike.data.images.pictures import as_jpeg
from lookalike.gallery import listing
from lookalike.gallery.case import Case
from lookalike.gallery.store import Gallery
from lookalike.models.encoder import Encoded, Encoder
from lookalike.storage.run_folder import RunFolder

CASES_IN_A_TRANSACTION = 512


@dataclass
class Changes:
    """Paths."""

    added: list[str] = field(default_factory=list)
    updated: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    unchanged: int = 0


class Update:
    def __init__(self, run: RunFolder, encoder: Encoder, skipped: dict[str, str], dry_run: bool) -> None:
        self._run, self._encoder, self._skipped, self._dry_run = run, encoder, skipped, dry_run
        self._model, self.changes = encoder.identity, Changes()
        self.gallery = Gallery(run.gallery, self._model) if Gallery.exists(run.gallery) else None
        self.stored = {} if self.gallery is None else {case.path: case for case in self.gallery.cases()}
        self._paths_by_digest: dict[str, list[str]] = defaultdict(list)
        for case in self.stored.values():
            self._paths_by_digest[case.digest].append(case.path)

    def apply(self, listed: list[Case]) -> None:
        pending = [case for case in listed if case != self.stored.get(case.path)]
        with progress_bar("Indexing", len(pending)) as advance:
            for chunk in transactions(pending):
                self._store({case.path: case for case in chunk}, advance)
        readable = sum(case.path not in self._skipped for case in listed)
        self.changes.unchanged = readable - len(self.changes.added) - len(self.changes.updated)

    def prune(self, left: list[Case]) -> None:
        self.changes.removed = [case.path for case in left if not case.sources]
        if self.gallery is None or self._dry_run:
            return
        for chunk in transactions([case for case in left if case.sources and case != self.stored[case.path]]):
            self.gallery.put(chunk, *self.gallery.contents([case.id for case in chunk]))
        if self.changes.removed:
            self.gallery.remove([case.id for case in left if not case.sources])

    def _store(self, cases: dict[str, Case], advance: Callable[[float], None]) -> None:
        """Only a touched file is read, and only new content is embedded."""
        earlier = {path: self.stored[path] for path in cases if path in self.stored}
        touched = [
            Path(path) for path, case in cases.items() if path not in earlier or case.stamp != earlier[path].stamp
        ]
        new_content, encoded, previews = [], [], []
        for batch in read_pictures(self._encoder.views, touched, self._skipped):
            for picture in batch:
                if (path := str(picture.path)) not in earlier and (moved := self._take_moved(picture.digest)):
                    earlier[path] = moved
                    cases[path] = listing.updated(replace(moved, sources=frozenset()), cases[path])
            fresh = [picture for picture in batch if picture.digest != cases[str(picture.path)].digest]
            new_content += [replace(cases.pop(str(picture.path)), digest=picture.digest) for picture in fresh]
            if fresh and not self._dry_run:
                encoded.append(self._encoder.encode_images([picture.reduced for picture in fresh]))
                previews += [as_jpeg(picture.reduced) for picture in fresh]
            advance(len(batch))
        old_content = [case for path, case in cases.items() if path not in self._skipped]
        for case in new_content + old_content:
            if (old := earlier.get(case.path)) is None:
                self.changes.added.append(case.path)
            elif replace(case, stamp=old.stamp, sources=old.sources) != old:
                self.changes.updated.append(case.path)
        if self._dry_run or not (new_content or old_content):
            return

        if self.gallery is None:
            self.gallery = Gallery.open_or_create(self._run.gallery, self._model, encoded[0])
        if old_content:
            old_encoded, old_previews = self.gallery.contents([earlier[case.path].id for case in old_content])
            encoded, previews = [*encoded, old_encoded], previews + old_previews
        replaced = [old.id for path, old in earlier.items() if old.path != path]
        self.gallery.put(new_content + old_content, Encoded.joining(encoded), previews, replaced)

    def _take_moved(self, digest: str) -> Case | None:
        """A stored case with this content whose file is gone."""
        gone = (
            path for path in self._paths_by_digest.get(digest, []) if path in self.stored and not Path(path).exists()
        )
        return self.stored.pop(next(gone, ""), None)


def transactions(cases: list[Case]) -> Iterator[list[Case]]:
    return (cases[start : start + CASES_IN_A_TRANSACTION] for start in range(0, len(cases), CASES_IN_A_TRANSACTION))
