"""Opening what a run has stored."""

from pathlib import Path

from lookalike.data.cache.images import ImageCache
from lookalike.data.dataset import Dataset
from lookalike.data.split_file import read_split
from lookalike.data.views import Views
from lookalike.errors import LookalikeError, some_of
from lookalike.models.devices import HardwareSettings, choose_runtime
from lookalike.models.network import Network
from lookalike.models.saving import DESCRIPTION_FILE, load_network
from lookalike.segment.segmenter import Segmenter, load_segmenter
from lookalike.storage.cache import Cache
from lookalike.storage.run_folder import RunFolder


def open_network(path: str | Path, device: str | None) -> Network:
    """From a run, or from its `model/` folder alone."""
    folder = Path(path).expanduser()
    if not (folder / DESCRIPTION_FILE).exists():
        RunFolder(folder).require_model()
        folder = RunFolder(folder).model
    return load_network(folder).to(choose_runtime(HardwareSettings(device=device)).device)


def open_segmenter(run: RunFolder, device: str | None) -> Segmenter:
    run.require_model()
    if not run.segmenter.exists():
        raise LookalikeError(f"{run.path} has no segmenter yet. Make one with `lookalike segment train`.")
    return load_segmenter(run.segmenter, choose_runtime(HardwareSettings(device=device)).device)


def open_own_data(run: RunFolder, views: Views, cache: Cache) -> tuple[Dataset, ImageCache]:
    dataset = read_split(run.split)
    if not any(sample.path.exists() for sample in dataset.samples):
        raise LookalikeError(
            f"The images of {run.path}, such as {dataset.samples[0].path}, are no longer there. "
            "Put them back, or evaluate their new place as DATA with --on test."
        )
    recorded = {sample.path: sample.digest for sample in dataset.samples}
    images = ImageCache(dataset, views, cache)
    if changed := [sample.path.name for sample in dataset.samples if sample.digest != recorded[sample.path]]:
        dataset.warn(f"{len(changed)} images have changed since the training: {some_of(changed)}.")
    return dataset, images
