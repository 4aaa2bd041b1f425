"""What follows a change to a gallery: its index, and the calibration of its warning."""

import zlib

import numpy as np

from lookalike.console import warn
from lookalike.data.split_file import split_samples
from lookalike.gallery import validation
from lookalike.gallery.familiarity import FEWEST_IMAGES, FILE, Familiarity
from lookalike.gallery.nearest import update_index
from lookalike.gallery.store import Gallery, matrix
from lookalike.inference.encoder import Encoder
from lookalike.storage.atomic import remove
from lookalike.storage.run_folder import RunFolder

_MOST_FITTED, _CHANGED_SHARE = 20_000, 0.02
_HELD_OUT_ONE_IN, _FEWEST_GROUPS_TO_HOLD_OUT = 7, 200


def build_index(gallery: Gallery, run: RunFolder, encoder: Encoder) -> None:
    """Only once enough cases have changed to matter. The notes count them, so a killed command's count too."""
    notes, count = gallery.notes, len(gallery)
    is_due = notes["settled"] is None or notes.get("changed", count) > _CHANGED_SHARE * count
    if is_due or not (gallery.folder / FILE).exists():
        update_index(gallery, encoder.subspaces)
        gallery.compact()
        _calibrate(gallery, run, encoder)
        gallery.write_notes(settled=gallery.table.version, changed=0)


def _calibrate(gallery: Gallery, run: RunFolder, encoder: Encoder) -> None:
    """Validation images stand for new ones like the training images. For other cases, some of their groups do."""
    rows = gallery.sample(["id", "digest", "group", "appearance"], _MOST_FITTED)
    appearances, digests = matrix(rows["appearance"]), rows["digest"].to_pylist()
    split_of = dict.fromkeys(digests, "other")
    split_of |= {one.digest: one.split for one in split_samples(run.split) if one.digest in split_of}
    splits = np.array([split_of[digest] for digest in digests])
    validated = validation.appearances(run, encoder) if (splits == "train").any() else appearances[:0]
    has_validation = len(validated) >= FEWEST_IMAGES

    keys = [group or one for group, one in zip(rows["group"].to_pylist(), rows["id"].to_pylist(), strict=True)]
    held_out = np.array([zlib.crc32(key.encode()) % _HELD_OUT_ONE_IN == 0 for key in keys], bool)
    if has_validation:
        # A few odd images that were held out would count as ordinary, and lift the limit above every warning.
        other_groups = {key for key, split in zip(keys, splits, strict=True) if split == "other"}
        held_out &= (splits == "other") & (len(other_groups) >= _FEWEST_GROUPS_TO_HOLD_OUT)
    ordinary = np.concatenate([validated, appearances[held_out]]) if has_validation else appearances[held_out]
    fitted = appearances[~held_out & ~((splits == "val") & has_validation)]
    if min(len(fitted), len(ordinary)) >= FEWEST_IMAGES:
        Familiarity.fit(fitted, ordinary).write(gallery.folder)
    else:
        remove(gallery.folder / FILE)
        warn("The gallery is too small to tell which queries are unlike it, so none will be flagged.")
