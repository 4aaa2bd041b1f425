"""The `cluster` command."""

from pathlib import Path
from typing import Any

from lookalike.data.reading import read_dataset
from lookalike.data.settings import DataSettings
from lookalike.errors import LookalikeError
from lookalike.evaluation.clusters import assign_clusters
from lookalike.models.encoder import Encoder
from lookalike.report.clusters import check_target, write_clusters


def cluster(
    encoder: Encoder, data: DataSettings, k: int | None, out: Path | None, overwrite: bool
) -> list[dict[str, Any]]:
    if out:
        check_target(out, data.source, overwrite)
    dataset = read_dataset(data, labelled=False, cases=encoder.network.description.cases)
    if k is not None and not 2 <= k <= len(dataset):
        raise LookalikeError(f"-k must lie between 2 and the number of images, {len(dataset)}, not {k}.")
    assignments = assign_clusters(dataset, encoder.embed_dataset(dataset), k)
    if out:
        write_clusters(encoder.views, assignments, {str(item): item for item in dataset.items()}, out)
    return assignments
