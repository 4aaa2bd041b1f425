"""The `labels` command."""

import shlex
from pathlib import Path
from typing import Any

from lookalike.console import note, warn
from lookalike.errors import LookalikeError
from lookalike.gallery.edited import EditedGallery
from lookalike.gallery.label_table import label_table
from lookalike.models.encoder import Encoder
from lookalike.storage.atomic import refuse_existing, write_text
from lookalike.storage.label_log import refuse_labels_in_cache
from lookalike.storage.run_folder import RunFolder


def labels(run: RunFolder, encoder: Encoder, out: Path | None, overwrite: bool) -> list[dict[str, Any]]:
    run.require_model()
    if out:
        if out.suffix.lower() != ".csv":
            raise LookalikeError(
                f"The labels are written as CSV, so give -o a name such as labels.csv, not {out.name}."
            )
        refuse_labels_in_cache(out)
        refuse_existing(out, overwrite)
    table = label_table(run, EditedGallery(run, encoder.identity), encoder.network.description)
    if table.strays:
        warn(f"{table.strays:,} edited pictures are no longer in the run, and are left out. `index` brings them back.")
    if out:
        write_text(out, table.text)
        command = shlex.join(["lookalike", "run", str(out), *table.flags])
        note(f"To train on it: {command} -o NEW_RUN")
    return table.rows
