"""A gallery as its readers see it: with the labels that users gave in place of the stored ones."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc
from lancedb.expr import Expr, col

from lookalike.console import warn
from lookalike.gallery.case import GalleryCase
from lookalike.gallery.memo import Memo
from lookalike.gallery.store import Gallery
from lookalike.storage.label_log import LabelLog
from lookalike.storage.run_folder import RunFolder


class EditedGallery(Gallery):
    """Not for writers, through whom an edit would enter the table, where no undo reaches it."""

    def __init__(self, run: RunFolder, model: str) -> None:
        super().__init__(run.gallery, model)
        self.log, self._memo = LabelLog(run.path), Memo()

    @property
    def state(self) -> Hashable:
        return self.version, self.log.state()

    def edited(self) -> dict[str, str]:
        """By id, the label of each case with an edit."""
        return {one: label for one, _, label in self._changes()}

    def stored(self, fields: list[str], where: Expr | None = None) -> pa.Table:
        """As `select`, without the edits."""
        return super().select(fields, where)

    def select(self, fields: list[str], where: Expr | None = None) -> pa.Table:
        if "label" not in fields or not self.log.labels():
            return self.stored(fields, where)
        rows = self.stored(list(dict.fromkeys([*fields, "id", "digest"])), where)
        labels = pc.coalesce(self._edits_of(rows), rows["label"])
        return rows.drop_columns("label").append_column("label", labels).select(fields)

    def as_cases(self, rows: pa.Table) -> list[GalleryCase]:
        cases, labels = super().as_cases(rows), self.log.labels()
        return [replace(case, label=labels[case.picture]) if case.picture in labels else case for case in cases]

    def among(self, field: str, values: Sequence[str]) -> Expr:
        term = super().among(field, values)
        if field == "label" and (changes := self._changes()):
            wanted = set(values)
            if leaving := [one for one, old, new in changes if old in wanted and new not in wanted]:
                term &= ~col("id").isin(leaving)
            if joining := [one for one, old, new in changes if old not in wanted and new in wanted]:
                term |= col("id").isin(joining)
        return term

    def _changes(self) -> list[tuple[str, str, str]]:
        """Each edited case's id, its stored label and its new one."""

        def changes() -> list[tuple[str, str, str]]:
            rows = self.stored(["id", "label", "digest"])
            columns = rows.select(["id", "label"]).append_column("new", self._edits_of(rows)).drop_null().to_pydict()
            return list(zip(*columns.values(), strict=True))

        return self._memo.get("changes", self.state, changes) if self.log.labels() else []

    def _edits_of(self, rows: pa.Table) -> pa.ChunkedArray:
        """Null for a row without one."""
        labels, pictures = self.log.labels(), pc.if_else(pc.equal(rows["digest"], ""), rows["id"], rows["digest"])
        places = pc.index_in(pictures, pa.array(labels.keys(), pa.string()))
        return pc.take(pa.array(labels.values(), pa.string()), places)


@contextmanager
def watching_edits(run: RunFolder, model: str) -> Iterator[None]:
    """Warn of the edits that a change to the gallery leaves without their picture, or at odds with new data."""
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
            f"{len(gone):,} pictures with an edited label have changed, or left the gallery. "
            "The edits are kept, and count again if the same pictures come back."
        )
    if overruled := {digest for digest, label in after - before if label not in ("", edits[digest])}:
        warn(f"The data give {len(overruled):,} pictures another label than their edits do. The edits still count.")
