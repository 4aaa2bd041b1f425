"""The gallery's LanceDB table of cases, and its notes, which are the metadata in `gallery.json` beside the table.

A writer must hold the run's lock. Readers need no lock.
"""

import hashlib
import json
import os
from base64 import b64decode, b64encode
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, TypeVar

import lancedb
import numpy as np
import pyarrow as pa
from lancedb.expr import Expr, col, lit
from PIL import Image, ImageDraw

from lookalike.console import warn
from lookalike.data.cases import CaseFiles, case_input_of, files_of
from lookalike.data.split_file import paths_being_removed
from lookalike.data.stacks import Stacks
from lookalike.errors import LookalikeError, Message
from lookalike.gallery import maintenance
from lookalike.inference.encoded import Encoded, Parts
from lookalike.io.pictures import as_jpeg
from lookalike.io.reader import READER_VERSION
from lookalike.storage.atomic import private_folder
from lookalike.storage.versions import read_json, write_json

T = TypeVar("T")
_TABLE, _NOTES = "cases", "gallery.json"
_ROWS_AT_ONCE = 4096
_LANCE_ERRORS = OSError, RuntimeError, ValueError
_TEXT_FIELDS = ("label", "group", "digest", "stamp")
# These fields are stored as bytes, since a file's name need not be valid Unicode.
_PATH_FIELDS = ("path", "sources")
# Only a gallery that holds cases of many images has these fields.
_MANY_IMAGE_FIELDS = ("images", "parts")


class NoSuchCase(LookalikeError):
    def __init__(self) -> None:
        super().__init__(Message("The gallery has no such case."))


@dataclass(frozen=True, slots=True)
class GalleryCase:
    """One entry of a gallery: a single image, or a case of many images."""

    path: str
    """The absolute path of the case or, in a shared copy, its number, such as `case-123456`."""
    label: str = ""
    group: str = ""
    digest: str = ""
    stamp: str = ""
    """The file's size and timestamps when it was indexed, so that an unchanged file need not be read again."""
    sources: frozenset[str] = frozenset()
    """The paths of the indexed folders and tables that list this case."""
    columns: dict[str, str] = field(default_factory=dict)
    images: str = ""
    """The files of a case of many images, serialised as `CaseFiles.text`. It is empty for a single image."""
    reader: int = READER_VERSION
    """The version of the image reader that produced the case's vector and preview, or 0 for releases before 0.3."""

    @property
    def input(self) -> Path | CaseFiles:
        return case_input_of(Path(self.path), self.images)

    @property
    def id(self) -> str:
        return case_id(self.path)

    @property
    def picture(self) -> str:
        """The key of this case in the label log: its content digest, or its id if it has no digest."""
        return self.digest or self.id


def case_id(path: str | Path) -> str:
    return hashlib.sha256(os.fsencode(path)).hexdigest()[:24]


@cache
def no_preview() -> bytes:
    """Return the grey JPEG that is shown for a case which was shared without its preview."""
    image = Image.new("RGB", (160, 160), "#ddd")
    ImageDraw.Draw(image).text((80, 80), "No preview", "#555", anchor="mm", font_size=18)
    return as_jpeg(image)


def as_unicode(name: str) -> str:
    """Return the name as valid Unicode, replacing any undecodable bytes that a file or folder name may contain."""
    return name.encode(errors="replace").decode()


