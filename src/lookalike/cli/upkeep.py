"""The commands that withdraw or relocate a run's images, take a model elsewhere, and look after the cache."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import App, Parameter

from lookalike.cli import arguments as arg
from lookalike.cli.printing import print_json, print_table
from lookalike.console import note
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
    """Erase a patient or an image from a run and from the cache. Your own files stay.

    Parameters
    ----------
    group
        A patient or lesion. A patient's own id finds its hashed form. Repeatable.
    case
        An image's path. The file need no longer exist. Repeatable.
    dry_run
        Only show what would go.
    """
    from lookalike.api.upkeep import remove_from_run

    arg.import_plugins(plugins)
    removal = remove_from_run(run, group or (), case or (), dry_run, cache_dir, device)
    if json:
        print_json(asdict(removal))
    else:
        print(*_removal_lines(removal, RunFolder(run), dry_run), sep="\n")


def _removal_lines(removal: "Removal", run: RunFolder, dry_run: bool) -> list[str]:
    removed, deleted = ("Would remove", "Would delete") if dry_run else ("Removed", "Deleted")
    copies = set(removal.copies)
    lines = [f"{removed} {path}{' (the same picture)' if path in copies else ''}" for path in removal.removed]
    ways_back = dict.fromkeys(
        (run.report, run.plots, run.predictions, run.metrics, run.card), f"lookalike evaluate {run.path}"
    ) | {
        run.inspection: f"lookalike inspect DATA -o {run.inspection}",
        run.audit: f"lookalike audit {run.path}",
        run.clusters: f"lookalike cluster {run.path} DATA",
        run.mask_comparison: f"lookalike segment compare {run.path} --masks MASKS",
    }
    for output in (run.path / name for name in removal.deleted):
        way_back = f" To make it anew: {ways_back[output]}" if output in ways_back else ""
        lines.append(f"{deleted} {output.name}, which may hold something of them.{way_back}")
    if run.plots.name in removal.deleted and run.mask_metrics.exists():
        lines.append(f"For the pictures of masks: lookalike segment evaluate {run.path} --masks MASKS")
    if removal.trained_on:
        lines.append(
            f"The run's weights were trained on {removal.trained_on:,} of these images, which removal cannot undo. "
            "For a model that has never seen them, train a new one without them."
        )
    if removal.validated_on:
        lines.append(f"{removal.validated_on:,} of these images helped to choose the model, as validation images.")
    if dry_run:
        return [*lines, "Nothing was changed."]
    return [
        *lines,
        "Your own images and tables, copies of the run, other runs and other caches are as they were. "
        "Take the images out of your data too, or a command that is given those data will read them again.",
    ]


def relocate(
    run: arg.Run,
    folder: Annotated[Path, Parameter(help="The folder that they lie in now, or one above it.")],
    /,
    *,
    plugins: arg.Plugins = None,
) -> None:
    """Point a run at its images after they have moved, for every later command."""
    from lookalike.api.upkeep import relocate

    arg.import_plugins(plugins)
    relocate(RunFolder(run), folder)


def export(
    run: arg.Run,
    /,
    *,
    out: arg.Out,
    segmenter: Annotated[bool, Parameter(negative="", help="Export the run's segmenter, not its model.")] = False,
    overwrite: arg.Overwrite = False,
    plugins: arg.Plugins = None,
) -> None:
    """Write one ONNX file, for use without PyTorch."""
    from lookalike.api.files import export

    arg.import_plugins(plugins)
    note(f"Wrote {out}. It differs from PyTorch by at most {export(run, out, segmenter, overwrite):.0e}.")


def fetch(
    backbone: Annotated[str | None, Parameter(help="A timm or hub name; by default the default backbone.")] = None,
    /,
    *,
    out: Annotated[Path | None, Parameter(name=["--out", "-o"], help="A folder to carry elsewhere.")] = None,
    overwrite: arg.Overwrite = False,
    json: arg.Json = False,
) -> None:
    """Download a backbone's weights, for a machine with no network."""
    from lookalike.api.files import fetch

    found = fetch(backbone, out, overwrite)
    if json:
        print_json(found)
        return
    print(f"{found['name']} (licence: {found['licence'] or 'not stated'}) is in {found['path']}")
    print("Give that folder to --backbone." if out else "Commands here now find it offline. To carry it away, pass -o.")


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
    """Delete all that no running command may be using."""
    from lookalike.api.files import clear_cache

    clear_cache(cache_dir)
