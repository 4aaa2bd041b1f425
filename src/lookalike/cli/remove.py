"""The command that withdraws a patient or an image."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from lookalike.cli import arguments as arg
from lookalike.cli.printing import print_json
from lookalike.storage.run_folder import RunFolder

if TYPE_CHECKING:
    from lookalike.commands.remove import Removal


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
    from lookalike.commands.remove import remove
    from lookalike.models.saving import open_encoder

    arg.import_plugins(plugins)
    folder = RunFolder(run)
    encoder = open_encoder(folder.path, device) if folder.model.exists() else None
    removal = remove(folder, encoder, group or (), case or (), dry_run, cache_dir)
    if json:
        print_json(asdict(removal))
    else:
        print(*_lines(removal, folder, dry_run), sep="\n")


def _lines(removal: "Removal", run: RunFolder, dry_run: bool) -> list[str]:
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
