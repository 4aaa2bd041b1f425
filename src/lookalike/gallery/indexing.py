"""Filling a gallery with a run's training images, and adding other images to it later."""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from lookalike.cache.images import images_of
from lookalike.cache.run_data import open_run_data
from lookalike.cache.survey import survey
from lookalike.checks.duplicates import held_out_among, is_held_out
from lookalike.console import muted, note, warn
from lookalike.data.dataset import Dataset
from lookalike.data.patients import key_mark
from lookalike.data.reading import convert_labels_for_model, is_plain_folder, read_dataset, read_unlabelled
from lookalike.data.settings import DataSettings
from lookalike.data.split_file import iter_split_cases
from lookalike.errors import LookalikeError, counted, some_of
from lookalike.gallery import updating, upkeep
from lookalike.gallery.edited import watching_edits
from lookalike.gallery.hard_links import require_hard_links
from lookalike.gallery.removal import erase
from lookalike.gallery.stale import renew_if_stale
from lookalike.gallery.store import Gallery, GalleryCase
from lookalike.gallery.updating import Changes, Update, Watch, transactions
from lookalike.gallery.upkeep import build_index
from lookalike.inference.encoder import Encoder
from lookalike.io.files import absolute
from lookalike.io.pictures import as_jpeg
from lookalike.storage.cache import Cache
from lookalike.storage.run_folder import RunFolder, locked


def index_dataset(
    run: RunFolder,
    encoder: Encoder,
    dataset: Dataset,
    source: Path,
    prune: bool,
    dry_run: bool,
    folder_labels: bool | None,
    cache_dir: str | Path | None = None,
    watch: Watch | None = None,
    mirrors: bool = False,
    keeps_out_held_out: bool = False,
) -> Changes:
    """Add a data set's new and changed images to the run's gallery, and return what changed.

    Normally a case keeps its stored label and group if the data give none. With `mirrors`, the gallery copies the data
    exactly, and so clears a label or group that the data no longer give.
    """
    # If most files cannot be read, their drive is probably not mounted, so stop before anything is pruned.
    if len(dataset.skipped) > len(dataset):
        dataset.check_skipped()
    kind, run_labels = encoder.description.label_kind, {sample.label for sample in iter_split_cases(run.split)}
    classes = {part for label in run_labels for part in kind.parts(label)} | {*encoder.description.classes}
    if not is_plain_folder(source):
        convert_labels_for_model(dataset, kind, encoder.description.classes)
    if classes - {""}:
        dataset.kind.warn_if_misread(kind)
    with locked(run.path, wait=True), watching_edits(run, encoder.identity):
        if not dry_run:
            require_hard_links(run.path)
        update = Update(run, encoder, dataset.skipped, dry_run, mirrors)
        if dataset.groups_were_found and not dataset.has_group_column and not mirrors:
            _keep_known_groups(dataset, run, update.gallery)
        stored = [] if update.gallery is None else update.gallery.spellings()
        # The split also has the groups of the held-out images, which the gallery lacks.
        split_groups = [
            GalleryCase("", group=group) for group in {sample.group for sample in iter_split_cases(run.split)}
        ]
        listed = updating.in_known_spelling(updating.cases_of(dataset, source), [*stored, *split_groups], classes, kind)
        _refuse_another_key(listed, stored)
        if is_plain_folder(source):
            listed = updating.without_doubtful_labels(listed, classes | {case.label for case in stored}, folder_labels)
        held_out = _held_out(run, dataset, update.gallery, encoder, Cache(cache_dir)) if keeps_out_held_out else set()
        update.apply([case for case in listed if case.path not in held_out], watch)
        pruned = update.prune(listed, source) if prune else []
        # Free this list first, since building the search index is the step that needs the most memory.
        del listed
        if prune and update.gallery is not None and not dry_run:
            paths, digests = {case.path for case in pruned}, {case.digest for case in pruned}
            erase(run, encoder, paths, digests, Cache(cache_dir))
            _warn_of_what_stays(update.gallery, run, paths, digests)
        if update.gallery is not None and not dry_run:
            build_index(update.gallery, run, encoder)
    if update.gallery is None and not dry_run:
        # No gallery was made, so no image was readable. This call raises the error that says why.
        dataset.drop_skipped()
        return update.changes
    _warn_of_skipped(dataset)
    return update.changes


def _keep_known_groups(dataset: Dataset, run: RunFolder, gallery: Gallery | None) -> None:
    """Give the data set's images the groups that the run's split or gallery already records for them.

    This is for groups that were inferred without a table, such as from file names, which must not replace known groups.
    """
    known = {str(case.path): case.group for case in iter_split_cases(run.split) if case.group}
    if gallery is not None:
        stored = gallery.select(["path", "group"]).to_pydict()
        known |= {
            os.fsdecode(path): group for path, group in zip(stored["path"], stored["group"], strict=True) if group
        }
    renamed = {case.group: known[str(case.path)] for case in dataset.cases if case.group and str(case.path) in known}
    dataset.cases = [
        replace(case, group=known.get(str(case.path)) or renamed.get(case.group, case.group)) for case in dataset.cases
    ]


