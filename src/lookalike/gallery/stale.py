"""Finding stale cases, which an older version of the image reader may have misread, and embedding them again."""

import os
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
from lancedb.expr import col

from lookalike.console import note, progress_bar, warn
from lookalike.data.cases import CaseFiles, stamp_of
from lookalike.data.dataset import NOT_AN_IMAGE, is_intact_non_image
from lookalike.data.joining import as_case_input
from lookalike.errors import LookalikeError, counted, message_of, without_names
from lookalike.gallery.hard_links import require_hard_links
from lookalike.gallery.maintenance import fragment_rows
from lookalike.gallery.removal import erase_cases
from lookalike.gallery.store import Gallery, GalleryCase
from lookalike.gallery.upkeep import build_index
from lookalike.inference.encoded import Encoded
from lookalike.inference.encoder import Encoder
from lookalike.io.archives import file_of, is_member
from lookalike.io.faults import PassingFault
from lookalike.io.frames import ONE_IMAGE, is_slide, layout_of
from lookalike.io.pictures import Picture, as_jpeg, digest_of
from lookalike.io.reader import READER_VERSION, UnreadableImage
from lookalike.io.slides import is_tile
from lookalike.settings import updated
from lookalike.storage.run_folder import RunFolder, locked

# Every version of the reader gave the same pixels for these kinds of file, except for animated PNG files.
_READ_ALIKE, _PNG = r"(?i)\.(jpe?g|bmp)$", r"(?i)\.png$"
# From this many old cases on, the gallery records that it has been checked. A smaller gallery is checked whenever it is
# opened, so that a search does not have to write to it.
_FEWEST_CASES_TO_NOTE = 500
_CASES_IN_A_TRANSACTION = 256


@dataclass
class Renewal:
    """What happened to a gallery's stale cases."""

    renewed: list[str] = field(default_factory=list)
    """The paths of the cases that were embedded again."""
    removed: list[str] = field(default_factory=list)
    """The paths of the cases that were erased because they are not images to search, such as a slide's label picture.
    """


@dataclass(frozen=True)
class _Survey:
    """The result of checking a gallery for stale cases."""

    stale: list[GalleryCase]
    is_worth_noting: bool
    """Whether to record in the gallery's notes that the check was done, so that it need not be repeated."""


def renew_if_stale(run: RunFolder, encoder: Encoder) -> None:
    """Embed any stale cases again, on behalf of a command that otherwise only reads the gallery.

    If the gallery cannot be written now, this gives a warning and the command goes on with the old vectors.
    """
    gallery = Gallery(run.gallery, encoder.identity)
    survey = _survey(gallery)
    present = [case for case in survey.stale if _is_unchanged(case)]
    if not (present or survey.is_worth_noting):
        _warn_of_unreadable(len(survey.stale))
        return
    version = gallery.version
    try:
        with locked(run.path):
            if present:
                require_hard_links(run.path)
            renewal = _renew(gallery, run, encoder, survey if gallery.version == version else _survey(gallery))
            if renewal.renewed or renewal.removed:
                build_index(gallery, run, encoder)
    except LookalikeError as error:
        if count := len(_survey(gallery).stale):
            cause = without_names(message_of(error)) if run.hides_names else error
            warn(f"{_misread_warning(count)} They cannot be embedded again now. {cause}")


def renew(gallery: Gallery, run: RunFolder, encoder: Encoder, dry_run: bool) -> Renewal:
    """Embed the gallery's stale cases again. The caller must hold the run's lock, and call `build_index` afterwards."""
    survey = _survey(gallery)
    if dry_run:
        return Renewal([case.path for case in survey.stale if _is_unchanged(case)])
    return _renew(gallery, run, encoder, survey)


def stale_cases(gallery: Gallery) -> list[GalleryCase]:
    return _survey(gallery).stale


def _survey(gallery: Gallery) -> _Survey:
    """Find the gallery's stale cases. If the notes say that it was checked and has none, the table is not read."""
    notes = gallery.notes
    is_checked = notes["checked_for_reader"] >= READER_VERSION
    if is_checked and not notes["has_stale_cases"]:
        return _Survey([], False)
    fields = ["id", "path", *["images"] * ("images" in gallery.case_fields())]
    rows = gallery.select(fields, col("reader") < READER_VERSION if notes["has_readers"] else None)
    is_single = pc.equal(rows["images"], "") if "images" in fields else pa.scalar(True)
    is_alike, is_png = (
        pc.and_(is_single, pc.match_substring_regex(rows["path"], pattern)) for pattern in (_READ_ALIKE, _PNG)
    )
    stale = {
        case_id for case_id, path in _paths(rows.filter(pc.invert(pc.or_(is_alike, is_png)))) if not is_member(path)
    }
    pngs, missing = [] if is_checked else _paths(rows.filter(is_png)), 0
    with progress_bar("Checking the gallery's files", len(pngs)) as advance:
        for case_id, path in pngs:
            if (is_still := _is_still(path)) is False:
                stale.add(case_id)
            missing += is_still is None
            advance(1)
    # If most files cannot be read, their drive is probably not mounted, so the check is repeated later.
    is_worth_noting = not is_checked and len(rows) >= _FEWEST_CASES_TO_NOTE and 2 * missing <= len(pngs)
    return _Survey([case for case in gallery.each_case() if case.id in stale] if stale else [], is_worth_noting)


