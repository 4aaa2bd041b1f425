"""The `score` command: metrics for embeddings made elsewhere."""

from pathlib import Path

from lookalike.console import note
from lookalike.data.reading import read_dataset
from lookalike.errors import LookalikeError, some_of
from lookalike.evaluation.embedding_file import matching_samples, read_embeddings
from lookalike.metrics.intervals import Metrics
from lookalike.metrics.scoring import score_as
from lookalike.planning.options import ColumnOptions, Split


def score_file(file: Path, data: Path, columns: ColumnOptions, on: Split | None) -> Metrics:
    """Score every image in the file or, with `on`, those of that split of the data."""
    paths, vectors = read_embeddings(file)
    dataset = read_dataset(columns.data_settings(data))
    samples = matching_samples(paths, dataset.samples, file, data)
    rows = [row for row, sample in enumerate(samples) if on in (None, sample.split)]
    if not rows:
        raise LookalikeError(f"{data} marks none of the embedded images as {on}. Leave out --on, or name the --split.")
    if len(splits := sorted({samples[row].split for row in rows})) > 1:
        note(f"Scoring {some_of(splits)} together. To score the test split alone, pass --on test.")
    return score_as(
        dataset.kind, vectors[rows], [samples[row].label for row in rows], [samples[row].group for row in rows]
    )
