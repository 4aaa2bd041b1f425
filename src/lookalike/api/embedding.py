"""The commands that embed a whole data set: `embed` writes the vectors to a file, and `cluster` clusters them."""

import json
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy

from lookalike.api.arguments import check_output_file
from lookalike.api.opening import encoder_of_rank_zero
from lookalike.config.options import DataOptions, data_settings
from lookalike.console import note, progress_bar
from lookalike.data.cases import CaseFiles, stamp_of
from lookalike.data.reading import read_dataset
from lookalike.data.settings import DataSettings
from lookalike.errors import LookalikeError, counted
from lookalike.inference.encoder import Encoder
from lookalike.storage.atomic import atomic_path, remove
from lookalike.storage.cache import key_of

_IMAGES_IN_A_PART, _CASES_IN_A_PART = 2048, 32


def embed(run: Path, data: Path, out: Path, overwrite: bool, device: str | None, options: DataOptions) -> None:
    """Write the arrays `paths` and `embeddings` to an .npz file. Under `torchrun`, all ranks share the work."""
    with encoder_of_rank_zero(run, device) as encoder:
        if encoder:
            count = _write_embeddings(encoder, data_settings(data, options), out, overwrite)
            note(f"Wrote {counted(count, 'embedding')} to {out}")


def _write_embeddings(encoder: Encoder, data: DataSettings, out: Path, overwrite: bool) -> int:
    """Embed a data set into the .npz file `out`, and return the number of embeddings.

    The work is done in parts, which are kept beside `out` until the end, so that an interrupted command can continue.
    """
    check_output_file(out, ".npz", overwrite)
    dataset = read_dataset(data, labelled=False, cases=encoder.description.cases, cuts_videos=False)
    items, size = dataset.inputs(), _CASES_IN_A_PART if dataset.has_cases else _IMAGES_IN_A_PART
    folder, parts = out.with_name(f".{out.name}.parts"), []
    with progress_bar("Embedding", len(items)) as advance:
        for start in range(0, len(items), size):
            parts.append(_embed_part(encoder, items[start : start + size], folder, advance))
            with np.load(parts[-1]) as part:
                dataset.skipped |= json.loads(part["skipped"].item())
    try:
        dataset.drop_skipped()
    except LookalikeError:
        remove(folder)
        raise
    _join_parts(parts, [str(case.path) for case in dataset.cases], sum(encoder.subspaces.sizes), out)
    remove(folder)
    return len(dataset)


def _embed_part(
    encoder: Encoder, items: Sequence[Path | CaseFiles], folder: Path, advance: Callable[[float], None]
) -> Path:
    """Embed `items` into a file in `folder`, unless that file exists already, and return its path.

    The file's name is a hash of the model and the input files, so that a part is never reused for other inputs.
    """
    path = folder / f"{key_of(encoder.identity, [(str(item), stamp_of(item)) for item in items]).hex()}.npz"
    if path.exists():
        advance(len(items))
        return path
    skipped: dict[str, str] = {}
    vectors = [np.empty((0, sum(encoder.subspaces.sizes)), np.float32)]
    for batch, encoded in encoder.encode_items(items, skipped):
        vectors.append(encoded.vectors)
        advance(len(batch))
    with atomic_path(path) as temporary:
        np.savez(temporary, embeddings=np.concatenate(vectors), skipped=json.dumps(skipped))
    return path


def _join_parts(parts: list[Path], paths: list[str], dim: int, out: Path) -> None:
    """Write the same file as `np.savez` would, but one part at a time, since all vectors may not fit in memory."""
    # The file is built in the folder of the parts, so that an unfinished file is later deleted together with them.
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


def cluster(
    encoder: Encoder, data: DataSettings, k: int | None, out: Path | None, overwrite: bool
) -> list[dict[str, Any]]:
    """Cluster a data set and return a row for each case. With `out`, also write a table and contact sheets there."""
    # These are imported late, since `embed` needs neither scikit-learn nor the plots.
    from lookalike.evaluation.clusters import assign_clusters
    from lookalike.report.clusters import check_target, write_clusters

    if out:
        check_target(out, data.source, overwrite)
    dataset = read_dataset(data, labelled=False, cases=encoder.description.cases)
    if k is not None and not 2 <= k <= len(dataset):
        raise LookalikeError(f"-k must lie between 2 and the number of images, {len(dataset)}, not {k}.")
    assignments = assign_clusters(dataset, encoder.embed_dataset(dataset), k)
    if out:
        write_clusters(encoder.views, assignments, {str(item): item for item in dataset.inputs()}, out)
    return assignments
