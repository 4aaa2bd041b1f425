"""What follows a change to a gallery: compaction, its index, and the calibration of its warning."""

import zlib

import numpy as np
from safetensors.numpy import load_file, save

from lookalike.console import warn
from lookalike.data.split_file import read_split
from lookalike.gallery.familiarity import FEWEST_IMAGES, FILE, Familiarity
from lookalike.gallery.nearest import update_index
from lookalike.gallery.store import Gallery, matrix
from lookalike.models.encoder import Encoder
from lookalike.storage.atomic import remove, write_bytes
from lookalike.storage.run_folder import RunFolder

_VALIDATION_FILE = "validation.safetensors"
_MOST_FITTED, _MOST_ORDINARY = 20_000, 2000
_HELD_OUT_ONE_IN, _FEWEST_GROUPS_TO_HOLD_OUT = 7, 200


def build_index(gallery: Gallery, run: RunFolder, encoder: Encoder) -> None:
    """The notes say for which version it was done, so this also finishes the work of a command that was killed."""
    if gallery.notes["settled"] != gallery.version or not (gallery.folder / FILE).exists():
        gallery.compact()
        update_index(gallery)
        _calibrate(gallery, run, encoder)
        gallery.write_notes(settled=gallery.version)


def keep_validation(gallery: Gallery, appearances: np.ndarray) -> None:
    """So that the warning can be calibrated again when the validation images are out of reach."""
    chosen = np.random.default_rng(0).permutation(len(appearances))[:_MOST_ORDINARY]
    write_bytes(gallery.folder / _VALIDATION_FILE, save({"appearances": appearances[chosen]}))


def _calibrate(gallery: Gallery, run: RunFolder, encoder: Encoder) -> None:
    """Validation images stand for new ones like the training images. For other cases, some of their groups do."""
    split_of = {sample.digest: sample.split for sample in read_split(run.split).samples}
    rows = gallery.sample(["id", "digest", "group", "appearance"], _MOST_FITTED)
    appearances = matrix(rows["appearance"])
    splits = np.array([split_of.get(digest, "other") for digest in rows["digest"].to_pylist()])
    validation = _validation(gallery, run, encoder) if (splits == "train").any() else appearances[:0]
    has_validation = len(validation) >= FEWEST_IMAGES

    keys = [group or one for group, one in zip(rows["group"].to_pylist(), rows["id"].to_pylist(), strict=True)]
    held_out = np.array([zlib.crc32(key.encode()) % _HELD_OUT_ONE_IN == 0 for key in keys], bool)
    if has_validation:
        # A few odd images that were held out would count as ordinary, and lift the limit above every warning.
        other_groups = {key for key, split in zip(keys, splits, strict=True) if split == "other"}
        held_out &= (splits == "other") & (len(other_groups) >= _FEWEST_GROUPS_TO_HOLD_OUT)
    ordinary = np.concatenate([validation, appearances[held_out]]) if has_validation else appearances[held_out]
    fitted = appearances[~held_out & ~((splits == "val") & has_validation)]
    if min(len(fitted), len(ordinary)) >= FEWEST_IMAGES:
        Familiarity.fit(fitted, ordinary).write(gallery.folder)
    else:
        remove(gallery.folder / FILE)
        warn("The gallery is too small to tell which queries are unlike it, so none will be flagged.")


def _validation(gallery: Gallery, run: RunFolder, encoder: Encoder) -> np.ndarray:
    if not (gallery.folder / _VALIDATION_FILE).exists():
        paths = [sample.path for sample in read_split(run.split).samples if sample.split == "val"]
        found = [batch.appearances for batch in encoder.encode_files(paths, skipped={})]
        if not found:
            return np.empty((0, 0))
        keep_validation(gallery, np.concatenate(found))
    return load_file(gallery.folder / _VALIDATION_FILE)["appearances"]
