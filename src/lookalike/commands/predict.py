"""The `predict` command."""

from pathlib import Path
from typing import Any

from lookalike.console import note, warn
from lookalike.data.images.files import absolute
from lookalike.data.reading import read_image_or_dataset
from lookalike.errors import LookalikeError, some_of
from lookalike.evaluation.run_predictor import RunPredictor
from lookalike.gallery.answer import rows_of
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
) -> list[dict[str, Any]]:
    """A row for each readable image. With `out` they are also written there, the differential joined by bars."""
    if out:
        if out.suffix.lower() != ".csv" or absolute(out).resolve() in [
            absolute(one).resolve() for one in (data, columns.join) if one
        ]:
            raise LookalikeError(f"{out} must end in .csv, and be none of the tables that are read.")
        refuse_existing(out, overwrite)
    encoder = open_encoder(run, device)
    dataset = read_image_or_dataset(columns.data_settings(data), encoder.network.description.cases)
    predictor = RunPredictor(RunFolder(run), encoder, cache_dir)
    # For no image at first, so that a model which cannot answer says so before the long work.
    for text in predictor.answer(encoder.encode_all([]), level).notes:
        note(text)
    encoded = encoder.encode_all(dataset.items(), dataset.skipped)
    dataset.drop_skipped()
    answer = predictor.answer(encoded, level)
    rows: list[dict[str, Any]] = [
        {"path": str(sample.path)} | ({"case": dataset.case_names.get(sample.path)} if dataset.case_names else {}) | row
        for sample, row in zip(dataset.samples, rows_of(answer), strict=True)
    ]
    if unfamiliar := [Path(row["path"]).name for row in rows if row["unfamiliar"]]:
        warn(f"{len(unfamiliar):,} images are unlike the training images, and get no answer: {some_of(unfamiliar)}.")
    if out:
        write_csv(out, [row | {"differential": "|".join(row["differential"])} for row in rows])
        note(f"Wrote {len(rows):,} answers to {out}")
    return rows
