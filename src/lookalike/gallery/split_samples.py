"""A run's split, a sample at a time. A million at once take most of a gigabyte."""

import csv
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from lookalike.data.dataset import Sample
from lookalike.errors import LookalikeError
from lookalike.storage.spreadsheet import csv_rows


def split_samples(path: Path) -> Iterator[Sample]:
    try:
        with closing(csv_rows(path)) as rows:
            yield from (Sample(Path(row.pop("path")), **row) for row in rows)
    except (OSError, csv.Error, KeyError, TypeError, AttributeError) as error:
        raise LookalikeError(f"{path} is missing or damaged. Restore it from a copy.") from error
