"""The `predict` command: a row of probabilities for each case of a data set."""

from functools import partial
from itertools import groupby, islice
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from lookalike.api.arguments import (
    Data,
    data_path,
    optional_path,
    with_options,
)
from lookalike.api.model import Model, run_folder_of
from lookalike.api.opening import open_encoder
from lookalike.api.results import Rows
from lookalike.config.options import DEFAULT_LEVEL, AnyPath, DataOptions, data_settings
from lookalike.console import note, warn
from lookalike.data.cases import files_of
from lookalike.data.class_names import ClassNames
from lookalike.data.dataset import Dataset
from lookalike.data.reading import read_image_or_dataset
from lookalike.errors import LookalikeError, counted, some_of
from lookalike.evaluation.run_predictor import RunPredictor
from lookalike.inference.encoded import Parts
from lookalike.inference.model_folder import model_folder
from lookalike.io.files import absolute
from lookalike.io.video import seconds_of, time_of
from lookalike.metrics.shift import shift_warnings
from lookalike.networks.opening import compile_meanwhile
from lookalike.prediction.answer import number_ranges, rows_of, time_ranges, with_joined_lists
from lookalike.prediction.priors import Priors
from lookalike.report.picture_file import check_picture_target, write_picture
from lookalike.storage.atomic import refuse_existing
from lookalike.storage.spreadsheet import write_csv

_FEWEST_CASES_TO_COMPARE, _MOST_CASES_TO_COMPARE = 20, 5000
_MOST_CASES_IN_A_PLOT = 12


@with_options
def predict(
    run: Model | AnyPath,
    data: Data,
    *,
    out: AnyPath | None = None,
    level: float = DEFAULT_LEVEL,
    per_image: bool = False,
    plot: AnyPath | None = None,
    priors: Priors = None,
    overwrite: bool = False,
    device: str | None = None,
    cache_dir: AnyPath | None = None,
    **options: Unpack[DataOptions],
) -> Rows:
    """Predict the classes of each image in a data set, as `lookalike predict` does.

    To predict for images that are already in memory, use `Model.predict`.

    Args:
        run: A `Model`, or the path of a run or of a `model/` folder.
        data: An image file, a folder of images, a table file or a DataFrame.
        out: A CSV file to write the predictions to.
        level: The share of each class's cases for which the differential should contain that class. A higher level
            gives longer differentials.
        per_image: Give a row for each frame, slice or tile instead of each case. Each row then has its image's
            `number`, and the row of a video's frame has its `seconds`.
        plot: A .png, .jpg, .pdf or .svg file in which to draw the predictions over the time of each video, or over the
            images of each case. This implies `per_image`.
        priors: Give the probabilities for another population: `"equal"` if all classes are equally common in it, or
            their shares, such as `{"mel": 0.02}`.
        overwrite: Replace the files `out` and `plot` if they exist.
        device: Where to compute: `"cpu"`, `"cuda"` or `"mps"`. By default the fastest available device is used.
        cache_dir: The folder for cached images and features. The default is the cache that the run was trained with.

    Returns:
        The rows that `lookalike predict --json` prints, as a list that also has `to_frame()`.
    """
    folder, target, picture = run_folder_of(run), optional_path(out), optional_path(plot)
    with data_path(data, options) as source:
        if target:
            tables = [absolute(table).resolve() for table in (source, options.get("join")) if table]
            if target.suffix.lower() != ".csv" or absolute(target).resolve() in tables:
                raise LookalikeError(
                    f"The output file {target} must end in .csv, and must not be one of the tables that are read. "
                    "For a picture, pass --plot."
                )
            refuse_existing(target, overwrite)
        compile_meanwhile(encoder := open_encoder(folder.path, device))
        dataset = read_image_or_dataset(data_settings(source, options), encoder.description.cases)
    if picture:
        _check_can_plot(picture, dataset, overwrite)
    rows = _predict_rows(RunPredictor(folder, encoder, cache_dir), dataset, level, per_image or bool(picture), priors)
    if target:
        write_csv(target, list(map(_as_cells, rows)))
        note(f"Wrote {counted(len(rows), 'prediction')} to {target}")
    if picture:
        from lookalike.report.timeline import timeline_plot

        cases = [(file.name, list(case)) for file, case in groupby(rows, lambda row: _whole(Path(row["path"])))]
        names = ClassNames.read(model_folder(folder.path))
        write_picture(partial(timeline_plot, cases, folder.hides_names, names), picture)
        note(f"The timeline is {picture}")
    return Rows(rows)


def _whole(case: Path) -> Path:
    """Return the video of a frame, since `--case none` makes a case of each frame. Return any other path as it is."""
    return case if seconds_of(case) is None else case.parent