def _held_out(run: RunFolder, dataset: Dataset, gallery: Gallery | None, encoder: Encoder, cache: Cache) -> set[str]:
    """Return the paths of the run's validation and test images and their copies, which must stay out of the gallery.

    Images that are already in the gallery are not returned. They were added on purpose, and are kept up to date.
    """
    present = set() if gallery is None else set(map(os.fsdecode, gallery.select(["path"])["path"].to_pylist()))
    new = [case for case in dataset.cases if str(case.path) not in present]
    paths = held_out_among(new, list(iter_split_cases(run.split)), encoder.views.settings.window, cache)
    if paths:
        note(
            f"Keeping {len(paths):,} images out of the gallery, since they are the run's validation or test images, "
            "or copies of them. To add them, pass --include-held-out."
        )
    return set(map(str, paths))


def _warn_of_skipped(dataset: Dataset) -> None:
    dataset.count_passed_over()
    if dataset.skipped:
        reasons = some_of(f"{name} ({reason})" for name, reason in dataset.skipped.items())
        warn(f"{counted(len(dataset.skipped), 'image')} could not be read: {reasons}.")


def _warn_of_what_stays(gallery: Gallery, run: RunFolder, paths: set[str], digests: set[str]) -> None:
    """Warn if pruned images still have copies in the gallery, or are still listed in the run's split.

    Pruning only removes the cases that the data no longer list, so it leaves both of these in place.
    """
    advice = "To erase an image from the whole run, use `lookalike remove --case`"
    if copies := gallery.cases_with("digest", sorted(digests)):
        warn(f"Copies of pruned images stay in the gallery. {advice}: {some_of(case.path for case in copies)}.")
    if recorded := [case.path for case in iter_split_cases(run.split) if str(case.path) in paths]:
        warn(f"Pruned images stay in the run's split, and perhaps in its report. {advice}: {some_of(recorded)}.")


def _refuse_another_key(listed: list[GalleryCase], stored: Iterable[GalleryCase]) -> None:
    """Raise an error if the new and the stored patient ids were hashed with different keys."""
    new_keys, stored_keys = ({key_mark(case.group) for case in cases} - {None} for cases in (listed, stored))
    if new_keys and stored_keys and new_keys != stored_keys:
        raise LookalikeError(
            "The gallery's patient ids were hashed with another key, so a patient would get two different ids. "
            "Set LOOKALIKE_PATIENT_KEY to the text of the patient-key file on the machine that filled the gallery."
        )


def index_training_split(run: RunFolder, encoder: Encoder, settings: DataSettings, cache: Cache) -> None:
    """Fill the gallery with the run's training images and its unlabelled images.

    A gallery that was already filled is not filled again, so that the user's later additions and removals are kept.
    """
    if Gallery.exists(run.gallery) and Gallery(run.gallery, encoder.identity).notes["settled"] is not None:
        renew_if_stale(run, encoder)
        return
    require_hard_links(run.path)
    dataset, images = open_run_data(run, encoder.views, cache)
    rows, manifest = dataset.rows("train"), run.read_manifest()
    # The data may still list withdrawn images, which must not be read again.
    adds_unlabelled = manifest.without_label and not manifest.withdrawn
    if settings.keep_columns or adds_unlabelled:
        with muted():
            dataset.kept = read_dataset(settings, labelled=bool(dataset.classes()) and not adds_unlabelled).kept
    if adds_unlabelled:
        dataset.without_label = manifest.without_label
        dataset.cases += [replace(case, split="") for case in read_unlabelled(settings, dataset)]
        survey(dataset, encoder.views.settings.window, cache, encoder.views)
        images = images_of(dataset.cases, encoder.views, cache)
        images.keep_readable(dataset)
        _warn_of_skipped(dataset)
    if adds_unlabelled or not dataset.classes():
        in_a_split = [case for case in dataset.cases if case.split]
        unlabelled = [case for case in dataset.cases if not case.split]
        copies = held_out_among(unlabelled, in_a_split, encoder.views.settings.window, cache)
        rows = np.flatnonzero([not is_held_out(case) and case.path not in copies for case in dataset.cases])
    cases = updating.cases_of(dataset, absolute(settings.source))
    encoded = encoder.encode_rows(images, rows, cache)
    with locked(run.path, wait=True):
        gallery = Gallery.open_or_create(run.gallery, encoder.identity, encoded)
        are_new = not len(gallery)
        for part in transactions(len(rows), len(rows)):
            previews = [as_jpeg(images[row]) for row in rows[part]]
            gallery.put([cases[row] for row in rows[part]], encoded[part], previews, are_new=are_new)
        if len(val := dataset.rows("val")):
            val = val[upkeep.validation_rows_to_keep(len(val))]
            appearances = encoder.encode_rows(images, val, cache).appearances
            upkeep.store_validation_appearances(run, appearances, [cases[row].digest for row in val])
        build_index(gallery, run, encoder)
