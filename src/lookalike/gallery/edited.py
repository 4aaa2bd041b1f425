"""A gallery with the users' label edits applied, and its labels as a table to train on."""

import tomllib
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from lancedb.expr import Expr, col

from lookalike.console import muted, warn
from lookalike.data.cases import as_case_files
from lookalike.data.class_names import ClassNames
from lookalike.data.joining import SERIES
from lookalike.data.patients import hash_kind, pseudonym
from lookalike.data.reading import read_dataset
from lookalike.data.settings import DataSettings
from lookalike.data.split_file import read_split
from lookalike.data.tables.ids import PATIENT, hash_kind_of_title, spelling_key
from lookalike.errors import LookalikeError, counted
from lookalike.gallery.maintenance import Memo
from lookalike.gallery.store import Gallery, GalleryCase
from lookalike.inference.description import Description
from lookalike.io.tables import column_key
from lookalike.storage.label_log import LabelLog
from lookalike.storage.run_folder import RunFolder
from lookalike.storage.shared_cases import is_case_number
from lookalike.storage.spreadsheet import csv_text

# The table reader gives these column names a meaning, so a kept column with such a name is renamed.
_RESERVED_COLUMNS = ("path", "label", "group", "split", "case", SERIES, "edited", "columns")


class EditedGallery(Gallery):
    """A gallery that shows the labels which users edited in place of the stored labels.

    Use this class only for reading. A writer would copy the edits into the gallery's table, where they could no longer
    be undone.
    """

    def __init__(self, run: RunFolder, model: str) -> None:
        super().__init__(run.gallery, model)
        self.log, self._memo = LabelLog(run.path), Memo()

    @property
    def state(self) -> Hashable:
        return self.version, self.log.state()

    def edited(self) -> dict[str, str]:
        """Return the new label of each edited case, by the case's id."""
        return {case_id: label for case_id, _, label in self._changes()}

    def stored(self, fields: list[str], where: Expr | None = None) -> pa.Table:
        """Return the given fields of the matching rows as the table stores them, without any label edits."""
        return super().select(fields, where)

    def select(self, fields: list[str], where: Expr | None = None) -> pa.Table:
        if "label" not in fields or not self.log.labels():
            return self.stored(fields, where)
        rows = self.stored(list(dict.fromkeys([*fields, "id", "digest"])), where)
        labels = pc.coalesce(self._edits_of(rows), rows["label"])
        return rows.drop_columns("label").append_column("label", labels).select(fields)

    def as_cases(self, rows: pa.Table) -> list[GalleryCase]:
        return self.with_edits(self.as_stored_cases(rows))

    def as_stored_cases(self, rows: pa.Table) -> list[GalleryCase]:
        return super().as_cases(rows)

    def with_edits(self, cases: list[GalleryCase]) -> list[GalleryCase]:
        labels = self.log.labels()
        return [replace(case, label=labels[case.picture]) if case.picture in labels else case for case in cases]

    def among(self, field: str, values: Sequence[str]) -> Expr:
        term = super().among(field, values)
        if field == "label" and (changes := self._changes()):
            wanted = set(values)
            if leaving := [case_id for case_id, old, new in changes if old in wanted and new not in wanted]:
                term &= ~col("id").isin(leaving)
            if joining := [case_id for case_id, old, new in changes if old not in wanted and new in wanted]:
                term |= col("id").isin(joining)
        return term

    def _changes(self) -> list[tuple[str, str, str]]:
        """Return the id, the stored label and the edited label of each edited case."""

        def changes() -> list[tuple[str, str, str]]:
            rows = self.stored(["id", "label", "digest"])
            columns = rows.select(["id", "label"]).append_column("new", self._edits_of(rows)).drop_null().to_pydict()
            return list(zip(*columns.values(), strict=True))

        return self._memo.get("changes", self.state, changes) if self.log.labels() else []

    def _edits_of(self, rows: pa.Table) -> pa.ChunkedArray:
        """Return the edited label of each row, or null for a row whose label was not edited."""
        labels, pictures = self.log.labels(), pc.if_else(pc.equal(rows["digest"], ""), rows["id"], rows["digest"])
        places = pc.index_in(pictures, pa.array(labels.keys(), pa.string()))
        return pc.take(pa.array(labels.values(), pa.string()), places)


@contextmanager
def watching_edits(run: RunFolder, model: str) -> Iterator[None]:
    """Compare the gallery before and after the block, and warn about the label edits that the change affects.

    An edit is affected if its image has changed or left the gallery, or if newly indexed data give the image a
    different label.
    """
    if not (run.label_edits.exists() and Gallery.exists(run.gallery)):
        yield
        return
    gallery = EditedGallery(run, model)
    edits = gallery.log.labels()

    def stored_labels() -> set[tuple[str, str]]:
        rows = gallery.stored(["digest", "label"]).to_pydict()
        return {pair for pair in zip(rows["digest"], rows["label"], strict=True) if pair[0] in edits}

    before = stored_labels()
    yield
    after = stored_labels()
    if gone := dict(before).keys() - dict(after).keys():
        warn(
            f"{counted(len(gone), 'picture with an edited label has', 'pictures with an edited label have')} changed "
            "or left the gallery. The edited labels are kept, and will apply again if the same pictures are indexed "
            "again."
        )
    if overruled := {digest for digest, label in after - before if label not in ("", edits[digest])}:
        warn(
            f"The indexed data give {counted(len(overruled), 'picture')} another label than the one entered on the "
            "web page. The gallery goes on using the labels that were entered on the page."
        )


