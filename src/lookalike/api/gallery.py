"""The commands that fill a run's gallery, and list its labels."""

import shlex
from pathlib import Path
from typing import Any

from lookalike.config.settings import Config, read_config, write_config
from lookalike.console import note, warn
from lookalike.data.class_names import ClassNames
from lookalike.data.dataset import Dataset
from lookalike.data.inheriting import JOIN_SETTINGS, inherited_data
from lookalike.data.patients import warn_of_equal_ids
from lookalike.data.reading import read_dataset
from lookalike.data.settings import DataSettings
from lookalike.data.split_file import read_split, write_split
from lookalike.errors import LookalikeError, counted
from lookalike.gallery.edited import EditedGallery, label_table
from lookalike.gallery.indexing import index_dataset
from lookalike.gallery.updating import Changes
from lookalike.inference.encoder import Encoder
from lookalike.inference.model_folder import holds_model, model_folder
from lookalike.io.files import absolute
from lookalike.networks.opening import save_model
from lookalike.settings import updated
from lookalike.storage.atomic import refuse_existing, remove, write_bytes, write_text
from lookalike.storage.cache import Cache
from lookalike.storage.label_log import refuse_labels_in_cache
from lookalike.storage.manifest import Manifest
from lookalike.storage.run_folder import RunFolder, cache_of, locked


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
    """Add the new and changed images of a data set to a run's gallery, and return what changed."""
    if holds_model(run.path) and not run.marker.exists():
        raise LookalikeError(
            f"{run.path} holds only a model, and a model folder must not store images. Use -o to name a new run for "
            "the gallery."
        )
    run.require_model()
    run_settings, case_kind = read_config(run.config).data, encoder.description.cases
    if run_settings.join:  # The run's second table may hold the groups of the new images too.
        data = updated(data, **inherited_data(data.model_dump(exclude_defaults=True), run_settings, JOIN_SETTINGS))
    known_cases = read_split(run.split).cases
    dataset = read_dataset(data, labelled=False, like=run_settings, cases=case_kind, known=known_cases)
    warn_of_equal_ids(known_cases, dataset)
    source = absolute(data.source)
    return index_dataset(
        run, encoder, dataset, source, prune, dry_run, folder_labels, cache_dir, keeps_out_held_out=not include_held_out
    )


def index_anew(
    origin: RunFolder | None,
    encoder: Encoder,
    data: DataSettings,
    run: RunFolder,
    overwrite: bool,
    folder_labels: bool | None,
) -> Changes:
    """Create the new run `run` from a copy of the model and a gallery of `data`, and return what was added.

    `origin` is the run or model folder that the model came from, if any. The images are read with its data settings.
    """
    from lookalike.config.ancestors import data_settings_of, run_of
    from lookalike.config.request import request_for_model  # This loads PyTorch.

    check_target_of_copy(origin, run, overwrite)
    known_cases = []
    if origin:
        given = data.model_dump(exclude_defaults=True)
        data = updated(data, **inherited_data(given, data_settings_of(origin.path)))
        known_cases = read_split(run_of(origin.path).split).cases if run_of(origin.path).marker.exists() else []
        folder_labels = data.folder_labels if folder_labels is None else folder_labels
    config = request_for_model(encoder.description, data)
    dataset = read_dataset(config.data, labelled=False, cases=encoder.description.cases, known=known_cases)
    predictor_file = origin and model_folder(origin.path) / run.predictor.name
    predictor = predictor_file.read_bytes() if predictor_file and predictor_file.exists() else None
    begin_gallery_run(run, encoder, config, predictor, overwrite)
    run.update_manifest(grouped_by=dataset.grouped_by)
    if origin and (names := ClassNames.read(model_folder(origin.path))):
        names.write(run.model)
    return index_dataset(
        run, encoder, dataset, absolute(data.source), prune=False, dry_run=False, folder_labels=folder_labels
    )


def check_target_of_copy(origin: RunFolder | None, target: RunFolder, overwrite: bool) -> None:
    """Raise an error unless a new run with a copy of the model in `origin` may be written to `target`."""
    if origin and origin.path.resolve().is_relative_to(target.path.resolve()):
        raise LookalikeError(f"The model lies in {target.path}, which would be replaced. Choose another -o.")
    target.check_can_start(overwrite)


def begin_gallery_run(
    run: RunFolder, encoder: Encoder, config: Config, predictor: bytes | None, overwrite: bool
) -> None:
    """Start a run that holds only a model and a gallery. Its split is empty, since nothing is trained there."""
    run.check_can_start(overwrite)
    with locked(run.path):
        run.check_can_start(overwrite)
        run.set_old_run_aside()
        run.write_manifest(Manifest(asked=config.table(), hide_names=config.data.hide_names))
        write_split(run.split, Dataset([]))
        write_config(run.config, config)
        save_model(encoder, run.model)
        if predictor:
            write_bytes(run.predictor, predictor)
        remove(run.replaced)


def labels(run: RunFolder, encoder: Encoder, out: Path | None, overwrite: bool) -> list[dict[str, Any]]:
    """Return a row for each of the run's files with its label after all edits. With `out`, also write them as CSV."""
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
        warn(
            f"{counted(table.strays, 'edited picture is', 'edited pictures are')} no longer in the run. To include "
            "the label of such a picture, add the picture again with `lookalike index`."
        )
    if out:
        write_text(out, table.text)
        cache = cache_of(run).folder
        cache_flags = [] if cache == Cache(None).folder else ["--cache-dir", str(cache)]
        command = shlex.join(["lookalike", "run", str(out), *table.flags, *cache_flags])
        note(f"To train on it: {command} -o NEW_RUN")
    return table.rows
