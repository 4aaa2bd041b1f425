"""The `score` command: metrics for embeddings made elsewhere."""

from pathlib import Path

import numpy as np

from lookalike.console import note, warn
from lookalike.data.checks.leaks import leak_warning, leaked_rows
from lookalike.data.reading import read_dataset
from lookalike.errors import LookalikeError, some_of
from lookalike.evaluation.embedding_file import matching_samples, read_embeddings
from lookalike.metrics.intervals import Metrics
from lookalike.metrics.scoring import score_as
from lookalike.metrics.trivial import trivial_results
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
    leaked = np.zeros(len(rows), bool)
    if splits in (["val"], ["test"]):
        # No image is read here, so only groups can show a leak, and duplicates cannot.
        leaked_paths = {dataset.samples[row].path for row in leaked_rows(dataset, splits[0])}
        leaked = np.array([samples[row].path in leaked_paths for row in rows])

    def scored(chosen: list[int]) -> Metrics:
        labels, groups = [samples[row].label for row in chosen], [samples[row].group for row in chosen]
        return score_as(dataset.kind, vectors[chosen], labels, groups)

    metrics, leaks = scored(rows), []
    if leaked.any():
        whole, clean = metrics, np.array(rows)[~leaked].tolist()
        try:
            metrics = scored(clean)
        except LookalikeError:  # The whole was scored, so the cause is that too few images remain.
            metrics = {"queries": 0, "queries_left_out": len(clean), "intervals": {}, "label_kind": dataset.kind.name}
        metrics |= {"leaked_queries": int(leaked.sum()), "with_leaks": whole}
        leaks = [leak_warning(int(leaked.sum()), len(clean), splits[0])]
    alarms = [*trivial_results(metrics), *leaks]
    for alarm in alarms:
        warn(alarm)
    return metrics | {"alarms": alarms, "warnings": alarms}
