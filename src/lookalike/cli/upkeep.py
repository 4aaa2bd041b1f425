"""The commands that withdraw or relocate a run's images, pass a run or its model on, and look after the cache."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import App, Parameter

import lookalike
from lookalike.cli import arguments as arg
from lookalike.cli.printing import print_json, print_table
from lookalike.console import note
from lookalike.errors import counted, some_of
from lookalike.report.tables import Cell, TextTable
from lookalike.storage.run_folder import RunFolder

if TYPE_CHECKING:
    from lookalike.api.upkeep import Removal

cache = App(name="cache", help="List or clear the cache of decoded images and features.")


def remove(
    run: arg.Run,
    /,
    *,
    group: arg.Texts = None,
    case: Annotated[list[Path] | None, Parameter(negative="")] = None,
    dry_run: arg.Flag = False,
    device: arg.Device = None,
    cache_dir: arg.CacheDir = None,
    plugins: arg.Plugins = None,
    json: arg.Json = False,
) -> None:
    """Erase a patient or an image from a run and from the cache. Your own files are not touched.

    Parameters
    ----------
    group
        The id of a patient or lesion to erase. Give a patient's original id, even though the run stores only its
        hash. Repeat the flag to give several.
    case
        The path of an image to erase. The file does not have to exist any more. Repeat the flag to give several.
    dry_run
        Show what would be erased, and change nothing.
    """
    from lookalike.api.upkeep import remove_from_run

    arg.import_plugins(plugins)
    removal = remove_from_run(run, group or (), case or (), dry_run, cache_dir, device)
    if json:
        print_json(asdict(removal))
    else:
        print(*_removal_lines(removal, RunFolder(run), dry_run), sep="\n")


def _removal_lines(removal: "Removal", run: RunFolder, dry_run: bool) -> list[str]:
    """Return the lines that tell the user what was erased, how to recreate deleted outputs, and what remains."""
    removed, deleted = ("Would remove", "Would delete") if dry_run else ("Removed", "Deleted")
    copies = set(removal.copies)
    lines = [f"{removed} {path}{' (the same picture)' if path in copies else ''}" for path in removal.removed]
    commands = dict.fromkeys(
        (run.report, run.plots, run.predictions, run.metrics, run.card), f"lookalike evaluate {run.path}"
    ) | {
        run.inspection: f"lookalike inspect DATA -o {run.inspection}",
        run.audit: f"lookalike audit {run.path}",
        run.clusters: f"lookalike cluster {run.path} DATA",
        run.mask_comparison: f"lookalike segment compare {run.path} --masks MASKS",
    }
    for output in (run.path / name for name in removal.deleted):
        advice = f" To create it again: {commands[output]}" if output in commands else ""
        lines.append(f"{deleted} {output.name}, which was made from the removed images or may name them.{advice}")
    if run.plots.name in removal.deleted and run.mask_metrics.exists():
        lines.append(f"To draw the pictures of masks again: lookalike segment evaluate {run.path} --masks MASKS")
    if removal.trained_on:
        lines.append(
            f"The run's weights were trained on {removal.trained_on:,} of these images, which removal cannot undo. "
            "For a model that has never seen them, train a new one without them."
        )
    if removal.validated_on:
        lines.append(
            f"{removal.validated_on:,} of these images were validation images, so they helped to choose the model."
        )
    if removal.shared_as:
        flags = " ".join(f"--case {number}" for number in removal.shared_as)
        lines.append(f"Shared copies hold these images too. Ask whoever has one to run: lookalike remove COPY {flags}")
    if dry_run:
        return [*lines, "Nothing was changed."]
    return [
        *lines,
        "Your own images and tables, copies of the run, other runs and other caches were not changed. "
        "Remove the images from your data too, or later commands on those data will read them again.",
    ]


def relocate(
    run: arg.Run,
    folder: Annotated[Path, Parameter(help="The folder that now holds the run's images, or a folder above it.")],
    /,
    *,
    plugins: arg.Plugins = None,
) -> None:
    """Update the image paths that a run stores, after you have moved the images."""
    from lookalike.api.upkeep import relocate

    arg.import_plugins(plugins)
    relocate(RunFolder(run), folder)


def share(
    run: arg.Run,
    /,
    *,
    out: Annotated[Path, Parameter(name=["--out", "-o"], help="The new folder to write the copy to.")],
    keep_columns: arg.Names = None,
    previews: bool = True,
    overwrite: arg.Overwrite = False,
    plugins: arg.Plugins = None,
    json: arg.Json = False,
) -> None:
    """Write a copy of a run that a colleague can search, serve and predict with, and that names no file or patient.

    Parameters
    ----------
    keep_columns
        The gallery's kept columns to include, such as age,sex. By default the copy has none.
    previews
        Include a small picture of each case. The pixels can hold burnt-in text, such as a name.
    """
    arg.import_plugins(plugins)
    copy = lookalike.load(run, device="cpu").share(
        out, keep_columns=keep_columns or (), previews=previews, overwrite=overwrite
    )
    if json:
        print_json(copy)
        return
    print(f"The copy is in {out}, with {counted(copy['cases'], 'case')} and {'their' if previews else 'no'} previews.")
    print(f"Labels: {some_of(copy['labels'], 30) or 'none'}")
    print(f"Columns: {', '.join(copy['columns']) or 'none'}")
    print(f"{copy['key']} maps its case numbers back to your files. Do not pass that file on.")


def export(
    run: arg.Run,
    /,
    *,
    out: arg.Out,
    segmenter: Annotated[bool, Parameter(negative="", help="Export the run's segmenter, not its model.")] = False,
    overwrite: arg.Overwrite = False,
    plugins: arg.Plugins = None,
) -> None:
    """Export a run's model as one ONNX file, for use without PyTorch."""
    from lookalike.api.files import export

    arg.import_plugins(plugins)
    note(f"Wrote {out}. Its output differs from PyTorch's by at most {export(run, out, segmenter, overwrite):.0e}.")


