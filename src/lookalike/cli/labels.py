"""The command that gives a run's labels with their edits."""

from collections import Counter
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

import lookalike
from lookalike.cli import arguments as arg
from lookalike.cli.printing import print_json, print_table
from lookalike.report.tables import Cell, TextTable


def labels(
    run: arg.Run,
    /,
    *,
    out: Annotated[
        Path | None, Parameter(name=["--out", "-o"], help="A .csv file to write, which `run` takes.")
    ] = None,
    overwrite: arg.Overwrite = False,
    plugins: arg.Plugins = None,
    json: arg.Json = False,
) -> None:
    """List a run's labels, with the edits made in `serve --edit`."""
    arg.import_plugins(plugins)
    rows = lookalike.load(run, device="cpu").labels(out=out, overwrite=overwrite)
    if json:
        print_json(rows)
        return
    counts, edited = Counter(row["label"] for row in rows), Counter(row["label"] for row in rows if row["edited"])
    lines = [
        [Cell(label or "(none)"), Cell(f"{count:,}"), Cell(f"{edited[label]:,}")]
        for label, count in counts.most_common()
    ]
    print_table(TextTable(f"{len(rows):,} files", ["Label", "Files", "Edited"], lines))
