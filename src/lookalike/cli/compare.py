"""The `compare` command, and the syntax of its grid."""

from pathlib import Path
from typing import Any

from lookalike.cli import arguments as arg
from lookalike.cli.printing import print_json, print_table
from lookalike.errors import LookalikeError
from lookalike.planning.options import SharedOptions, refuse_resume_with_overwrite
from lookalike.report.comparison.tables import comparison_remarks, comparison_tables, comparison_warnings


def compare(
    data: arg.DataOrConfig = None,
    /,
    *,
    out: arg.Out,
    methods: arg.Names = None,
    seeds: arg.Names = None,
    folds: int | None = None,
    vary: arg.Texts = None,
    variants: Path | None = None,
    baseline: str | None = None,
    resume: arg.Flag = False,
    options: arg.Shared = None,
    settings: arg.Set = None,
    plugins: arg.Plugins = None,
    on: arg.On = "test",
    json: arg.Json = False,
) -> None:
    """Compare methods and settings over seeds. The same command continues an interrupted comparison.

    Parameters
    ----------
    methods
        Such as single,adsl; by default all.
    seeds
        How many, or a list such as 1,2,7; by default 3, or 1 with --folds.
    folds
        Cross-validate in so many folds of all images, stratified by class and with each group kept whole.
    vary
        A setting and its values, such as dim=64,128 or, for one method, dcml:subspaces=2,4. Repeatable.
    variants
        A TOML file with a table of settings for each further row.
    baseline
        The row that the others are measured against; by default the first.
    resume
        Continue, as it also does without this flag.
    """
    refuse_resume_with_overwrite(resume, bool(options and options.overwrite), "a comparison")
    from lookalike.commands.compare import compare
    from lookalike.evaluation.compare.grid import Grid
    from lookalike.evaluation.compare.variants import Sweep

    imported = arg.import_plugins(plugins, options)
    sweeps = [Sweep.of(*_sweep(text)) for text in vary or []]
    grid = Grid(arg.listed(methods), _seeds(seeds or ["1" if folds else "3"]), variants, sweeps, baseline, folds)
    result = compare(data, out, grid, options or SharedOptions(), arg.parse_assignments(settings), on, imported)
    if json:
        print_json(result)
        return
    for table in (tables := comparison_tables(result)):
        print_table(table)
    print("\n".join([tables[0].notes[0], *comparison_warnings(result), *comparison_remarks(result)]))


def _seeds(texts: list[str]) -> list[int]:
    items = arg.listed(texts)
    if not items or not all(item.isdecimal() for item in items):
        raise LookalikeError(f"--seeds needs a count or a list of whole numbers, not {' '.join(texts)!r}.")
    is_count = len(items) == 1 and "," not in "".join(texts) and int(items[0]) > 0
    return list(range(int(items[0]))) if is_count else [int(item) for item in items]


def _sweep(text: str) -> tuple[str, list[Any]]:
    target, _, listing = text.partition("=")
    values = arg.parse_value(f"[{listing}]")
    if not isinstance(values, list):
        values = [arg.parse_value(item) for item in arg.listed([listing])]
    return target, values
