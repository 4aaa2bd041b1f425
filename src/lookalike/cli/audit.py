"""The `audit` command's flags and its table."""

from lookalike.cli import arguments as arg
from lookalike.cli.printing import print_json, print_table
from lookalike.report.tables import Cell, TextTable, percent
from lookalike.storage.run_folder import RunFolder

_MOST_PRINTED = 10


def audit(
    run: arg.Run,
    /,
    *,
    device: arg.Device = None,
    cache_dir: arg.CacheDir = None,
    plugins: arg.Plugins = None,
    json: arg.Json = False,
) -> None:
    """Rank the labels of a run's gallery by how doubtful they are, and list its outliers."""
    from lookalike.commands.audit import audit
    from lookalike.storage.run_caches import cache_of

    arg.import_plugins(plugins)
    rows = audit(folder := RunFolder(run), cache_of(folder, cache_dir), device)
    if json:
        print_json(rows)
        return
    doubtful = [row for row in rows if row["suggested"] != row["label"]]
    print(f"For {len(doubtful):,} of {len(rows):,} labelled cases, another label is likelier than their own.")
    if lines := [
        [Cell(row["path"]), Cell(row["label"]), Cell(row["suggested"]), Cell(percent(row["score"]))]
        for row in doubtful[:_MOST_PRINTED]
    ]:
        print_table(TextTable("The most doubtful", ["Image", "Label", "Suggested", "Doubt, %"], lines))
