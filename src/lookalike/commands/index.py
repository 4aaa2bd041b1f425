"""The `index` command."""

from pathlib import Path

from lookalike.commands.gallery_run import begin_gallery_run
from lookalike.data.class_names import ClassNames
from lookalike.data.images.files import absolute
from lookalike.data.inheriting import OF_THE_SECOND_TABLE, inherited_data
from lookalike.data.reading import read_dataset
from lookalike.data.settings import DataSettings
from lookalike.data.split_file import read_split
from lookalike.errors import LookalikeError
from lookalike.gallery.indexing import index_dataset
from lookalike.gallery.updating import Changes
from lookalike.models.encoder import Encoder
from lookalike.models.saving import holds_model, model_folder
from lookalike.planning.config import read_config
from lookalike.planning.request import request_for_model
from lookalike.planning.start_from import data_settings_of, run_of
from lookalike.settings import updated
from lookalike.storage.run_folder import RunFolder


def index(
    run: RunFolder,
    encoder: Encoder,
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
    like, cases = read_config(run.config).data, encoder.network.description.cases
    if like.join:  # It may hold the groups.
        data = updated(data, **inherited_data(data.model_dump(exclude_defaults=True), like, OF_THE_SECOND_TABLE))
    dataset = read_dataset(data, labelled=False, like=like, cases=cases, known=read_split(run.split).samples)
    source = absolute(data.source)
    return index_dataset(
        run, encoder, dataset, source, prune, dry_run, folder_labels, cache_dir, keeps_out_held_out=not include_held_out
    )


def index_anew(
    home: RunFolder | None,
    encoder: Encoder,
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
        known = read_split(run_of(home.path).split).samples if run_of(home.path).marker.exists() else []
        folder_labels = data.folder_labels if folder_labels is None else folder_labels
    config = request_for_model(encoder.network.description, data)
    dataset = read_dataset(config.data, labelled=False, cases=encoder.network.description.cases, known=known)
    predictor = home and model_folder(home.path) / run.predictor.name
    stored = predictor.read_bytes() if predictor and predictor.exists() else None
    begin_gallery_run(run, encoder.network, config, stored, overwrite)
    if home and (names := ClassNames.read(model_folder(home.path))):
        names.write(run.model)
    return index_dataset(
        run, encoder, dataset, absolute(data.source), prune=False, dry_run=False, folder_labels=folder_labels
    )
