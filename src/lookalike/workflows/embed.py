"""The `embed` command, and the embedding of any image files."""

from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import numpy as np
import torch

from lookalike.console import progress_bar
from lookalike.data.dataset import Dataset
from lookalike.data.image_cache import in_parallel
from lookalike.data.images import UnreadableImage, decode, read_file
from lookalike.data.reading import read_dataset
from lookalike.errors import LookalikeError
from lookalike.models.network import Network
from lookalike.models.saving import DESCRIPTION_FILE, load_network
from lookalike.storage.atomic import atomic_path, refuse_existing
from lookalike.storage.run_folder import RunFolder
from lookalike.training.devices import HardwareSettings, choose_runtime
from lookalike.training.inputs import batch_size_for
from lookalike.workflows.options import ColumnOptions


def open_network(path: str | Path, device: str | None) -> Network:
    """From a run, or from its `model/` folder alone."""
    folder = Path(path).expanduser()
    if not (folder / DESCRIPTION_FILE).exists():
        RunFolder(folder).require_model()
        folder = RunFolder(folder).model
    return load_network(folder).to(choose_runtime(HardwareSettings(device=device)).device)


def embed_files(network: Network, paths: Sequence[Path], skipped: dict[str, str] | None = None) -> np.ndarray:
    """Unit vectors (N, D) in float32. An unreadable file is an error, unless `skipped` is there to note it in."""

    def view(path: Path) -> np.ndarray | UnreadableImage:
        try:
            return network.views.evaluation_view(network.views.reduce(decode(read_file(path), path)))
        except UnreadableImage as error:
            return error

    def readable() -> Iterator[np.ndarray]:
        for path, result in zip(paths, in_parallel(view, paths), strict=True):
            if not isinstance(result, UnreadableImage):
                yield result
            elif skipped is None:
                raise result
            else:
                skipped[str(path)] = result.reason

    vectors, done, views = np.empty((len(paths), sum(network.rest.sizes)), np.float32), 0, readable()
    with progress_bar("Embedding", len(paths)) as advance, torch.no_grad():
        while batch := list(islice(views, batch_size_for(network.views))):
            output = network(torch.from_numpy(np.stack(batch)))
            vectors[done : done + len(batch)] = output.joined(network.rest.weights).cpu().numpy()
            done += len(batch)
            advance(len(batch))
    return vectors[:done]


def embed(run: Path, data: Path, out: Path, columns: ColumnOptions, overwrite: bool, device: str | None) -> int:
    """Write the arrays `paths` and `embeddings`, and return how many images they hold."""
    if out.suffix.lower() != ".npz":
        raise LookalikeError(f"{out} must end in .npz.")
    refuse_existing(out, overwrite)
    dataset = read_dataset(columns.data_settings(data), labelled=False)
    vectors = embed_files(open_network(run, device), [sample.path for sample in dataset.samples], dataset.skipped)
    dataset = Dataset(
        [sample for sample in dataset.samples if str(sample.path) not in dataset.skipped], dataset.skipped
    )
    dataset.check_skipped()
    with atomic_path(out) as temporary, temporary.open("wb") as file:
        np.savez(file, paths=np.array([str(sample.path) for sample in dataset.samples]), embeddings=vectors)
    return len(vectors)
