"""Bringing a gallery up to date with a list of cases, or with files that have moved."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from lookalike.console import note, progress_bar
from lookalike.data.cases import files_of, stamp_of
from lookalike.data.dataset import Dataset
from lookalike.data.labels import LabelKind
from lookalike.data.labels.text import folded
from lookalike.data.patients import key_mark, known_forms
from lookalike.data.split_file import Move
from lookalike.data.tables.ids import spelling_key
from lookalike.errors import some_of
from lookalike.gallery.maintenance import fragment_rows
from lookalike.gallery.stale import renew
from lookalike.gallery.store import Gallery, GalleryCase
from lookalike.inference.encoded import Encoded
from lookalike.inference.encoder import Encoder
from lookalike.io.archives import file_of
from lookalike.io.pictures import Picture, as_jpeg
from lookalike.io.reader import READER_VERSION
from lookalike.io.tables import column_key
from lookalike.storage.run_folder import RunFolder

CASES_IN_A_TRANSACTION, _CASES_IN_FIRST_WATCHED_TRANSACTION = 512, 32
_MOST_LOOKED_UP = 20_000
Watch = Callable[[int, int], None]
"""A progress callback, which receives the number of cases that are done and the total number of cases."""


@dataclass
class Changes:
    """The paths of the cases that an update added, updated and removed, and the number of unchanged cases."""

    added: list[str] = field(default_factory=list)
    updated: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    unchanged: int = 0


class Update:
    """One update of a gallery from a list of cases.

    It is stored in transactions, so a killed update keeps its progress.
    """

    def __init__(self, run: RunFolder, encoder: Encoder, skipped: dict[str, str], dry_run: bool, mirrors: bool) -> None:
        self._updated = partial(updated, mirrors=mirrors)
        self._run, self._encoder, self._skipped, self._dry_run = run, encoder, skipped, dry_run
        self._model, self.changes = encoder.identity, Changes()
        self.gallery = Gallery(run.gallery, self._model) if Gallery.exists(run.gallery) else None
        if self.gallery is not None:
            self.gallery.refuse_during_removal()
        self._moved: set[str] = set()
        self._digests: set[str] = set()

    def apply(self, listed: list[GalleryCase], watch: Watch | None = None) -> None:
        """Store the listed cases that are new or changed, and embed any stale cases again."""
        pending, stored = self._pending(listed)
        if self.gallery is not None and len(pending) > len(stored):
            self._digests = set(self.gallery.select(["digest"])["digest"].to_pylist())
        done = len(listed) - len(pending)
        with progress_bar("Indexing", len(pending)) as bar:

            def advance(count: int) -> None:
                nonlocal done
                bar(count)
                if watch:
                    watch(done := done + count, len(listed))

            first = _CASES_IN_FIRST_WATCHED_TRANSACTION if watch else CASES_IN_A_TRANSACTION
            for part in transactions(len(pending), self._count() + len(pending) - len(stored), first):
                self._store({case.path: case for case in pending[part]}, stored, advance)
        changes = self.changes
        if self.gallery is not None:
            renewal = renew(self.gallery, self._run, self._encoder, self._dry_run)
            changes.updated, changes.removed = list(dict.fromkeys(changes.updated + renewal.renewed)), renewal.removed
        changed = {*changes.added, *changes.updated, *changes.removed}
        changes.unchanged = sum(case.path not in self._skipped and case.path not in changed for case in listed)

    def prune(self, listed: list[GalleryCase], source: Path) -> list[GalleryCase]:
        """Remove `source` from the sources of the cases that it no longer lists.

        Returns the cases that are left without any source, which the caller must erase.
        """
        if self.gallery is None:
            return []
        present = self._moved.union(case.path for case in listed)
        stored = {case.path: case for case in self.gallery.each_case() if case.path not in present}
        left = _no_longer_listed(stored.values(), source)
        staying = [] if self._dry_run else [case for case in left if case.sources and case != stored[case.path]]
        for part in transactions(len(staying), self._count()):
            self.gallery.put(staying[part], *self.gallery.contents([case.id for case in staying[part]]))
        self.changes.removed += [case.path for case in left if not case.sources]
        return [case for case in left if not case.sources]

    def _pending(self, listed: list[GalleryCase]) -> tuple[list[GalleryCase], dict[str, GalleryCase]]:
        """Return the new and changed cases as they are to be stored, and the old form of the changed cases by path."""
        pending, stored = {case.path: case for case in listed}, {}
        for old in self._stored(listed):
            if old.path not in pending:
                continue
            if (merged := self._updated(old, pending[old.path])) == old:
                del pending[old.path]
            else:
                pending[old.path], stored[old.path] = merged, old
        return list(pending.values()), stored

    def _stored(self, listed: list[GalleryCase]) -> Iterable[GalleryCase]:
        """Return the stored form of the listed cases, possibly along with other cases.

        For a long list the whole gallery is returned, since a filter that names very many ids is far slower than
        reading all.
        """
        if self.gallery is None:
            return []
        if len(listed) > _MOST_LOOKED_UP:
            return self.gallery.each_case()
        return self.gallery.cases_with("id", [case.id for case in listed])

    def _count(self) -> int:
        return 0 if self.gallery is None else len(self.gallery)

    def _store(
        self, cases: dict[str, GalleryCase], stored: dict[str, GalleryCase], advance: Callable[[int], None]
    ) -> None:
        """Store the cases in one transaction.

        A file is read only if it is new or its size or times have changed, and is embedded only if its content is new.
        """
        earlier = {path: stored[path] for path in cases if path in stored}
        touched = [
            case.input for path, case in cases.items() if path not in earlier or case.stamp != earlier[path].stamp
        ]
        new_content: list[GalleryCase] = []

        def needs_embedding(batch: list[Picture]) -> list[bool]:
            """Return whether each picture of the batch must be embedded.

            This also recognises files that have moved, and transfers the cases with new content from `cases` to
            `new_content`.
            """
            new = [picture for picture in batch if str(picture.path) not in earlier]
            gone = self._gone({picture.digest: cases[str(picture.path)] for picture in new})
            for picture in batch:
                if (path := str(picture.path)) not in earlier and gone[picture.digest]:
                    earlier[path] = moved = gone[picture.digest].pop(0)
                    self._moved.add(moved.path)
                    cases[path] = self._updated(replace(moved, sources=frozenset()), cases[path])
            needed = []
            for picture in batch:
                case = cases[str(picture.path)]
                # A case of many images is always embedded again, since its digest ignores the names and the order of
                # its images, which the gallery also stores.
                if is_new := picture.digest != case.digest or bool(case.images):
                    new_content.append(replace(cases.pop(case.path), digest=picture.digest, reader=READER_VERSION))
                needed.append(is_new and not self._dry_run)
            advance(len(batch))
            return needed

        encoded, previews = [], []
        for pictures, of_batch in self._encoder.encode_items(touched, self._skipped, needs_embedding):
            encoded.append(of_batch)
            previews += [as_jpeg(picture.reduced) for picture in pictures]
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
        are_new = not earlier
        self.gallery.put(new_content + old_content, Encoded.joining(encoded), previews, replaced, are_new)

    def _gone(self, new: dict[str, GalleryCase]) -> dict[str, list[GalleryCase]]:
        """Return, for the digest of each new case, the stored cases that it may have been moved from.

        These are the cases with that digest whose file no longer exists, and that no other new file has claimed. A case
        of many images also counts if the same files are now listed under another name, such as that of their folder.
        """
        gone: dict[str, list[GalleryCase]] = {digest: [] for digest in new}
        # A lookup reads the whole table, so only digests that are known to be in the gallery are looked up.
        known = [digest for digest in new if digest in self._digests]
        for case in [] if self.gallery is None else self.gallery.cases_with("digest", known):
            is_renamed = case.images and set(files_of(case.input)) == set(files_of(new[case.digest].input))
            if case.path not in self._moved and (is_renamed or not file_of(Path(case.path)).exists()):
                gone[case.digest].append(case)
        return gone


def transactions(count: int, gallery_size: int, first: int = CASES_IN_A_TRANSACTION) -> Iterator[slice]:
    """Yield slices that divide `count` cases into transactions, whose size grows from `first` by doubling.

    Each transaction becomes a Lance fragment, so none is larger than the fragment size for `gallery_size` cases.
    """
    largest, start = min(CASES_IN_A_TRANSACTION, fragment_rows(gallery_size)), 0
    while start < count:
        yield slice(start, start := start + min(largest, max(first, start)))


def cases_of(dataset: Dataset, source: Path) -> list[GalleryCase]:
    """Convert a data set's cases to gallery cases, recording `source` as the folder or table that lists them."""
    sources = frozenset([str(source)])
    return [
        GalleryCase(
            str(case.path),
            case.label,
            case.group,
            case.digest,
            str(stamp_of(case.input)),
            sources,
            dataset.kept.get(case.path, {}),
            case.images,
        )
        for case in dataset.cases
    ]


