"""Copying a gallery so that no file name, path, id or file digest is left in it.

The copy is a new table, filled field by field. None of the original table's files is copied, since they also hold
deleted rows and earlier versions.
"""

import hashlib
import io
import re
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from lookalike.console import progress_bar, warn
from lookalike.data.cases import OWN_FILE
from lookalike.data.dataset import Case
from lookalike.data.tables.ids import id_columns
from lookalike.errors import LookalikeError, counted, some_of
from lookalike.gallery.naming import naming_columns, naming_labels
from lookalike.gallery.nearest import update_index
from lookalike.gallery.stale import stale_cases
from lookalike.gallery.store import Gallery, GalleryCase
from lookalike.gallery.updating import transactions
from lookalike.inference.description import Description
from lookalike.inference.encoded import Encoded, Parts
from lookalike.inference.encoder import Encoder
from lookalike.io.pictures import as_jpeg
from lookalike.io.reader import READER_VERSION
from lookalike.io.tables import Cells, column_key
from lookalike.prediction.familiarity import FAMILIARITY_FILE

# A decimal number, a small whole number or a blank. A longer whole number may be a record number.
_MEASUREMENT = re.compile(r"[-+]?(\d*[.,]\d+|\d{0,3})")


def with_columns(gallery: Gallery, cases: Sequence[GalleryCase], asked: Sequence[str]) -> list[GalleryCase]:
    """Return the cases with only the kept columns that were `asked` for. A column that holds names is refused."""
    titles = {column_key(title): title for title in gallery.kept_columns()}
    if unknown := [title for title in asked if column_key(title) not in titles]:
        held = f"Choose among: {some_of(titles.values(), 20)}." if titles else "It has no kept columns."
        raise LookalikeError(
            f"The gallery has no column {some_of(unknown)}. {held} To add one, use `lookalike index` with "
            "--keep-columns."
        )
    chosen = list(dict.fromkeys(titles[column_key(title)] for title in asked))
    cases = [replace(case, columns={title: case.columns[title] for title in chosen}) for case in cases]
    ids = {title for title in chosen if _is_id_column(title, {case.columns[title] for case in cases})}
    if naming := ids | naming_columns(cases):
        raise LookalikeError(
            f"A shared copy holds no names or ids, and these columns seem to hold some: {some_of(sorted(naming))}. "
            "Leave them out of --keep-columns."
        )
    if unique := [title for title in chosen if _has_a_text_for_each_group(cases, title)]:
        warn(f"Most patients have their own text in these columns, so check that they name nobody: {some_of(unique)}.")
    return cases


def _is_id_column(title: str, values: set[str]) -> bool:
    rows = [[value] for value in values]
    return bool(id_columns(Cells(Path(), [title], list(range(len(rows))), rows), ()))


def _has_a_text_for_each_group(cases: Sequence[GalleryCase], title: str) -> bool:
    """Return whether a column has nearly as many values as there are groups, not counting measurements."""
    values = {value for case in cases if not _MEASUREMENT.fullmatch(value := case.columns[title])}
    return 2 * len(values) > len({case.group or case.path for case in cases})


def checked_classes(
    cases: Sequence[GalleryCase], split: Sequence[Case], model: Description, column: str | None
) -> set[str]:
    """Return the classes that a copy of these cases and this model would name. Raise an error if some are ids.

    The model keeps the names of its classes whatever has become of the gallery's labels, so they are judged by the
    run's `split` too. `column` is the table's column that the labels came from, if there was one.
    """
    classes = {*model.classes, *model.label_kind.named(case.label for case in cases)}
    trained_on = [GalleryCase(str(case.path), label=case.label, group=case.group) for case in split]
    naming = naming_labels(classes, cases, trained_on) & classes.union(case.label for case in cases)
    if naming := classes if column and _is_id_column(column, classes) else naming:
        raise LookalikeError(
            f"A shared copy holds no names or ids, and this run's labels seem to be ids: {some_of(sorted(naming), 3)}"
            ". Make a run with other labels or with none, and share that."
        )
    return classes


def copy_gallery(
    gallery: Gallery, encoder: Encoder, numbered: dict[str, GalleryCase], folder: Path, with_previews: bool
) -> None:
    """Write a new gallery to `folder`, in which each case of `numbered` is known only by its key there.

    The cases are stored in the order of their numbers, which are random.
    """
    stale = {case.id for case in stale_cases(gallery)}
    if stale and with_previews:
        warn(
            f"The copy has no preview of {counted(len(stale), 'case')} that an older release may have misread, since "
            "such a preview can show a slide's label."
        )
    originals = [numbered[number] for number in sorted(numbered)]
    cases, copy = _anonymous(sorted(numbered), originals, stale), None
    with progress_bar("Copying the gallery", len(cases)) as advance:
        for part in transactions(len(cases), len(cases)):
            ids = [case.id for case in originals[part]]
            encoded, previews = gallery.contents(ids)
            previews = [
                _without_metadata(preview) if with_previews and key not in stale else b""
                for key, preview in zip(ids, previews, strict=True)
            ]
            if copy is None:
                copy = Gallery.open_or_create(folder, encoder.identity, encoded)
            copy.put(cases[part], _without_file_names(encoded), previews, are_new=True)
            advance(len(ids))
    assert copy is not None
    update_index(copy, encoder.subspaces)
    copy.compact()
    # The test for unfamiliar queries holds only statistics of the whole gallery. The validation images that calibrated
    # it are stored with their digests, and stay behind.
    if (gallery.folder / FAMILIARITY_FILE).exists():
        shutil.copyfile(gallery.folder / FAMILIARITY_FILE, folder / FAMILIARITY_FILE)
    copy.write_notes(settled=copy.table.version, changed=0, has_stale_cases=bool(stale))


def _anonymous(numbers: Sequence[str], cases: Sequence[GalleryCase], stale: set[str]) -> list[GalleryCase]:
    """Return the cases under their numbers, with stand-ins for their groups and digests.

    A search needs to know which cases belong to one patient, and which are copies of one file. So each group and each
    digest is replaced by a value that is made from the number of its first case.
    """
    groups, digests = {"": ""}, {"": ""}
    return [
        GalleryCase(
            path=number,
            label=case.label,
            group=groups.setdefault(case.group, number.replace("case", "group")),
            digest=digests.setdefault(case.digest, hashlib.sha256(number.encode()).hexdigest()[:32]),
            columns=case.columns,
            images=OWN_FILE if case.images else "",
            reader=case.reader if case.id in stale else READER_VERSION,
        )
        for number, case in zip(numbers, cases, strict=True)
    ]


def _without_file_names(encoded: Encoded) -> Encoded:
    """Return the embeddings with the images of each case known only by their place in that case."""

    def anonymous(parts: Parts) -> Parts:
        return replace(parts, images=[(".", number) for number in range(len(parts.images))])

    if encoded.parts is None:
        return encoded
    return replace(encoded, parts=np.array([parts and anonymous(parts) for parts in encoded.parts], object))


def _without_metadata(preview: bytes) -> bytes:
    """Return a JPEG preview without comments or tags. Encoding loses detail, so a clean preview stays as it is."""
    if not preview:
        return preview
    with Image.open(io.BytesIO(preview)) as image:
        is_clean = image.format == "JPEG" and all(marker == "APP0" for marker, _ in getattr(image, "applist", ()))
        return preview if is_clean else as_jpeg(image.convert("RGB"))
