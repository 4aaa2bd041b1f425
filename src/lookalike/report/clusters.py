"""The files of `cluster`: a table, and a contact sheet for each cluster."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from lookalike.console import note
from lookalike.data.cases.contents import cover_of
from lookalike.data.cases.stack import CaseInput
from lookalike.data.views import Views
from lookalike.errors import LookalikeError
from lookalike.report.contact_sheet import COLUMNS, contact_sheet
from lookalike.report.picture_file import refuse_among_images
from lookalike.storage.atomic import private_folder, write_bytes
from lookalike.storage.spreadsheet import write_csv

_TABLE, _SHEETS = "clusters.csv", "cluster-[0-9]*.png"
_IMAGES_ON_A_SHEET = 4 * COLUMNS


def check_target(out: Path, source: str, overwrite: bool) -> None:
    if out.is_file():
        raise LookalikeError(f"{out} is a file. Give -o a folder.")
    if not (out / _TABLE).exists() and any(out.glob(_SHEETS)):
        raise LookalikeError(f"{out} holds images named like contact sheets, which would be lost. Choose another -o.")
    if (out / _TABLE).exists() and not overwrite:
        raise LookalikeError(f"{out / _TABLE} already exists. Choose another -o, or pass --overwrite.")
    refuse_among_images(out, source, "sheets")


def write_clusters(views: Views, assignments: list[dict[str, Any]], items: Mapping[str, CaseInput], out: Path) -> None:
    private_folder(out)
    write_csv(out / _TABLE, assignments)
    for stale in out.glob(_SHEETS):
        stale.unlink()
    for number in range(1, assignments[-1]["cluster"] + 1):
        paths = [Path(row["path"]) for row in assignments if row["cluster"] == number]
        # Evenly from the most typical to the least, so that the sheet does not look purer than the cluster is.
        shown = [
            paths[index] for index in np.unique(np.linspace(0, len(paths) - 1, _IMAGES_ON_A_SHEET).round().astype(int))
        ]
        images = [views.reduce(cover_of(items[str(path)], views.settings.window, views.reduced_side)) for path in shown]
        title = f"Cluster {number}: {len(shown)} of {len(paths):,} images, from the most typical to the least"
        write_bytes(out / f"cluster-{number:02d}.png", contact_sheet(images, title))
    note(f"The clusters are in {out}")
