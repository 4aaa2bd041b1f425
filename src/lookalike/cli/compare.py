"""The `compare` command, and the syntax of its grid."""

from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from lookalike.cli import arguments as arg
from lookalike.cli.printing import print_json, print_table
from lookalike.errors import LookalikeError
from lookalike.planning.options import SharedOptions, refuse_resume_with_overwrite
from lookalike.report.comparison.tables import comparison_remarks, comparison_tables


def compare(
    data: arg.DataOrConfig = None,
    /,
    *,
    out: arg.Out,
    methods: Annotated[list[str] | None, Parameter(negative="", consume_multiple=True)] = None,
    seeds: Annotated[list[str] | None, Parameter(negative="", consume_multiple=True)] = None,
    vary: Annotated[list[str] | None, Parameter(negative="")] = None,
    variants: Path | None = None,
    baseline: str | None = None,
    resume: Annotated[bool, Parameter(negative="")] = False,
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
        How many, 3 by default, or a list such as 1,2,7.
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
    grid = Grid(
        arg.listed(methods), _seeds(seeds), variants, [Sweep.of(*_sweep(text)) for text in vary or []], baseline
    )
    result = compare(data, out, grid, options or SharedOptions(), arg.parse_assignments(settings), on, imported)
    if json:
        print_json(result)
        return
    for table in comparison_tables(result):
        print_table(table)
    print("\n".join(comparison_remarks(result)))


def _seeds(texts: list[str] | None) -> list[int]:
    items = arg.listed(texts or ["3"])
    if not items or not all(item.isdecimal() for item in items):
        raise LookalikeError(f"--seeds needs a count or a list of whole numbers, not {' '.join(texts or [])!r}.")
    is_count = len(items) == 1 and "," not in "".join(texts or []) and int(items[0]) > 0
    return list(range(int(items[0]))) if is_count else [int(item) for item in items]


def _sweep(text: str) -> tuple[str, list[Any]]:
    target, _, listing = text.partition("=")
    values = arg.parse_value(f"[{listing}]")
    if not isinstance(values, list):
        values = [arg.parse_value(item) for item in arg.listed([listing])]
    return target, values
