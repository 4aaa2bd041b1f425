"""The `recalibrate` command, which fits a model's probabilities and thresholds to a sample from another source."""

from typing import Any, Unpack

from lookalike.api.arguments import Data, as_path, data_path, with_options
from lookalike.api.evaluation import read_other_data
from lookalike.api.gallery import begin_gallery_run, check_target_of_copy
from lookalike.api.model import Model, run_folder_of
from lookalike.api.opening import open_encoder
from lookalike.config.options import AnyPath, RecalibrateOptions, data_settings, goal_of
from lookalike.console import note
from lookalike.data.class_names import ClassNames
from lookalike.data.dataset import Dataset
from lookalike.data.split_file import read_split, write_split
from lookalike.evaluation.recalibration import recalibrate_to
from lookalike.inference.model_folder import model_folder
from lookalike.settings import updated
from lookalike.storage.run_folder import RunFolder, cache_of, locked


@with_options
def recalibrate(
    run: Model | AnyPath, data: Data, out: AnyPath, *, device: str | None = None, **options: Unpack[RecalibrateOptions]
) -> dict[str, Any]:
    """Fit a model's probabilities and thresholds to a labelled sample, as `lookalike recalibrate` does.

    Nothing is trained, and the embeddings do not change. The result is a new run, and `run` stays as it is.

    Args:
        run: A `Model`, or the path of a run or of a `model/` folder.
        data: A random sample of the images that the model will see, with their labels: a folder, a table file or a
            DataFrame.
        out: The folder to write the new run to.
        device: Where to compute: `"cpu"`, `"cuda"` or `"mps"`. By default the fastest available device is used.

    Returns:
        The metrics on the sample `before` and `after` the recalibration, as `lookalike recalibrate --json` prints them.
    """
    origin, target, goal = run_folder_of(run), RunFolder(as_path(out)), goal_of(options)
    check_target_of_copy(origin, target, overwrite := options.get("overwrite", False))
    encoder, cache = open_encoder(origin.path, device), cache_of(origin, options.get("cache_dir"))
    with data_path(data, options) as source:
        config, dataset = read_other_data(origin, encoder, data_settings(source, options))
        result = recalibrate_to(origin, config, encoder, dataset, goal, cache)
    earlier = read_split(origin.split).cases if origin.marker.exists() else []
    config = updated(config, data=updated(config.data, hide_names=config.data.hide_names or origin.hides_names))
    begin_gallery_run(target, encoder, config, None, overwrite)
    with locked(target.path):
        result.predictor.write(target.predictor, encoder.identity)
        # The new run lists the images that made its model, so that an evaluation on other data can leave them out.
        target.update_manifest(label_kind=encoder.description.label_kind.stored())
        write_split(target.split, Dataset([*(case for case in earlier if case.split != "test"), *result.sample]))
        if names := ClassNames.read(model_folder(origin.path)):
            names.write(target.model)
    cache_of(target, cache.folder)  # This records the cache in the new run.
    note(f"The recalibrated run is {target.path}. To search with it too, fill its gallery with `lookalike index`.")
    return result.metrics
