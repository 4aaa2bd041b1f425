"""The `cluster` command."""

from pathlib import Path
from typing import Any

import numpy as np

from lookalike.commands.embed import embed_dataset
from lookalike.console import note
from lookalike.data.images.files import absolute
from lookalike.data.images.pictures import read_picture
from lookalike.data.reading import read_dataset
from lookalike.data.settings import DataSettings
from lookalike.errors import LookalikeError
from lookalike.metrics.clustering import kmeans
from lookalike.models.network import Network
from lookalike.report.contact_sheet import COLUMNS, contact_sheet
from lookalike.storage.atomic import write_bytes
from lookalike.storage.run_folder import MARKER
from lookalike.storage.spreadsheet import write_csv

_TABLE, _SHEETS = "clusters.csv", "cluster-[0-9]*.png"
_MOST_SUGGESTED, _IMAGES_TO_SUGGEST_FROM = 20, 2000
_IMAGES_ON_A_SHEET = 4 * COLUMNS


def cluster(
    network: Network, data: DataSettings, k: int | None, out: Path | None, overwrite: bool
) -> list[dict[str, Any]]:
    """Each image's cluster, from 1 for the largest, and its similarity to that cluster's centre."""
    if out:
        _check_target(out, overwrite)
        if absolute(out).is_relative_to(absolute(data.source)) and not any(
            (one / MARKER).exists() for one in absolute(out).parents
        ):
            raise LookalikeError(
                f"{out} lies among the images, where its sheets would be taken for some. Choose another -o."
            )
    dataset = read_dataset(data, labelled=False)
    if k is not None and not 2 <= k <= len(dataset):
        raise LookalikeError(f"-k must lie between 2 and the number of images, {len(dataset)}, not {k}.")
    vectors = embed_dataset(network, dataset)
    found = kmeans(vectors, k or suggest_k(vectors))
    by_size = sorted(set(found.tolist()), key=lambda one: -np.count_nonzero(found == one))

    assignments: list[dict[str, Any]] = []
    for number, one in enumerate(by_size, 1):
        rows = np.flatnonzero(found == one)
        centre = vectors[rows].mean(axis=0)
        nearness = vectors[rows] @ centre / np.linalg.norm(centre)
        assignments += [
            {"path": str(dataset.samples[rows[i]].path), "cluster": number, "similarity": float(nearness[i])}
            for i in np.argsort(-nearness, kind="stable")
        ]
    if out:
        _write(network, assignments, out)
    return assignments


def suggest_k(vectors: np.ndarray) -> int:
    """The number of clusters with the best silhouette."""
    from sklearn.metrics import silhouette_score

    sample = vectors[np.random.default_rng(0).permutation(len(vectors))[:_IMAGES_TO_SUGGEST_FROM]]
    distinct = len(np.unique(sample.round(5), axis=0))
    if distinct < 3:
        raise LookalikeError("Suggesting a number of clusters needs three different images. Add some, or give -k.")
    candidates = range(2, min(_MOST_SUGGESTED, max(2, distinct // 2)) + 1)
    scores = {k: silhouette_score(sample, kmeans(sample, k, most_restarts=3)) for k in candidates}
    best, *others = sorted(scores, key=lambda k: -scores[k])[:4]
    runners_up = ", ".join(f"{k} ({scores[k]:.2f})" for k in others)
    note(
        f"Suggesting k = {best}, with a silhouette of {scores[best]:.2f}"
        + (f"; next come {runners_up}." if others else ".")
    )
    return best


def _check_target(out: Path, overwrite: bool) -> None:
    if out.is_file():
        raise LookalikeError(f"{out} is a file. Give -o a folder.")
    if not (out / _TABLE).exists() and any(out.glob(_SHEETS)):
        raise LookalikeError(f"{out} holds images named like contact sheets, which would be lost. Choose another -o.")
    if (out / _TABLE).exists() and not overwrite:
        raise LookalikeError(f"{out / _TABLE} already exists. Choose another -o, or pass --overwrite.")


def _write(network: Network, assignments: list[dict[str, Any]], out: Path) -> None:
    write_csv(out / _TABLE, assignments)
    for stale in out.glob(_SHEETS):
        stale.unlink()
    for number in range(1, assignments[-1]["cluster"] + 1):
        paths = [Path(row["path"]) for row in assignments if row["cluster"] == number]
        # Evenly from the most typical to the least, so that the sheet does not look purer than the cluster is.
        shown = [
            paths[index] for index in np.unique(np.linspace(0, len(paths) - 1, _IMAGES_ON_A_SHEET).round().astype(int))
        ]
        images = [read_picture(path, network.views).reduced for path in shown]
        title = f"Cluster {number}: {len(shown)} of {len(paths):,} images, from the most typical to the least"
        write_bytes(out / f"cluster-{number:02d}.png", contact_sheet(images, title))
    note(f"The clusters are in {out}")