class Gallery:
    """The stored cases that a run can search, with their vectors, previews, labels and kept columns."""

    def __init__(self, folder: Path, model: str, with_withdrawn: bool = False) -> None:
        """Open the gallery, which must have been filled by the model whose identity is `model`.

        The cases of an unfinished removal are hidden from every read. Only the code that erases them passes
        `with_withdrawn`.
        """
        self.folder, self._notes_file = folder, folder / _NOTES
        if not self.exists(folder):
            raise LookalikeError(f"{folder.parent} has no gallery yet. Fill one with `lookalike index`.")
        self._model, self._with_withdrawn = model, with_withdrawn
        self._checked_notes()
        self._files = folder / f"{_TABLE}.lance"
        self.table: Any = self.read(lambda: _connect(folder).open_table(_TABLE))

    @staticmethod
    def exists(folder: Path) -> bool:
        return (folder / _NOTES).exists()

    @staticmethod
    def model_of(folder: Path) -> str:
        """Return the identity of the model that filled the gallery in this folder."""
        return read_json(folder / _NOTES, "gallery")["model"]

    @classmethod
    def open_or_create(cls, folder: Path, model: str, example: Encoded) -> "Gallery":
        # The notes are written last, so their presence proves that the table was created completely.
        if not cls.exists(folder):
            if any(folder.glob("*.safetensors")):
                raise LookalikeError(f"{folder / _NOTES} is missing. Restore it, or move the gallery away.")
            arrays = {"vector": example.vectors, "appearance": example.appearances}
            fields = {name: pa.string() for name in ("id", *_TEXT_FIELDS)} | dict.fromkeys(
                (*_PATH_FIELDS, "preview"), pa.binary()
            )
            fields["reader"] = pa.int32()
            fields |= {name: pa.list_(pa.float32(), array.shape[1]) for name, array in arrays.items()}
            private_folder(folder, is_ours=True)
            with plain_errors(folder):
                _connect(folder).create_table(_TABLE, schema=pa.schema(fields), exist_ok=True)
            write_json(
                folder / _NOTES,
                "gallery",
                {"model": model, "columns": [], "index": None, "settled": None}
                | {"has_readers": True, "checked_for_reader": READER_VERSION, "has_stale_cases": False},
            )
        return cls(folder, model)

    def __len__(self) -> int:
        return len(self.select(["id"])) if self._withdrawn() else self.read(self.table.count_rows)

    @property
    def version(self) -> Hashable:
        """A cache key that changes when the table changes, and when a removal is recorded."""
        return self._withdrawn(), self.read(lambda: self.table.version)

    @property
    def state(self) -> Hashable:
        """A cache key that changes with anything that a reader can see, including the label edits of a subclass."""
        return self.version

    @property
    def notes(self) -> dict[str, Any]:
        return self._checked_notes()

    def _checked_notes(self) -> dict[str, Any]:
        """Read the gallery's notes, and raise an error if the gallery belongs to another model.

        The notes are read at every use, since the run may be trained again while a server is running.
        """
        notes = read_json(self._notes_file, "gallery")
        if notes["model"] != self._model:
            raise LookalikeError(
                f"The gallery {self.folder} holds the vectors of another model. If the run was trained again, load or "
                "serve it again. Otherwise move the gallery away, and fill a new one with `lookalike index`."
            )
        return notes

    def write_notes(self, **changes: Any) -> None:
        # Lance's own files are readable by everyone, and older releases left this folder open to other users too.
        private_folder(self.folder, is_ours=True)
        write_json(self._notes_file, "gallery", self.notes | changes)

    def kept_columns(self) -> dict[str, str]:
        """Return a map from the name of each kept column to the name under which the table stores it.

        The stored names are hashes, because LanceDB refuses many names that a user's table may have in its header.
        """
        return {name: _stored_name(name) for name in self.notes["columns"]}

    def read(self, query: Callable[[], T]) -> T:
        """Run a query of the table and return its result, retrying if a writer deleted the version being read.

        An error is raised only if the query fails twice with the same table versions on disk.
        """
        failed_at = None
        with plain_errors(self.folder):
            while True:
                try:
                    return query()
                except _LANCE_ERRORS:
                    if failed_at == (failed_at := sorted(self._files.glob("_versions/*.manifest"))):
                        raise

    def filtered(self, query: Any, where: Expr | None = None) -> Any:
        """Apply the filter to a LanceDB query, and also exclude the cases of any unfinished removal.

        Every query of the table must go through this method, so that no query finds a withdrawn case.
        """
        if withdrawn := self._withdrawn():
            where = _other_than(withdrawn) if where is None else where & _other_than(withdrawn)
        return query if where is None else query.where(where, prefilter=True)

    def select(self, fields: list[str], where: Expr | None = None) -> pa.Table:
        return self.read(lambda: self.filtered(self.table.search().select(fields).limit(None), where).to_arrow())

    def map_batches(self, fields: list[str], work: Callable[[pa.Table], T]) -> list[T]:
        """Apply `work` to each batch of the table's rows, and return the results.

        Only one batch is in memory at a time, which matters for the vectors of a large gallery.
        """

        def results() -> list[T]:
            batches = self.filtered(self.table.search().select(fields).limit(None)).to_batches()
            return [work(pa.table(batch)) for batch in batches if len(batch)]

        return self.read(results)

    def among(self, field: str, values: Sequence[str]) -> Expr:
        """Return a filter that selects the cases whose `field` has one of the values."""
        return col(field).isin(values) if values else lit(False)

    def case_fields(self) -> list[str]:
        optional = ["images"] * self._has_cases() + ["reader"] * self.notes["has_readers"]
        return [*_PATH_FIELDS, *_TEXT_FIELDS, *self.kept_columns().values(), *optional]

    def as_cases(self, rows: pa.Table) -> list[GalleryCase]:
        kept = {name: stored for name, stored in self.kept_columns().items() if stored in rows.column_names}
        sources_in = cache(lambda text: frozenset(os.fsdecode(text).split("\0")) - {""})  # Most cases share one set.
        return [
            GalleryCase(
                path=os.fsdecode(row["path"]),
                sources=sources_in(row["sources"]),
                **{name: row[name] for name in _TEXT_FIELDS},
                columns={name: row[stored] for name, stored in kept.items()},
                images=row.get("images", ""),
                reader=row.get("reader", 0),
            )
            for batch in rows.to_batches(_ROWS_AT_ONCE)
            for row in batch.to_pylist()
        ]

    def cases(self, ids: Sequence[str] | None = None) -> list[GalleryCase]:
        """Return all cases, or the cases with these `ids` in the same order. Unknown ids are skipped."""
        if ids is None:
            return self.as_cases(self.select(self.case_fields()))
        by_id = {case.id: case for case in self.cases_with("id", ids)}
        return [by_id[wanted] for wanted in ids if wanted in by_id]

    def each_case(self) -> Iterator[GalleryCase]:
        """Yield all cases a batch at a time, which saves memory if the caller keeps only some of them."""
        for batch in self.select(self.case_fields()).to_batches(_ROWS_AT_ONCE):
            yield from self.as_cases(pa.table(batch))

    def cases_with(self, field: str, values: Sequence[str]) -> list[GalleryCase]:
        return self.as_cases(self.select(self.case_fields(), col(field).isin(values))) if values else []

    def cases_holding(self, file: Path) -> list[GalleryCase]:
        """Return the cases of many images that have this file among their images."""
        if not self._has_cases():
            return []
        named = col("images").contains(json.dumps(file.name)[1:]) | (col("id") == case_id(file))
        return [case for case in self.as_cases(self.select(self.case_fields(), named)) if file in files_of(case.input)]

    def spellings(self) -> list[GalleryCase]:
        """Return a placeholder case for each distinct pair of label and group, carrying the kept columns' names.

        The placeholders show how the gallery spells these names, without the cost of reading every case.
        """
        pairs = self.select(["label", "group"]).group_by(["label", "group"], use_threads=False).aggregate([])
        columns = dict.fromkeys(self.notes["columns"], "")
        return [GalleryCase("", **pair, columns=columns) for pair in pairs.to_pylist()]

    def contents(self, ids: Sequence[str]) -> tuple[Encoded, list[bytes]]:
        """Return the stored embeddings and JPEG previews of the cases with these `ids`, in the same order."""
        rows = self.select(["id", "vector", "appearance", "preview"], col("id").isin(ids))
        place = {key: index for index, key in enumerate(rows["id"].to_pylist())}
        if not place.keys() >= set(ids):
            raise NoSuchCase
        rows = rows.take([place[key] for key in ids])
        parts = np.array([by_id.get(key) for key in ids], object) if (by_id := self.parts(ids)) else None
        return Encoded(matrix(rows["vector"]), matrix(rows["appearance"]), parts), rows["preview"].to_pylist()

    def parts(self, ids: Sequence[str]) -> dict[str, Parts]:
        """Return the vectors of the individual images of each case, by id. Cases of a single image are left out."""
        rows = self.select(["id", "parts"], col("id").isin(ids)).to_pylist() if ids and self._has_cases() else []
        return {row["id"]: _as_parts(row["parts"]) for row in rows if row["parts"]}

    def preview(self, case_id: str) -> bytes | None:
        """Return a case's JPEG preview, `no_preview()` if it was shared without one, or None if it is unknown."""
        previews = self.select(["preview"], col("id") == case_id)["preview"].to_pylist()
        return previews[0] or no_preview() if previews else None

    def sample(self, fields: list[str], count: int) -> pa.Table:
        """Return the given fields of a random sample of about `count` cases.

        An id is a hash, so the ids below a bound form a random sample, which is the same at every call.
        """
        share = count / max(len(self), 1)
        return self.select(fields, None if share >= 1 else col("id") < f"{int(share * 16**8):08x}")

    def put(
        self,
        cases: Sequence[GalleryCase],
        encoded: Encoded,
        previews: Sequence[bytes],
        replaced: Sequence[str] = (),
        are_new: bool = False,
    ) -> None:
        """Store the cases in one transaction, in place of any with the same path or with an id in `replaced`.

        Replacing has to read every stored id. Pass `are_new` to skip that if no case can be in the gallery yet.
        """
        self.refuse_during_removal()
        if not self.notes["has_readers"]:
            self._add_missing_columns({"reader": "CAST(0 AS INT)"})
            self.write_notes(has_readers=True)
        self.write_notes(changed=self.notes.get("changed", len(self)) + len(cases))
        self._add_columns([name for case in cases for name in case.columns])
        values: dict[str, Any] = {
            name: [as_unicode(getattr(case, name)) for case in cases] for name in ("id", *_TEXT_FIELDS)
        }
        values["reader"] = [case.reader for case in cases]
        values["path"] = [os.fsencode(case.path) for case in cases]
        values["sources"] = [os.fsencode("\0".join(sorted(case.sources))) for case in cases]
        values |= {
            stored: [case.columns.get(name, "") for case in cases] for name, stored in self.kept_columns().items()
        }
        if encoded.parts is not None:
            if not self._has_cases():
                self._add_missing_columns(dict.fromkeys(_MANY_IMAGE_FIELDS, "''"))
                self.write_notes(has_cases=True)
            values |= {"images": [case.images for case in cases], "parts": list(map(_as_text, encoded.parts))}
        for name, array in (("vector", encoded.vectors), ("appearance", encoded.appearances)):
            values[name] = pa.FixedSizeListArray.from_arrays(pa.array(array.ravel()), array.shape[1])
        schema = self.table.schema
        rows = pa.table(dict.fromkeys(schema.names, [""] * len(cases)) | values | {"preview": previews}, schema=schema)
        with plain_errors(self.folder):
            if are_new and not replaced:
                self.table.add(rows)
            else:
                merge = self.table.merge_insert("id").when_matched_update_all().when_not_matched_insert_all()
                if replaced:
                    merge = merge.when_not_matched_by_source_delete(col("id").isin(replaced).to_sql())
                merge.execute(rows)
        self.compact()

    def erase(self, ids: Sequence[str]) -> None:
        """Delete the cases with these ids, and purge the table's files of them and of all earlier deletions."""
        with plain_errors(self.folder):
            if ids:
                self.table.delete(col("id").isin(ids))
            maintenance.purge(self.table, self._files)

    def compact(self) -> None:
        with plain_errors(self.folder):
            maintenance.compact_if_due(self.table, self._files)

    def refuse_during_removal(self) -> None:
        """Raise an error if a removal is unfinished.

        A writer would take the removal's hidden cases for missing cases, and would add them again.
        """
        if self._withdrawn():
            raise LookalikeError(self._unfinished_removal_message())

    def warn_during_removal(self) -> None:
        """Warn if a removal is unfinished. Its cases are hidden from searches, but are still on the disk."""
        if self._withdrawn():
            warn(self._unfinished_removal_message())

    def _unfinished_removal_message(self) -> str:
        run = self.folder.parent
        return (
            f"A removal from {run} is unfinished: its images are hidden, but may not be erased yet. "
            f"Finish it with `lookalike remove {run}`."
        )

    def _withdrawn(self) -> frozenset[str]:
        return frozenset() if self._with_withdrawn else paths_being_removed(self.folder.parent)

    def _has_cases(self) -> bool:
        return self.notes.get("has_cases", False)

    def _add_columns(self, names: list[str]) -> None:
        known = self.notes["columns"]
        if new := [name for name in dict.fromkeys(names) if name not in known]:
            self._add_missing_columns(dict.fromkeys(map(_stored_name, new), "''"))
            self.write_notes(columns=known + new)

    def _add_missing_columns(self, defaults: dict[str, str]) -> None:
        """Add the columns that the table lacks. `defaults` gives each column's value for the existing rows, as SQL."""
        if missing := {name: value for name, value in defaults.items() if name not in self.table.schema.names}:
            with plain_errors(self.folder):
                self.table.add_columns(missing)


