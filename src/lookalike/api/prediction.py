"""The `predict` command: a row of probabilities for each case of a data set."""

from itertools import islice
from pathlib import Path
from typing import Any, Unpack

from lookalike.api.arguments import (
    Data,
    data_path,
    optional_path,
    with_options,
)
from lookalike.api.model import Model, run_folder_of
from lookalike.api.results import Rows
from lookalike.config.options import DEFAULT_LEVEL, AnyPath, DataOptions, data_settings
from lookalike.console import note, warn
from lookalike.data.dataset import Dataset
from lookalike.data.reading import read_image_or_dataset
from lookalike.errors import LookalikeError, some_of
from lookalike.evaluation.run_predictor import RunPredictor
from lookalike.inference.encoded import Parts
from lookalike.io.files import absolute
from lookalike.prediction.answer import number_ranges, rows_of
from lookalike.storage.atomic import refuse_existing
from lookalike.storage.spreadsheet import write_csv


@with_options
def predict(
    run: Model | AnyPath,
    data: Data,
    *,
    out: AnyPath | None = None,
    level: float = DEFAULT_LEVEL,
    per_image: bool = False,
    overwrite: bool = False,
    device: str | None = None,
    cache_dir: AnyPath | None = None,
    **options: Unpack[DataOptions],
) -> Rows:
    """Answer for each image of a data set, as `lookalike predict` does. `Model.predict` takes images themselves.

    Args:
        run: A model, or the path of a run or of a `model/` folder.
        data: An image's file, a folder, a table's file or a DataFrame.
        out: Also write the answers to this CSV file.
        level: How often the differential holds the true class, for each class.
        per_image: Give a row for each frame, slice or tile, with its `number`.
        overwrite: Replace an existing `out`.
        device: `"cpu"`, `"cuda"` or `"mps"`; by default the best that is present.
        cache_dir: Where decoded images and features are kept; by default in the cache that the run was trained with.

    Returns:
        What `--json` prints, as a list with `to_frame()`.
    """
    from lookalike.networks.saving import open_encoder

    folder, target = run_folder_of(run), optional_path(out)
    with data_path(data, options) as source:
        if target:
            tables = [absolute(table).resolve() for table in (source, options.get("join")) if table]
            if target.suffix.lower() != ".csv" or absolute(target).resolve() in tables:
                raise LookalikeError(f"{target} must end in .csv, and be none of the tables that are read.")
            refuse_existing(target, overwrite)
        encoder = open_encoder(folder.path, device)
        dataset = read_image_or_dataset(data_settings(source, options), encoder.description.cases)
    rows = _predict_rows(RunPredictor(folder, encoder, cache_dir), dataset, level, per_image)
    if target:
        write_csv(target, list(map(_as_cells, rows)))
        note(f"Wrote {len(rows):,} answers to {target}")
    return Rows(rows)


def _predict_rows(predictor: RunPredictor, dataset: Dataset, level: float, per_image: bool) -> list[dict[str, Any]]:
    """A row for each readable case, or with `per_image` for each of its images."""
    rows: list[dict[str, Any]] = []
    said: set[str] = set()
    # Lazily, since the encoder notes an unreadable file only once it has come to it.
    readable = (sample.path for sample in dataset.cases if str(sample.path) not in dataset.skipped)
    for answer, encoded in predictor.answer_each(dataset.inputs(), dataset.skipped, level, per_image):
        for text in answer.notes:
            if text not in said:
                said.add(text)
                note(text)
        paths = list(islice(readable, len(encoded.vectors)))
        places = range(len(paths)) if answer.case is None else (answer.case - answer.case[:1]).tolist()
        for place, row in zip(places, rows_of(answer), strict=True):
            path, parts = paths[place], None if encoded.parts is None else encoded.parts[place]
            case = {"case": dataset.case_names.get(path)} if dataset.case_names else {}
            image = _image_columns(path, parts, row["number"]) if per_image else {}
            rows.append({"path": str(path)} | case | image | row)
    dataset.drop_skipped()
    if any("frames" in row for row in rows):
        rows = [row | {"frames": row.get("frames")} for row in rows]
    if unfamiliar := [Path(row["path"]).name for row in rows if row["unfamiliar"]]:
        names = some_of(dict.fromkeys(unfamiliar))
        counted = "frames or images" if per_image else "images"
        warn(f"{len(unfamiliar):,} {counted} are unlike the training images, and get no answer: {names}.")
    return rows


def _image_columns(case: Path, parts: Parts | None, number: int) -> dict[str, Any]:
    """Where an image of a case is stored: its file or tile, and its place in a file that holds several."""
    image = parts.described(case, number) if parts else {"path": str(case), "slice": None}
    return {"number": number, "image": image["path"], "slice": image["slice"]}


def _as_cells(row: dict[str, Any]) -> dict[str, Any]:
    """Classes are joined by bars, and the numbers of frames are written as ranges."""
    cells = row | {"differential": "|".join(row["differential"])}
    if not (frames := row.get("frames")):
        return cells
    shown_in = (f"{name}: {' '.join(number_ranges(numbers))}" for name, numbers in frames["shown_in"].items())
    unfamiliar = " ".join(number_ranges(frames["unfamiliar"]))
    return cells | {"frames": frames["count"], "shown_in": "|".join(shown_in), "unfamiliar_frames": unfamiliar}