def fetch(
    backbone: Annotated[
        str | None, Parameter(help="The backbone's name in timm or on the Hugging Face Hub. The default is DINOv2-S.")
    ] = None,
    /,
    *,
    out: Annotated[
        Path | None,
        Parameter(name=["--out", "-o"], help="A folder to copy the weights to, which you can take to another machine."),
    ] = None,
    overwrite: arg.Overwrite = False,
    json: arg.Json = False,
) -> None:
    """Download a backbone's weights, for a machine with no network."""
    from lookalike.api.files import fetch

    fetched = fetch(backbone, out, overwrite)
    if json:
        print_json(fetched)
        return
    print(f"{fetched['name']} (licence: {fetched['licence'] or 'not stated'}) is in {fetched['path']}")
    print(
        "Give that folder to --backbone."
        if out
        else "Commands on this machine can now use it offline. To copy it for another machine, pass -o."
    )


@cache.command(name="list")
def list_cache(*, cache_dir: arg.CacheDir = None, json: arg.Json = False) -> None:
    """Show where the cache is, and what it holds."""
    from lookalike.api.files import describe_cache

    contents = describe_cache(cache_dir)
    if json:
        print_json(contents)
        return
    rows = [
        [Cell(kind), Cell(f"{size['files']:,}"), Cell(f"{size['bytes'] / 1e6:,.0f}")]
        for kind, size in contents["kinds"].items()
    ]
    title = f"{contents['folder']}, which may hold {contents['limit_bytes'] / 1e9:g} GB"
    print_table(TextTable(title, ["Kind", "Files", "MB"], rows))


@cache.command
def clear(*, cache_dir: arg.CacheDir = None) -> None:
    """Delete the cached files, except those that a running command may be using."""
    from lookalike.api.files import clear_cache

    clear_cache(cache_dir)