def in_known_spelling(
    cases: list[GalleryCase], stored: Iterable[GalleryCase], classes: Iterable[str], kind: LabelKind
) -> list[GalleryCase]:
    """Return the cases with their labels, groups and column names spelt as the gallery already spells them.

    For example, `Age` in one table and `age` in another become one column.
    """
    stored = list(stored)
    labels = {spelling_key(label): label for label in [*sorted(kind.named(case.label for case in stored)), *classes]}
    groups = {folded(case.group): case.group for case in stored}
    forms = known_forms((case.group for case in cases), (case.group for case in stored))
    groups |= {folded(group): form for group, form in forms.items()}
    columns = {column_key(name): name for case in stored[:1] for name in case.columns}
    return [
        replace(
            case,
            label=kind.respelt(case.label, lambda name: labels.setdefault(spelling_key(name), name)),
            group=groups.setdefault(folded(case.group), case.group),
            columns={
                columns.get(column_key(name), name): forms.get(value, value) if key_mark(value) else value
                for name, value in case.columns.items()
            },
        )
        for case in cases
    ]


def without_doubtful_labels(cases: list[GalleryCase], known: set[str], wanted: bool | None) -> list[GalleryCase]:
    """Return the cases without the labels that came from folder names and are not `known` classes.

    A folder may be named after a patient, so this is the default. If `wanted` is True all labels are kept, and if it is
    False none are.
    """
    doubtful = {case.label for case in cases} - {""} - (known if wanted is None else set())
    if wanted or not doubtful:
        return cases
    if wanted is None:
        note(
            "These folder names are not known classes, so their images get no label unless you pass --folder-labels: "
            f"{some_of(sorted(doubtful))}."
        )
    return [replace(case, label="") if case.label in doubtful else case for case in cases]


