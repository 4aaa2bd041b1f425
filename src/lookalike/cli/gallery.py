"""The commands that embed a data set into the gallery, a file or clusters, and list the gallery's labels."""

from collections import Counter
from pathlib import Path
from typing import Annotated, Unpack

from cyclopts import Parameter

import lookalike
from lookalike.cli import arguments as arg
from lookalike.cli.printing import print_json, print_table
from lookalike.config.options import DataOptions, IndexOptions
from lookalike.errors import LookalikeError
from lookalike.report.tables import Cell, TextTable
from lookalike.storage.run_folder import RunFolder


@arg.with_flags
def index(
    run: Annotated[Path, Parameter(help="A run's folder or, with -o, a model/ folder.")],
    data: arg.Data,
    /,
    *,
    out: Annotated[
        Path | None, Parameter(name=["--out", "-o"], help="Make a new run, from the model and these images alone.")
    ] = None,
    overwrite: arg.Overwrite = False,
    folder_labels: bool | None = None,
    include_held_out: arg.Flag = False,
    prune: arg.Flag = False,
    dry_run: arg.Flag = False,
    device: arg.Device = None,
    cache_dir: arg.CacheDir = None,
    plugins: arg.Plugins = None,
    json: arg.Json = False,
    **options: Unpack[IndexOptions],
) -> None:
    """Add new and changed images to a run's gallery. They need no labels.

    Parameters
    ----------
    folder_labels
        Take the folders' names as labels; by default only those that are known classes.
    include_held_out
        Also add the run's validation and test images and their copies, which are otherwise kept out.
    prune
        Also erase the cases that have vanished from DATA, from the cache too.
    dry_run
        Only show what would change.
    """
    from lookalike.api.model import model_of_rank_zero

    arg.import_plugins(plugins)
    with model_of_rank_zero(run, device) as model:
        if not model:
            return
        changes = model.index(
            data,
            folder_labels=folder_labels,
            prune=prune,
            dry_run=dry_run,
            cache_dir=cache_dir,
            out=out,
            overwrite=overwrite,
            include_held_out=include_held_out,
            **options,
        )
    if json:
        print_json(changes)
        return
    for path in changes["removed"]:
        print(f"{'Would remove' if dry_run else 'Removed'} {path}")
    counts = ", ".join(f"{len(changes[kind]):,} {kind}" for kind in ("added", "updated", "removed"))
    print(
        f"{'Nothing was changed. There would be ' if dry_run else ''}{counts} and {changes['unchanged']:,} unchanged."
    )


@arg.with_flags
def embed(
    run: arg.Run,
    data: arg.Data,
    /,
    *,
    out: arg.Out,
    overwrite: arg.Overwrite = False,
    device: arg.Device = None,
    plugins: arg.Plugins = None,
    **options: Unpack[DataOptions],
) -> None:
    """Write the embeddings of images, labelled or not, to an .npz file."""
    from lookalike.api.embedding import embed

    arg.import_plugins(plugins)
    embed(run, data, out, overwrite, device, options)


@arg.with_flags
def cluster(
    run: arg.Run,
    data: arg.Data,
    /,
    *,
    k: Annotated[int | None, Parameter(name="-k", help="How many clusters; by default a suggested number.")] = None,
    out: Annotated[
        Path | None, Parameter(name=["--out", "-o"], help="Where to write; by default RUN/clusters.")
    ] = None,
    overwrite: arg.Overwrite = False,
    device: arg.Device = None,
    plugins: arg.Plugins = None,
    json: arg.Json = False,
    **options: Unpack[DataOptions],
) -> None:
    """Sort images into groups of similar ones: a CSV file, and a contact sheet for each."""
    arg.import_plugins(plugins)
    model = lookalike.load(run, device=device)
    if out is None and not RunFolder(run).marker.exists():
        raise LookalikeError(f"{run} is a model alone, which must not hold images. Say where to write with -o.")
    rows = model.cluster(data, k, out=out or RunFolder(run).clusters, overwrite=overwrite, **options)
    if json:
        print_json(rows)
    else:
        sizes = [
            [Cell(str(number)), Cell(f"{size:,}")] for number, size in Counter(row["cluster"] for row in rows).items()
        ]
        print_table(TextTable(f"{len(sizes)} clusters", ["Cluster", "Images"], sizes))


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
