"""What follows a change to a gallery: its index, and the calibration of its warning about unfamiliar images."""

import zlib
from collections.abc import Sequence, Set

import numpy as np
from safetensors.numpy import load, save

from lookalike.console import warn
from lookalike.data.split_file import split_samples
from lookalike.gallery.nearest import update_index
from lookalike.gallery.store import Gallery, matrix
from lookalike.inference.encoder import Encoder
from lookalike.prediction.predictor import FEWEST_IMAGES, FILE, Familiarity
from lookalike.storage.atomic import remove, write_bytes
from lookalike.storage.run_folder import RunFolder

# --- The validation images' appearances, kept so that the warning can be calibrated when the images are out of reach.

_FILE, _MOST_KEPT = "validation.safetensors", 2000


def chosen(count: int) -> np.ndarray:
    """Which of that many validation images to embed and keep."""
    return np.sort(np.random.default_rng(0).permutation(count)[:_MOST_KEPT])


def keep(run: RunFolder, appearances: np.ndarray, digests: Sequence[str]) -> None:
    """With each file's digest, by which its row can be found again."""
    keys = np.array([list(bytes.fromhex(digest)) for digest in digests], np.uint8)
    write_bytes(run.gallery / _FILE, save({"appearances": np.ascontiguousarray(appearances), "digests": keys}))


def validation_appearances(run: RunFolder, encoder: Encoder) -> np.ndarray:
    if not (run.gallery / _FILE).exists():
        _embed(run, encoder, without=set())
    return _stored(run).get("appearances", np.empty((0, 0)))


def forget(run: RunFolder, encoder: Encoder, digests: Set[str]) -> None:
    stored = _stored(run)
    if "digests" in stored:
        staying = np.array([key.tobytes().hex() not in digests for key in stored["digests"]], bool)
        write_bytes(run.gallery / _FILE, save({name: rows[staying] for name, rows in stored.items()}))
    elif any(one.split == "val" and one.digest in digests for one in split_samples(run.split, with_withdrawn=True)):
        # 0.1.0 did not note whose the rows are.
        remove(run.gallery / _FILE)
        _embed(run, encoder, without=digests)


def _stored(run: RunFolder) -> dict[str, np.ndarray]:
    return load((run.gallery / _FILE).read_bytes()) if (run.gallery / _FILE).exists() else {}


def _embed(run: RunFolder, encoder: Encoder, without: Set[str]) -> None:
    samples = [one for one in split_samples(run.split) if one.split == "val" and one.digest not in without]
    samples = [samples[row] for row in chosen(len(samples))]
    skipped: dict[str, str] = {}
    if found := [batch.appearances for batch in encoder.encode_files([one.input for one in samples], skipped)]:
        keep(run, np.concatenate(found), [one.digest for one in samples if str(one.path) not in skipped])


# --- What follows a change to a gallery: its index, and the calibration of its warning.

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
    validated = validation_appearances(run, encoder) if (splits == "train").any() else appearances[:0]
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
