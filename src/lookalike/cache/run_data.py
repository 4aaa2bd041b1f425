"""Opening the data set and the images that an existing run was trained on."""

from dataclasses import replace

from lookalike.cache.images import ImageCache, decode_dataset
from lookalike.data.dataset import Dataset
from lookalike.data.labels import read_kind
from lookalike.data.split_file import read_split
from lookalike.data.views import Views
from lookalike.errors import LookalikeError, counted
from lookalike.io.archives import file_of
from lookalike.storage.cache import Cache
from lookalike.storage.run_folder import RunFolder


def require_images(run: RunFolder, dataset: Dataset) -> None:
    """Raise an error if none of the data set's image files is still where the run recorded it."""
    if dataset.cases and not any(file_of(case.path).exists() for case in dataset.cases):
        raise LookalikeError(
            f"The images of {run.path}, such as {dataset.cases[0].path}, are no longer there. "
            "Put them back, or point the run at their new folder with `lookalike relocate RUN FOLDER`."
        )


def read_run_split(run: RunFolder) -> Dataset:
    """Return the data set that a run's split file records, with the kind of labels that the run's manifest names."""
    return replace(read_split(run.split), kind=read_kind(run.read_manifest().label_kind))


def open_run_data(run: RunFolder, views: Views, cache: Cache, on: str = "train") -> tuple[Dataset, ImageCache]:
    """Return a run's data set and its cached images, and warn of images that have changed since the training.

    `on` names the split that the caller needs in addition to the training split.
    """
    dataset = read_run_split(run)
    if (empty := [split for split in (on, "train") if not len(dataset.rows(split))]) and run.read_manifest().withdrawn:
        raise LookalikeError(f"All {empty[0]} images of {run.path} were withdrawn. Train a new run.")
    if not dataset.cases:
        raise LookalikeError(
            f"{run.path} has no training, validation or test split, because its model was not trained in that run. "
            "Use the run in which the model was trained."
        )
    if on in empty and run.read_manifest().folds is not None:
        raise LookalikeError(
            f"{run.path} was validated by cross-validation folds, so it has no {on} split. "
            "To get that split, train again with --set data.validation_folds=0."
        )
    require_images(run, dataset)
    recorded = {case.path: case.digest for case in dataset.cases}
    images = decode_dataset(dataset, views, cache)
    if changed := [case.path.name for case in dataset.cases if case.digest != recorded[case.path]]:
        dataset.warn(f"{counted(len(changed), 'image has', 'images have')} changed since the training.", changed)
    return dataset, images