def updated(old: GalleryCase, new: GalleryCase, mirrors: bool = False) -> GalleryCase:
    """Merge a newly listed case with its stored form, and return the case to store.

    If the new data give no label or no group, the stored value is kept, unless the gallery `mirrors` the data exactly.
    """
    label, group = (new.label, new.group) if mirrors else (new.label or old.label, new.group or old.group)
    return replace(
        new,
        label=label,
        group=group,
        digest=old.digest,
        reader=old.reader,
        sources=old.sources | new.sources,
        columns=old.columns | new.columns,
    )


def _no_longer_listed(unlisted: Iterable[GalleryCase], source: Path) -> list[GalleryCase]:
    """Return the unlisted cases that used to belong to `source`, each with only the sources that still list it.

    A case whose file was deleted is returned with no sources.
    """
    left = []
    for case in unlisted:
        if str(source) in case.sources or Path(case.path).is_relative_to(source):
            others = case.sources - {str(source)} if file_of(Path(case.path)).exists() else frozenset()
            left.append(replace(case, sources=others))
    return left


def move_cases(gallery: Gallery, move: Move) -> int:
    """Update the paths of the cases whose files have moved, and return how many cases moved.

    Their file stamps are cleared, so that the next `lookalike index` checks their content.
    """
    stored = {case.path: case for case in gallery.cases()}
    moving: list[tuple[str, GalleryCase]] = []
    for case in stored.values():
        if (path := str(move.image(case.path, case.digest))) != case.path:
            moved = replace(case, path=path, stamp="", sources=frozenset(str(move(source)) for source in case.sources))
            # If the new path has been indexed already, the label, group and columns that it got then take precedence.
            if (there := stored.get(path, moved)).digest == case.digest:
                moving.append((case.id, updated(moved, there)))
    for part in transactions(len(moving), len(stored)):
        ids, cases = zip(*moving[part], strict=True)
        gallery.put(cases, *gallery.contents(ids), replaced=ids)
    return len(moving)
