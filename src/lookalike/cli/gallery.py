"""The commands `index`, `embed` and `cluster`, which embed a data set, and `labels`, which lists a run's labels."""

from collections import Counter
from pathlib import Path
from typing import Annotated, Unpack

from cyclopts import Parameter

import lookalike
from lookalike.cli import arguments as arg
from lookalike.cli.printing import print_json, print_table
from lookalike.config.options import DataOptions, IndexOptions
from lookalike.errors import LookalikeError, counted
from lookalike.report.tables import Cell, TextTable
from lookalike.storage.run_folder import RunFolder


@arg.with_flags
def index(
    run: Annotated[Path, Parameter(help="The folder of a run. With -o, a model/ folder also works.")],
    data: arg.Data,
    /,
    *,
    out: Annotated[
        Path | None,
        Parameter(
            name=["--out", "-o"],
            help="Create a new run in this folder, with a copy of the model and a gallery of only these images.",
        ),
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
    """Add new and changed images to a run's gallery. The images need no labels.

    Parameters
    ----------
    folder_labels
        Use folder names as labels. By default a folder's name is used only if it is one of the model's classes.
    include_held_out
        Also add the run's validation and test images and their copies, which are otherwise kept out.
    prune
        Also erase the cases that are no longer in DATA, from both the gallery and the cache.
    dry_run
        Show what would change, and change nothing.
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
    k: Annotated[
        int | None,
        Parameter(
            name="-k", help="The number of clusters. By default the number with the best silhouette score is chosen."
        ),
    ] = None,
    out: Annotated[
        Path | None,
        Parameter(name=["--out", "-o"], help="The folder to write the clusters to. The default is RUN/clusters."),
    ] = None,
    overwrite: arg.Overwrite = False,
    device: arg.Device = None,
    plugins: arg.Plugins = None,
    json: arg.Json = False,
    **options: Unpack[DataOptions],
) -> None:
    """Sort images into clusters of similar images, and write a CSV file and a contact sheet for each cluster."""
    arg.import_plugins(plugins)
    model = lookalike.load(run, device=device)
    if out is None and not RunFolder(run).marker.exists():
        raise LookalikeError(
            f"{run} holds only a model, and a model folder must not store images. Use -o to name another folder for "
            "the clusters."
        )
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
        Path | None,
        Parameter(
            name=["--out", "-o"], help="A .csv file to write the labels to. `run` and `train` accept it as DATA."
        ),
    ] = None,
    overwrite: arg.Overwrite = False,
    plugins: arg.Plugins = None,
    json: arg.Json = False,
) -> None:
    """List a run's labels, with the edits made in `serve --edit`."""
    from lookalike.api.arguments import as_path, optional_path
    from lookalike.api.deferred import deferred_encoder
    from lookalike.api.gallery import labels

    arg.import_plugins(plugins)
    folder = RunFolder(as_path(run).absolute())
    rows = labels(folder, deferred_encoder(folder), optional_path(out), overwrite)
    if json:
        print_json(rows)
        return
    counts, edited = Counter(row["label"] for row in rows), Counter(row["label"] for row in rows if row["edited"])
    lines = [
        [Cell(label or "(none)"), Cell(f"{count:,}"), Cell(f"{edited[label]:,}")]
        for label, count in counts.most_common()
    ]
    print_table(TextTable(counted(len(rows), "file"), ["Label", "Files", "Edited"], lines))
