"""Updating a gallery's search index, and its test for unfamiliar queries, after the gallery has changed.

The test is calibrated on the appearances (mean frozen features) of validation images. These are stored beside the
gallery, so that it can be calibrated again when the images themselves are no longer available.
"""

import zlib
from collections.abc import Sequence, Set

import numpy as np
from safetensors.numpy import load, save

from lookalike.console import warn
from lookalike.data.split_file import iter_split_cases
from lookalike.gallery.nearest import update_index
from lookalike.gallery.store import Gallery, matrix
from lookalike.inference.encoder import Encoder
from lookalike.prediction.familiarity import FAMILIARITY_FILE, FEWEST_IMAGES, Familiarity
from lookalike.storage.atomic import remove, write_bytes
from lookalike.storage.run_folder import RunFolder

_VALIDATION_FILE, _MOST_KEPT = "validation.safetensors", 2000


_MOST_FITTED, _CHANGED_SHARE = 20_000, 0.02
_HELD_OUT_ONE_IN, _FEWEST_GROUPS_TO_HOLD_OUT = 7, 200


def build_index(gallery: Gallery, run: RunFolder, encoder: Encoder) -> None:
    """Update the search index and recalibrate the test for unfamiliar queries, if enough cases have changed.

    The gallery's notes count the changed cases, so the changes that a killed command made are counted too.
    """
    notes, count = gallery.notes, len(gallery)
    is_due = notes["settled"] is None or notes.get("changed", count) > _CHANGED_SHARE * count
    if is_due or not (gallery.folder / FAMILIARITY_FILE).exists():
        update_index(gallery, encoder.subspaces)
        gallery.compact()
        _calibrate(gallery, run, encoder)
        gallery.write_notes(settled=gallery.table.version, changed=0)


def _calibrate(gallery: Gallery, run: RunFolder, encoder: Encoder) -> None:
    """Fit the test for unfamiliar queries to the gallery, and set its limit on ordinary images outside that fit.

    The validation images serve as ordinary images of the training kind. For cases that were indexed from other data,
    some of their groups are held out for that purpose.
    """
    rows = gallery.sample(["id", "digest", "group", "appearance"], _MOST_FITTED)
    appearances, digests = matrix(rows["appearance"]), rows["digest"].to_pylist()
    split_of = dict.fromkeys(digests, "other")
    split_of |= {case.digest: case.split for case in iter_split_cases(run.split) if case.digest in split_of}
    splits = np.array([split_of[digest] for digest in digests])
    validated = validation_appearances(run, encoder) if (splits == "train").any() else appearances[:0]
    has_validation = len(validated) >= FEWEST_IMAGES

    keys = [group or case_id for group, case_id in zip(rows["group"].to_pylist(), rows["id"].to_pylist(), strict=True)]
    held_out = np.array([zlib.crc32(key.encode()) % _HELD_OUT_ONE_IN == 0 for key in keys], bool)
    if has_validation:
        # Other data are held out only if they have many groups. Otherwise a few unusual images would count as ordinary,
        # and would raise the limit so far that no query is ever flagged.
        other_groups = {key for key, split in zip(keys, splits, strict=True) if split == "other"}
        held_out &= (splits == "other") & (len(other_groups) >= _FEWEST_GROUPS_TO_HOLD_OUT)
    ordinary = np.concatenate([validated, appearances[held_out]]) if has_validation else appearances[held_out]
    fitted = appearances[~held_out & ~((splits == "val") & has_validation)]
    if min(len(fitted), len(ordinary)) >= FEWEST_IMAGES:
        Familiarity.fit(fitted, ordinary).write(gallery.folder)
    else:
        remove(gallery.folder / FAMILIARITY_FILE)
        warn("The gallery is too small to tell which queries are unlike it, so none will be flagged.")


def validation_rows_to_keep(count: int) -> np.ndarray:
    """Return the rows of a fixed random sample of `count` validation images, whose appearances are to be stored."""
    return np.sort(np.random.default_rng(0).permutation(count)[:_MOST_KEPT])


def store_validation_appearances(run: RunFolder, appearances: np.ndarray, digests: Sequence[str]) -> None:
    """Store the validation images' appearances with their digests, by which a removal finds an image's row."""
    keys = np.array([list(bytes.fromhex(digest)) for digest in digests], np.uint8)
    write_bytes(
        run.gallery / _VALIDATION_FILE, save({"appearances": np.ascontiguousarray(appearances), "digests": keys})
    )


def validation_appearances(run: RunFolder, encoder: Encoder) -> np.ndarray:
    """Return the stored appearances of the validation images, embedding the images first if none are stored."""
    if not (run.gallery / _VALIDATION_FILE).exists():
        _embed_validation_images(run, encoder, without=set())
    return _read_validation_file(run).get("appearances", np.empty((0, 0)))


def forget_validation_images(run: RunFolder, encoder: Encoder, digests: Set[str]) -> None:
    """Erase the stored appearances of the validation images that have these digests."""
    stored = _read_validation_file(run)
    if "digests" in stored:
        staying = np.array([key.tobytes().hex() not in digests for key in stored["digests"]], bool)
        write_bytes(run.gallery / _VALIDATION_FILE, save({name: rows[staying] for name, rows in stored.items()}))
    elif any(
        case.split == "val" and case.digest in digests for case in iter_split_cases(run.split, with_withdrawn=True)
    ):
        # Release 0.1.0 did not record which image each row came from, so the whole file is made again.
        remove(run.gallery / _VALIDATION_FILE)
        _embed_validation_images(run, encoder, without=digests)


def _read_validation_file(run: RunFolder) -> dict[str, np.ndarray]:
    return load((run.gallery / _VALIDATION_FILE).read_bytes()) if (run.gallery / _VALIDATION_FILE).exists() else {}


def _embed_validation_images(run: RunFolder, encoder: Encoder, without: Set[str]) -> None:
    cases = [case for case in iter_split_cases(run.split) if case.split == "val" and case.digest not in without]
    cases = [cases[row] for row in validation_rows_to_keep(len(cases))]
    skipped: dict[str, str] = {}
    if appearances := [batch.appearances for batch in encoder.encode_files([case.input for case in cases], skipped)]:
        store_validation_appearances(
            run, np.concatenate(appearances), [case.digest for case in cases if str(case.path) not in skipped]
        )
