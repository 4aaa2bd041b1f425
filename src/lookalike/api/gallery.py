"""The commands that fill a run's gallery, and list its labels."""

import shlex
from pathlib import Path
from typing import Any

from lookalike.config.request import data_settings_of, request_for_model, run_of
from lookalike.config.settings import Config, read_config, write_config
from lookalike.console import note, warn
from lookalike.data.class_names import ClassNames
from lookalike.data.dataset import Dataset
from lookalike.data.inheriting import OF_THE_SECOND_TABLE, inherited_data
from lookalike.data.patients import warn_of_equal_ids
from lookalike.data.reading import read_dataset
from lookalike.data.settings import DataSettings
from lookalike.data.split_file import read_split, write_split
from lookalike.errors import LookalikeError
from lookalike.gallery.edited import EditedGallery, label_table
from lookalike.gallery.indexing import index_dataset
from lookalike.gallery.updating import Changes
from lookalike.io.files import absolute
from lookalike.networks.encoder import TorchEncoder
from lookalike.networks.network import Network
from lookalike.networks.saving import holds_model, model_folder, save_network
from lookalike.settings import updated
from lookalike.storage.atomic import refuse_existing, remove, write_bytes, write_text
from lookalike.storage.cache import Cache
from lookalike.storage.label_log import refuse_labels_in_cache
from lookalike.storage.manifest import Manifest
from lookalike.storage.run_folder import RunFolder, cache_of, locked


def index(
    run: RunFolder,
    encoder: TorchEncoder,
    data: DataSettings,
    prune: bool,
    dry_run: bool,
    folder_labels: bool | None,
    cache_dir: str | Path | None = None,
    include_held_out: bool = False,
) -> Changes:
    if holds_model(run.path) and not run.marker.exists():
        raise LookalikeError(f"{run.path} is a model alone, which must not hold images. Give a new run with -o.")
    run.require_model()
    like, cases = read_config(run.config).data, encoder.description.cases
    if like.join:  # It may hold the groups.
        data = updated(data, **inherited_data(data.model_dump(exclude_defaults=True), like, OF_THE_SECOND_TABLE))
    known = read_split(run.split).cases
    dataset = read_dataset(data, labelled=False, like=like, cases=cases, known=known)
    warn_of_equal_ids(known, dataset)
    source = absolute(data.source)
    return index_dataset(
        run, encoder, dataset, source, prune, dry_run, folder_labels, cache_dir, keeps_out_held_out=not include_held_out
    )


def index_anew(
    home: RunFolder | None,
    encoder: TorchEncoder,
    data: DataSettings,
    run: RunFolder,
    overwrite: bool,
    folder_labels: bool | None,
) -> Changes:
    """A new `run` with the model alone of `home`, and these images. They are read as `home` read its own."""
    if home and home.path.resolve().is_relative_to(run.path.resolve()):
        raise LookalikeError(f"The model lies in {run.path}, which would be replaced. Choose another -o.")
    run.check_can_start(overwrite)
    known = []
    if home:
        given = data.model_dump(exclude_defaults=True)
        data = updated(data, **inherited_data(given, data_settings_of(home.path)))
        known = read_split(run_of(home.path).split).cases if run_of(home.path).marker.exists() else []
        folder_labels = data.folder_labels if folder_labels is None else folder_labels
    config = request_for_model(encoder.description, data)
    dataset = read_dataset(config.data, labelled=False, cases=encoder.description.cases, known=known)
    predictor = home and model_folder(home.path) / run.predictor.name
    stored = predictor.read_bytes() if predictor and predictor.exists() else None
    begin_gallery_run(run, encoder.network, config, stored, overwrite)
    if home and (names := ClassNames.read(model_folder(home.path))):
        names.write(run.model)
    return index_dataset(
        run, encoder, dataset, absolute(data.source), prune=False, dry_run=False, folder_labels=folder_labels
    )


def begin_gallery_run(
    run: RunFolder, network: Network, config: Config, predictor: bytes | None, overwrite: bool
) -> None:
    """Start a run that holds only a model and a gallery. Its split is empty, since nothing is trained there."""
    run.check_can_start(overwrite)
    with locked(run.path):
        run.check_can_start(overwrite)
        run.set_old_run_aside()
        run.write_manifest(Manifest(asked=config.table(), hide_names=config.data.hide_names))
        write_split(run.split, Dataset([]))
        write_config(run.config, config)
        save_network(network, run.model)
        if predictor:
            write_bytes(run.predictor, predictor)
        remove(run.replaced)


def labels(run: RunFolder, encoder: TorchEncoder, out: Path | None, overwrite: bool) -> list[dict[str, Any]]:
    run.require_model()
    if out:
        if out.suffix.lower() != ".csv":
            raise LookalikeError(
                f"The labels are written as CSV, so give -o a name such as labels.csv, not {out.name}."
            )
        refuse_labels_in_cache(out)
        refuse_existing(out, overwrite)
    table = label_table(run, EditedGallery(run, encoder.identity), encoder.description)
    if table.strays:
        warn(f"{table.strays:,} edited pictures are no longer in the run, and are left out. `index` brings them back.")
    if out:
        write_text(out, table.text)
        cache = cache_of(run).folder
        cache_flags = [] if cache == Cache(None).folder else ["--cache-dir", str(cache)]
        command = shlex.join(["lookalike", "run", str(out), *table.flags, *cache_flags])
        note(f"To train on it: {command} -o NEW_RUN")
    return table.rows
