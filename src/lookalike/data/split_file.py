"""The split that a run used, as a CSV file."""

import csv
from collections.abc import Iterator
from contextlib import closing
from dataclasses import fields
from itertools import chain
from pathlib import Path

from lookalike.data.dataset import Dataset, Sample
from lookalike.errors import LookalikeError
from lookalike.storage.atomic import write_text
from lookalike.storage.spreadsheet import csv_lines, csv_rows


def write_split(path: Path, dataset: Dataset) -> None:
    has_cases = any(sample.images for sample in dataset.samples)
    names = [field.name for field in fields(Sample) if field.name != "images" or has_cases] * bool(dataset)
    write_text(
        path, csv_lines(chain([names], ([str(getattr(one, name)) for name in names] for one in dataset.samples)))
    )


def read_split(path: Path) -> Dataset:
    return Dataset(list(split_samples(path)))


def split_samples(path: Path) -> Iterator[Sample]:
    """One at a time, since a million at once take most of a gigabyte."""
    try:
        with closing(csv_rows(path)) as rows:
            yield from (Sample(Path(row.pop("path")), **row) for row in rows)
    except (OSError, csv.Error, KeyError, TypeError, AttributeError) as error:
        raise LookalikeError(f"{path} is missing or damaged. Restore it from a copy.") from error
