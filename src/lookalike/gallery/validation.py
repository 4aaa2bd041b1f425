"""The validation images' appearances, kept so that the warning can be calibrated when the images are out of reach."""

from collections.abc import Sequence, Set

import numpy as np
from safetensors.numpy import load, save

from lookalike.data.split_file import split_samples
from lookalike.inference.encoder import Encoder
from lookalike.storage.atomic import remove, write_bytes
from lookalike.storage.run_folder import RunFolder

_FILE, _MOST_KEPT = "validation.safetensors", 2000


def chosen(count: int) -> np.ndarray:
    """Which of that many validation images to embed and keep."""
    return np.sort(np.random.default_rng(0).permutation(count)[:_MOST_KEPT])


def keep(run: RunFolder, appearances: np.ndarray, digests: Sequence[str]) -> None:
    """With each file's digest, by which its row can be found again."""
    keys = np.array([list(bytes.fromhex(digest)) for digest in digests], np.uint8)
    write_bytes(run.gallery / _FILE, save({"appearances": np.ascontiguousarray(appearances), "digests": keys}))


def appearances(run: RunFolder, encoder: Encoder) -> np.ndarray:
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