@contextmanager
def plain_errors(folder: Path) -> Iterator[None]:
    """Turn any error that Lance raises in the block into a `LookalikeError` that a user can act on."""
    try:
        yield
    except _LANCE_ERRORS as error:
        cause = str(error).partition("\n")[0]
        raise LookalikeError(
            f"Cannot use the gallery {folder}: {cause}. Check the disk, or restore the gallery."
        ) from error


@lru_cache(1)
def _other_than(paths: frozenset[str]) -> Expr:
    return ~col("id").isin(sorted(map(case_id, paths)))


def matrix(column: pa.ChunkedArray) -> np.ndarray:
    """Convert an Arrow column of fixed-size vectors to an (N, D) array."""
    return column.combine_chunks().flatten().to_numpy().reshape(len(column), column.type.list_size)


def _as_text(parts: Parts | None) -> str:
    """Serialise the vectors of a case's individual images as JSON, in half precision, which is enough to rank them."""
    if not parts:
        return ""
    arrays = [array for array in (parts.vectors, parts.alone) if array is not None]
    stored = [parts.images, *(b64encode(array.astype("<f2").tobytes()).decode() for array in arrays)]
    return json.dumps([*stored, parts.stacks.runs] if parts.stacks.runs else stored)


def _as_parts(text: str) -> Parts:
    images, *stored = json.loads(text)
    stacks = Stacks(stored.pop() if isinstance(stored[-1], list) else ())
    arrays = [
        np.frombuffer(b64decode(encoded), "<f2").reshape(len(images), -1).astype(np.float32) for encoded in stored
    ]
    return Parts(list(map(tuple, images)), arrays[0], arrays[1] if arrays[1:] else None, stacks)


def _connect(folder: Path) -> Any:
    # Without a consistency interval, a running server would never see the cases that `index` adds.
    return lancedb.connect(folder.absolute(), read_consistency_interval=timedelta(0))


def _stored_name(name: str) -> str:
    return "kept_" + hashlib.sha256(name.encode()).hexdigest()[:16]