def _paths(rows: pa.Table) -> list[tuple[str, Path]]:
    pairs = zip(rows["id"].to_pylist(), rows["path"].to_pylist(), strict=True)
    return [(case_id, Path(os.fsdecode(path))) for case_id, path in pairs]


def _is_still(png: Path) -> bool | None:
    """Return whether a PNG file's header shows a single image and not an animation, or None if it cannot be read."""
    with suppress(PassingFault):
        return layout_of(png) == ONE_IMAGE if os.access(png, os.R_OK) else None
    return None


def _is_unchanged(case: GalleryCase) -> bool:
    """Return whether the case's files still exist with the content that was indexed.

    A changed file is not renewed here, but by the next `lookalike index`.
    """
    item = case.input
    if not (stamp := stamp_of(item)):
        return False
    # A tile's digest is computed from its pixels and so depends on the reader, which makes it useless here.
    if str(stamp) == case.stamp or (isinstance(item, Path) and is_tile(item)):
        return file_of(Path(case.path)).exists()
    with suppress(UnreadableImage):
        return (item.digest() if isinstance(item, CaseFiles) else digest_of(item)) == case.digest
    return False


def _renew(gallery: Gallery, run: RunFolder, encoder: Encoder, survey: _Survey) -> Renewal:
    renewal, present = Renewal(), [case for case in survey.stale if _is_unchanged(case)]
    if present:
        gallery.refuse_during_removal()
        note(f"Embedding {counted(len(present), 'case')} again, which an older release may have misread.")
    size, not_images = min(_CASES_IN_A_TRANSACTION, fragment_rows(len(gallery))), list[GalleryCase]()
    with progress_bar("Embedding again", len(present)) as advance:
        for start in range(0, len(present), size):
            cases = present[start : start + size]
            renewed, leaving = _embed_again(gallery, encoder, cases)
            renewal.renewed += renewed
            not_images += leaving
            advance(len(cases))
    if not_images:
        renewal.removed = [case.path for case in not_images]
        erase_cases(gallery, run, encoder, set(renewal.removed), {case.digest for case in not_images})
        warn(
            f"{counted(len(not_images), 'case has', 'cases have')} left the gallery, since files such as the label "
            "picture of a slide are not images to search. The run's report may still show such files until "
            "you repeat `lookalike evaluate`. Run `lookalike cache clear` to delete their cached copies too."
        )
    left = len(survey.stale) - len(renewal.renewed) - len(not_images)
    if survey.is_worth_noting:
        gallery.write_notes(checked_for_reader=READER_VERSION, has_stale_cases=bool(left))
    elif not left and gallery.notes["has_stale_cases"]:
        gallery.write_notes(has_stale_cases=False)
    _warn_of_unreadable(left)
    return renewal


def _embed_again(gallery: Gallery, encoder: Encoder, cases: list[GalleryCase]) -> tuple[list[str], list[GalleryCase]]:
    """Embed the cases again, and store them in one transaction.

    Returns the paths of the renewed cases, and the cases that must leave the gallery because they are not images.
    """
    # A file that an older reader took for one image, such as a DICOM loop, may now be a case of many images.
    kind, skipped = updated(encoder.description.cases, by=None, whole=False), dict[str, str]()
    items = {case.path: case.input for case in cases}
    batches: list[tuple[list[Picture], Encoded]] = []
    for case in cases:
        # A case that exceeds a limit or needs a missing package stays stale, and the other cases go on.
        with suppress(LookalikeError):
            if isinstance(item := case.input if case.images else as_case_input(Path(case.path), kind), CaseFiles):
                items[case.path] = item
                batches += encoder.encode_items([item], skipped)
    batches += encoder.encode_items([item for item in items.values() if isinstance(item, Path)], skipped)

    remaining, fresh, encoded, previews = {case.path: case for case in cases}, [], [], []
    for batch, of_batch in batches:
        for row, picture in enumerate(batch):
            if picture.derived:
                skipped[str(picture.path)] = NOT_AN_IMAGE
                continue
            case, item = remaining.pop(str(picture.path)), items[str(picture.path)]
            images, stamp = item.text if isinstance(item, CaseFiles) else "", str(stamp_of(item))
            fresh.append(replace(case, images=images, stamp=stamp, digest=picture.digest, reader=READER_VERSION))
            encoded.append(of_batch[row : row + 1])
            previews.append(as_jpeg(picture.reduced))
    if fresh:
        gallery.put(fresh, Encoded.joining(encoded), previews)
    # If an older reader took a slide for a single image, the gallery may hold the slide's label picture.
    leaving = [
        case
        for path, case in remaining.items()
        if is_intact_non_image(skipped.get(path, "")) or (not case.images and is_slide(Path(path)))
    ]
    return [case.path for case in fresh], leaving


def _warn_of_unreadable(count: int) -> None:
    if count:
        warn(
            f"{_misread_warning(count)} Their files are missing, changed or unreadable. Restore the files, or "
            "update the gallery with `lookalike index`, `relocate` or `remove`."
        )


def _misread_warning(count: int) -> str:
    return f"An older release may have misread {count:,} of the gallery's cases, so their matches may be wrong."