def _check_can_plot(picture: Path, dataset: Dataset, overwrite: bool) -> None:
    check_picture_target(picture, (file for item in dataset.inputs() for file in files_of(item)), overwrite)
    if not all(case.images or seconds_of(case.path) is not None for case in dataset.cases):
        raise LookalikeError(
            "--plot is for videos, loops and volumes, but these data hold single images. Leave it out."
        )
    if (count := len({_whole(case.path) for case in dataset.cases})) > _MOST_CASES_IN_A_PLOT:
        raise LookalikeError(f"--plot can show up to {_MOST_CASES_IN_A_PLOT} cases, not {count:,}. Give fewer cases.")


def _predict_rows(
    predictor: RunPredictor, dataset: Dataset, level: float, per_image: bool, priors: Priors
) -> list[dict[str, Any]]:
    """Return a row of predictions for each readable case or, with `per_image`, for each image of each case."""
    rows: list[dict[str, Any]] = []
    printed_notes: set[str] = set()
    appearances, probabilities, compared = [], [], []
    step = 1 + len(dataset) // _MOST_CASES_TO_COMPARE
    # This is a generator, since a file is known to be unreadable only once the encoder has reached it.
    readable = (entry.path for entry in dataset.cases if str(entry.path) not in dataset.skipped)
    for prediction, encoded in predictor.answer_each(dataset.inputs(), dataset.skipped, level, per_image, priors):
        for text in prediction.notes:
            if text not in printed_notes:
                printed_notes.add(text)
                note(text)
        paths = list(islice(readable, len(encoded.vectors)))
        if not per_image:
            # The test for a shift estimates the mix of classes from the images, which the user's priors must not sway.
            usual = prediction if priors is None else predictor.answer(encoded, level)
            appearances.append(encoded.appearances[::step].copy())
            probabilities.append(usual.probabilities[::step])
            compared += paths[::step]
        places = range(len(paths)) if prediction.case is None else (prediction.case - prediction.case[:1]).tolist()
        for place, row in zip(places, rows_of(prediction), strict=True):
            path, parts = paths[place], None if encoded.parts is None else encoded.parts[place]
            case = {"case": dataset.case_names.get(path)} if dataset.case_names else {}
            image = _image_columns(path, parts, row["number"]) if per_image else time_of(path)
            rows.append({"path": str(path)} | case | image | row)
    dataset.drop_skipped()
    if len(compared) >= _FEWEST_CASES_TO_COMPARE:
        _warn_of_shift(predictor, dataset, compared, np.vstack(appearances), np.vstack(probabilities))
    for name in ("frames", "seconds"):
        if any(name in row for row in rows):
            rows = [row | {name: row.get(name)} for row in rows]
    if unfamiliar := [Path(row["path"]).name for row in rows if row["unfamiliar"]]:
        names = some_of(dict.fromkeys(unfamiliar))
        nouns = ("frame or image is", "frames or images are") if per_image else ("image is", "images are")
        outcome = "they get" if unfamiliar[1:] else "it gets"
        warn(f"{counted(len(unfamiliar), *nouns)} unlike the training images, so {outcome} no prediction: {names}.")
    return rows


def _warn_of_shift(
    predictor: RunPredictor, dataset: Dataset, paths: list[Path], appearances: np.ndarray, probabilities: np.ndarray
) -> None:
    """Warn if the cases at these paths differ from the training images as a whole."""
    group_of = dict(zip((case.path for case in dataset.cases), dataset.groups().tolist(), strict=True))
    shift = predictor.shift_of(appearances, probabilities, np.array([group_of[path] for path in paths]))
    caveat = " Each image was counted as a separate patient. If a few patients have them all, pass --group."
    for warning in shift_warnings(shift):
        warn(warning + caveat * (not dataset.has_groups))


def _image_columns(case: Path, parts: Parts | None, number: int) -> dict[str, Any]:
    """Return the columns that locate one image of a case: its number and time, its file, and its slice there."""
    image = parts.described(case, number) if parts else {"path": str(case), "slice": None}
    return {"number": number, **time_of(Path(str(image["path"]))), "image": image["path"], "slice": image["slice"]}


def _as_cells(row: dict[str, Any]) -> dict[str, Any]:
    """Flatten a row of predictions for a CSV file: join classes with `|`, and write frame numbers as ranges."""
    cells = with_joined_lists(row)
    if not (frames := row.get("frames")):
        return cells
    shown_in = (f"{name}: {' '.join(number_ranges(numbers))}" for name, numbers in frames["shown_in"].items())
    unfamiliar = " ".join(number_ranges(frames["unfamiliar"]))
    cells |= {"frames": frames["count"], "shown_in": "|".join(shown_in), "unfamiliar_frames": unfamiliar}
    shown_at = (f"{name}: {' '.join(time_ranges(spans))}" for name, spans in frames.get("shown_at", {}).items())
    return cells | ({"shown_at": "|".join(shown_at)} if "shown_at" in frames else {})
