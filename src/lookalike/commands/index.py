"""The `index` command."""

from pathlib import Path

from lookalike.data.images.files import absolute
from lookalike.data.reading import read_dataset
from lookalike.data.settings import DataSettings
from lookalike.gallery.indexing import index_dataset
from lookalike.gallery.updating import Changes
from lookalike.models.encoder import Encoder
from lookalike.planning.config import read_config
from lookalike.storage.run_folder import RunFolder


def index(
    run: RunFolder,
    encoder: Encoder,
    data: DataSettings,
    prune: bool,
    dry_run: bool,
    folder_labels: bool | None,
    cache_dir: str | Path | None = None,
) -> Changes:
    run.require_model()
    dataset = read_dataset(data, labelled=False, like=read_config(run.config).data)
    return index_dataset(run, encoder, dataset, absolute(data.source), prune, dry_run, folder_labels, cache_dir)
