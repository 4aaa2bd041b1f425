"""The `predict` command."""

from itertools import islice
from pathlib import Path
from typing import Any

from lookalike.console import note, warn
from lookalike.data.images.files import absolute
from lookalike.data.reading import read_image_or_dataset
from lookalike.errors import LookalikeError, some_of
from lookalike.evaluation.run_predictor import RunPredictor
from lookalike.gallery.answer import number_ranges, rows_of
from lookalike.models.encoded import Parts
from lookalike.models.saving import open_encoder
from lookalike.planning.options import ColumnOptions
from lookalike.storage.atomic import refuse_existing
from lookalike.storage.run_folder import RunFolder
from lookalike.storage.spreadsheet import write_csv


def predict(
    run: Path,
    data: Path,
    out: Path | None,
    columns: ColumnOptions,
    level: float,
    overwrite: bool,
    cache_dir: str | Path | None,
    device: str | None,
    per_image: bool = False,
) -> list[dict[str, Any]]:
    """A row for each readable case, or with `per_image` for each of its images. With `out` they are also written."""
    if out:
        if out.suffix.lower() != ".csv" or absolute(out).resolve() in [
            absolute(one).resolve() for one in (data, columns.join) if one
        ]:
            raise LookalikeError(f"{out} must end in .csv, and be none of the tables that are read.")
        refuse_existing(out, overwrite)
    encoder = open_encoder(run, device)
    dataset = read_image_or_dataset(columns.data_settings(data), encoder.network.description.cases)
    predictor = RunPredictor(RunFolder(run), encoder, cache_dir)
    rows: list[dict[str, Any]] = []
    said: set[str] = set()
    # Lazily, since the encoder notes an unreadable file only once it has come to it.
    readable = (sample.path for sample in dataset.samples if str(sample.path) not in dataset.skipped)
    for answer, encoded in predictor.answer_each(dataset.items(), dataset.skipped, level, per_image):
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
        warn(f"{len(unfamiliar):,} images are unlike the training images, and get no answer: {names}.")
    if out:
        write_csv(out, list(map(_as_cells, rows)))
        note(f"Wrote {len(rows):,} answers to {out}")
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