@dataclass(frozen=True)
class LabelTable:
    """A run's cases with their current labels, as a table that a new training can read."""

    rows: list[dict[str, Any]]
    """The table's rows, one for each image file."""
    flags: list[str]
    """The flags with which `lookalike run` reads this table with the original run's data, split and privacy settings.
    """
    strays: int
    """The number of images that have an edited label but are no longer in the run."""

    @property
    def text(self) -> str:
        return csv_text(self.rows, ["path", "label"], is_input=True)


def label_table(run: RunFolder, gallery: EditedGallery, model: Description) -> LabelTable:
    """Return the run's cases with their edited labels, as a table to train on.

    The validation and test images are added from the run's split, because the gallery usually lacks them.
    """
    cases, edits, split = {case.path: case for case in gallery.cases()}, gallery.log.labels(), read_split(run.split)
    settings = DataSettings(**tomllib.loads(run.config.read_text(encoding="utf-8"))["data"])
    held_out = [held for held in split.cases if held.split in ("val", "test") and str(held.path) not in cases]
    kept_cells = _kept_cells(run, settings) if held_out else {}
    for held in held_out:
        label, columns = edits.get(held.digest, held.label), kept_cells.get(held.path, {})
        cases[str(held.path)] = GalleryCase(
            str(held.path), label, held.group, held.digest, columns=columns, images=held.images
        )
    has_groups = any(case.group for case in cases.values())
    has_cases = bool(cases) and all(case.images for case in cases.values())
    kept = {name: f"kept_{name}" if column_key(name) in _RESERVED_COLUMNS else name for name in gallery.kept_columns()}
    is_by_column = has_cases and (model.cases.by or "").casefold() != SERIES
    spellings = {spelling_key(name): name for name in model.classes}

    def in_one_spelling(label: str) -> str:
        return model.label_kind.respelt(label, lambda name: spellings.setdefault(spelling_key(name), name))

    def stored_form(group: str) -> str:
        """An earlier release may have stored plain patient ids, which must not pass into a new run."""
        is_plain_id = group and hash_kind_of_title(settings.group or "") == PATIENT and not hash_kind(group)
        return pseudonym(group) if is_plain_id else group

    groups = {group: stored_form(group) for group in {case.group for case in cases.values()}}
    rows = [
        {"path": str(file), "label": in_one_spelling(case.label)}
        | ({"group": groups[case.group]} if has_groups else {})
        | ({"case": number} if is_by_column else {})
        | {"edited": case.picture in edits}
        | {title: case.columns.get(name, "") for name, title in kept.items()}
        for number, (_, case) in enumerate(sorted(cases.items()), 1)
        for file in ([case.path] if is_case_number(case.path) else as_case_files(case.input).members)
    ]
    flags = {
        # A kept column of the old labels must not be taken for the edited ones by --start-from.
        "--label": "label" * (column_key(settings.label or "") in map(column_key, kept.values())),
        **model.label_kind.flags(),
        "--case": ("case" if is_by_column else SERIES) if has_cases else "none" * settings.has_no_cases,
        "--tile-size": str(settings.tile_size or ""),
        "--microns-per-pixel": str(settings.microns_per_pixel or ""),
        "--slide-microns": str(settings.slide_microns or ""),
        "--frames-per-second": str(settings.frames_per_second or ""),
        "--window": ",".join(f"{value:g}" for value in model.views.window or ()),
        "--group": "none" if settings.has_no_groups else "group" * has_groups,
        "--keep-columns": ",".join(kept.values()),
        "--split-from": str(run.path) * any(held.split in ("val", "test") for held in split.cases),
    }
    if names := ClassNames.read(run.model).of(model.classes):
        flags["--class-names"] = ",".join(f"{label}={name}" for label, name in names.items())
    # A value such as the lung window's -600,1500 would be taken for a flag if it stood alone.
    words = [[f"{flag}={value}"] if value.startswith("-") else [flag, value] for flag, value in flags.items() if value]
    strays = len(edits.keys() - {case.picture for case in cases.values()})
    return LabelTable(rows, [*chain.from_iterable(words), *["--hide-names"] * run.hides_names], strays)


def _kept_cells(run: RunFolder, settings: DataSettings) -> dict[Path, dict[str, str]]:
    """Read the values of the kept columns from the run's source table, and return them by image path.

    They are needed for the validation and test images, which are not in the gallery.
    """
    # The data may still list withdrawn images, which must not be read again.
    if not settings.keep_columns or run.read_manifest().withdrawn:
        return {}
    try:
        with muted():
            return read_dataset(settings).kept
    except LookalikeError as error:
        warn(f"The --keep-columns values are left blank for the validation and test images. {error}")
        return {}
