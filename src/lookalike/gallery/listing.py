"""The cases that a folder or table lists, reconciled with those that a gallery has."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from lookalike.console import note
from lookalike.data.cases.stack import stamp_of
from lookalike.data.dataset import Dataset
from lookalike.data.images.archives import file_of
from lookalike.data.labels import LabelKind
from lookalike.data.labels.text import folded
from lookalike.data.patients import key_mark, known_forms
from lookalike.data.tables.cells import column_key
from lookalike.data.tables.ids import spelling_key
from lookalike.errors import some_of
from lookalike.gallery.case import GalleryCase


def cases_of(dataset: Dataset, source: Path) -> list[GalleryCase]:
    sources = frozenset([str(source)])
    return [
        GalleryCase(
            str(one.path),
            one.label,
            one.group,
            one.digest,
            str(stamp_of(one.input)),
            sources,
            dataset.kept.get(one.path, {}),
            one.images,
        )
        for one in dataset.cases
    ]


def in_known_spelling(
    cases: list[GalleryCase], stored: Iterable[GalleryCase], classes: Iterable[str], kind: LabelKind
) -> list[GalleryCase]:
    """So that `Age` in one table and `age` in another are one column, and likewise for labels and groups."""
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
    """A folder may be named after a patient, so unless the user says otherwise only known classes become labels."""
    doubtful = {case.label for case in cases} - {""} - (known if wanted is None else set())
    if wanted or not doubtful:
        return cases
    if wanted is None:
        note(f"No known class, so no label without --folder-labels: {some_of(sorted(doubtful))}.")
    return [replace(case, label="") if case.label in doubtful else case for case in cases]


def updated(old: GalleryCase, new: GalleryCase, mirrors: bool = False) -> GalleryCase:
    """What the data do not say about an image stays as it was, unless the gallery `mirrors` them."""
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


def no_longer_listed(unlisted: Iterable[GalleryCase], source: Path) -> list[GalleryCase]:
    """Those that have left this source, each with the sources that still hold it. A deleted file has none."""
    left = []
    for case in unlisted:
        if str(source) in case.sources or Path(case.path).is_relative_to(source):
            others = case.sources - {str(source)} if file_of(Path(case.path)).exists() else frozenset()
            left.append(replace(case, sources=others))
    return left
