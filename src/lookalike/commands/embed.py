"""The `embed` command. It keeps finished parts beside its output, so that it goes on after a kill."""

import json
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from lookalike.console import progress_bar
from lookalike.data.cases.stack import Stack, stamp_of
from lookalike.data.reading import read_dataset
from lookalike.errors import LookalikeError
from lookalike.models.encoder import Encoder
from lookalike.planning.options import ColumnOptions
from lookalike.storage.atomic import atomic_path, refuse_existing, remove
from lookalike.storage.cache import key_of

_IMAGES_IN_A_PART, _CASES_IN_A_PART = 2048, 32


def embed(encoder: Encoder, data: Path, out: Path, columns: ColumnOptions, overwrite: bool) -> int:
    """Write the arrays `paths` and `embeddings`, and return how many images they hold."""
    if out.suffix.lower() != ".npz":
        raise LookalikeError(f"{out} must end in .npz.")
    refuse_existing(out, overwrite)
    dataset = read_dataset(columns.data_settings(data), labelled=False, cases=encoder.network.description.cases)
    items, size = dataset.items(), _CASES_IN_A_PART if dataset.has_cases else _IMAGES_IN_A_PART
    folder, parts = out.with_name(f".{out.name}.parts"), []
    with progress_bar("Embedding", len(items)) as advance:
        for start in range(0, len(items), size):
            parts.append(_part(encoder, items[start : start + size], folder, advance))
            with np.load(parts[-1]) as part:
                dataset.skipped |= json.loads(part["skipped"].item())
    try:
        dataset.drop_skipped()
    except LookalikeError:
        remove(folder)
        raise
    _join(parts, [str(sample.path) for sample in dataset.samples], sum(encoder.network.subspaces.sizes), out)
    remove(folder)
    return len(dataset)


def _part(encoder: Encoder, items: Sequence[Path | Stack], folder: Path, advance: Callable[[float], None]) -> Path:
    """Its name depends on the model and the files, so that a part of any others is never taken for it."""
    path = folder / f"{key_of(encoder.identity, [(str(one), stamp_of(one)) for one in items]).hex()}.npz"
    if path.exists():
        advance(len(items))
        return path
    skipped: dict[str, str] = {}
    vectors = [np.empty((0, sum(encoder.network.subspaces.sizes)), np.float32)]
    for batch, encoded in encoder.encode_items(items, skipped):
        vectors.append(encoded.vectors)
        advance(len(batch))
    with atomic_path(path) as temporary:
        np.savez(temporary, embeddings=np.concatenate(vectors), skipped=json.dumps(skipped))
    return path


def _join(parts: list[Path], paths: list[str], dim: int, out: Path) -> None:
    """As `np.savez`, but a part at a time, since all vectors may not fit in memory."""
    # Among the parts, so that what a kill leaves of it is deleted with them.
    joined = parts[0].with_name("joined.npz")
    with atomic_path(joined) as unfinished, zipfile.ZipFile(unfinished, "w") as archive:
        with archive.open("paths.npy", "w", force_zip64=True) as file:
            npy.write_array(file, np.array(paths))
        with archive.open("embeddings.npy", "w", force_zip64=True) as file:
            npy.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (len(paths), dim)})
            for path in parts:
                with np.load(path) as part:
                    file.write(part["embeddings"].astype("<f4").tobytes())
    with atomic_path(out) as temporary:
        joined.replace(temporary)
