"""The files that `cluster` writes: a table of the images, and a contact sheet for each cluster."""

import io
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageOps

from lookalike.console import note
from lookalike.data.cases import CaseInput, cover_of
from lookalike.data.views import Views
from lookalike.errors import LookalikeError
from lookalike.report.drawing import (
    spread_over_cluster,
)
from lookalike.report.picture_file import refuse_among_images
from lookalike.storage.atomic import private_folder, write_bytes
from lookalike.storage.spreadsheet import write_csv

_CLUSTER_TABLE, _CLUSTER_SHEETS = "clusters.csv", "cluster-[0-9]*.png"
# The layout of a contact sheet. The sizes are in pixels.
_COLUMNS = 6
_CELL, _GAP, _TITLE_HEIGHT = 160, 6, 36
_IMAGES_ON_A_SHEET = 4 * _COLUMNS


def check_target(out: Path, source: str, overwrite: bool) -> None:
    """Raise an error if writing `cluster`'s output to `out` would overwrite files or put sheets among the images."""
    if out.is_file():
        raise LookalikeError(f"{out} is a file. Give -o a folder.")
    if not (out / _CLUSTER_TABLE).exists() and any(out.glob(_CLUSTER_SHEETS)):
        raise LookalikeError(f"{out} holds images named like contact sheets, which would be lost. Choose another -o.")
    if (out / _CLUSTER_TABLE).exists() and not overwrite:
        raise LookalikeError(f"{out / _CLUSTER_TABLE} already exists. Choose another -o, or pass --overwrite.")
    refuse_among_images(out, source, "sheets")


def write_clusters(views: Views, assignments: list[dict[str, Any]], items: Mapping[str, CaseInput], out: Path) -> None:
    """Write the table of cluster assignments, and one contact sheet of sample images for each cluster."""
    private_folder(out)
    write_csv(out / _CLUSTER_TABLE, assignments)
    for stale in out.glob(_CLUSTER_SHEETS):
        stale.unlink()
    for number in range(1, assignments[-1]["cluster"] + 1):
        paths = [Path(row["path"]) for row in assignments if row["cluster"] == number]
        shown = [paths[index] for index in spread_over_cluster(len(paths), _IMAGES_ON_A_SHEET)]
        images = [views.reduce(cover_of(items[str(path)], views.settings.window, views.reduced_side)) for path in shown]
        title = f"Cluster {number}: {len(shown)} of {len(paths):,} images, from the most typical to the least"
        write_bytes(out / f"cluster-{number:02d}.png", _contact_sheet(images, title))
    note(f"The clusters are in {out}")


def _contact_sheet(images: list[Image.Image], title: str) -> bytes:
    """Return a PNG file that shows the images in a grid under a title."""
    pitch = _CELL + _GAP
    sheet = Image.new(
        "RGB", (_COLUMNS * pitch + _GAP, _TITLE_HEIGHT + math.ceil(len(images) / _COLUMNS) * pitch), "white"
    )
    ImageDraw.Draw(sheet).text((_GAP, _GAP), title, fill="black", font_size=18)
    for index, image in enumerate(images):
        row, column = divmod(index, _COLUMNS)
        sheet.paste(
            ImageOps.pad(image, (_CELL, _CELL), color="white"), (_GAP + column * pitch, _TITLE_HEIGHT + row * pitch)
        )
    content = io.BytesIO()
    sheet.save(content, "PNG")
    return content.getvalue()
