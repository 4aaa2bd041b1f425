"""The commands that take a model, a backbone or a run's images elsewhere, and look after the cache."""

from collections import defaultdict
from pathlib import Path
from typing import Annotated

from cyclopts import App, Parameter

from lookalike.cli import arguments as arg
from lookalike.cli.printing import print_json, print_table
from lookalike.console import note, warn
from lookalike.report.tables import Cell, TextTable
from lookalike.storage.run_folder import RunFolder

cache = App(name="cache", help="List or clear the cache of decoded images and features.")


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
    from lookalike.commands.export import export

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
    from lookalike.commands.fetch import fetch

    found = fetch(backbone, out, overwrite)
    if json:
        print_json(found)
        return
    print(f"{found['name']} (licence: {found['licence'] or 'not stated'}) is in {found['path']}")
    print("Give that folder to --backbone." if out else "Commands here now find it offline. To carry it away, pass -o.")


def relocate(
    run: arg.Run,
    folder: Annotated[Path, Parameter(help="The folder that they lie in now, or one above it.")],
    /,
    *,
    plugins: arg.Plugins = None,
) -> None:
    """Point a run at its images after they have moved, for every later command."""
    from lookalike.commands.relocate import relocate

    arg.import_plugins(plugins)
    relocate(RunFolder(run), folder)


@cache.command(name="list")
def list_cache(*, cache_dir: arg.CacheDir = None, json: arg.Json = False) -> None:
    """Show where the cache is, and what it holds."""
    from lookalike.storage.cache import Cache

    own, sizes = Cache(cache_dir), defaultdict(list)
    for entry in own.entries():
        sizes[entry.kind].append(entry.size)
    kinds = {kind: {"files": len(sizes[kind]), "bytes": sum(sizes[kind])} for kind in sorted(sizes)}
    if json:
        print_json({"folder": str(own.folder), "limit_bytes": own.limit, "kinds": kinds})
        return
    rows = [[Cell(kind), Cell(f"{one['files']:,}"), Cell(f"{one['bytes'] / 1e6:,.0f}")] for kind, one in kinds.items()]
    print_table(TextTable(f"{own.folder}, which may hold {own.limit / 1e9:g} GB", ["Kind", "Files", "MB"], rows))


@cache.command
def clear(*, cache_dir: arg.CacheDir = None) -> None:
    """Delete all that no running command may be using."""
    from lookalike.storage.cache import Cache

    own = Cache(cache_dir)
    freed, entries = own.clear(), own.entries()
    left = [entry for entry in entries if not entry.holds_labels]
    for entry in entries:
        if entry.holds_labels:
            warn(f"{entry.path} stays, since it holds labels. Move it out of the cache, and use it as any other run.")
    note(
        f"Freed {freed / 1e6:,.0f} MB.{f' A running command may be using the other {len(left)} files.' if left else ''}"
    )
