"""The `embed` command."""

from pathlib import Path

import numpy as np

from lookalike.data.reading import read_dataset
from lookalike.errors import LookalikeError
from lookalike.models.saving import open_encoder
from lookalike.planning.options import ColumnOptions
from lookalike.storage.atomic import atomic_path, refuse_existing


def embed(run: Path, data: Path, out: Path, columns: ColumnOptions, overwrite: bool, device: str | None) -> int:
    """Write the arrays `paths` and `embeddings`, and return how many images they hold."""
    if out.suffix.lower() != ".npz":
        raise LookalikeError(f"{out} must end in .npz.")
    refuse_existing(out, overwrite)
    encoder = open_encoder(run, device)
    dataset = read_dataset(columns.data_settings(data), labelled=False, cases=encoder.network.description.cases)
    vectors = encoder.embed_dataset(dataset)
    with atomic_path(out) as temporary, temporary.open("wb") as file:
        np.savez(file, paths=np.array([str(sample.path) for sample in dataset.samples]), embeddings=vectors)
    return len(vectors)
