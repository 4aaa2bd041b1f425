"""The split that a run used, as a CSV file."""

import csv
from dataclasses import asdict
from pathlib import Path

from lookalike.data.dataset import Dataset, Sample
from lookalike.errors import LookalikeError
from lookalike.storage.spreadsheet import read_csv, write_csv


def write_split(path: Path, dataset: Dataset) -> None:
    rows = (asdict(sample) | {"path": str(sample.path)} for sample in dataset.samples)
    write_csv(path, [{key: cell for key, cell in row.items() if cell or key != "images"} for row in rows])


def read_split(path: Path) -> Dataset:
    try:
        return Dataset([Sample(Path(row.pop("path")), **row) for row in read_csv(path)])
    except (OSError, csv.Error, KeyError, TypeError, AttributeError) as error:
        raise LookalikeError(f"{path} is missing or damaged. Restore it from a copy.") from error
