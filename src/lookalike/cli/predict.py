"""The `predict` command's flags and its table."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from lookalike.cli import arguments as arg
from lookalike.cli.printing import print_json, print_table
from lookalike.errors import some_of
from lookalike.planning.options import DEFAULT_LEVEL, ColumnOptions
from lookalike.report.tables import Cell, TextTable

_MOST_CLASSES_SHOWN = 7


def predict(
    run: arg.Run,
    data: Annotated[Path, Parameter(help="An image, a folder of images, or a table.")],
    /,
    *,
    out: Annotated[Path | None, Parameter(name=["--out", "-o"], help="A CSV file to write.")] = None,
    level: arg.Level = DEFAULT_LEVEL,
    columns: arg.Columns = None,
    overwrite: arg.Overwrite = False,
    device: arg.Device = None,
    cache_dir: arg.CacheDir = None,
    plugins: arg.Plugins = None,
    json: arg.Json = False,
) -> None:
    """Give each class or finding a probability, and name those that cannot be ruled out."""
    from lookalike.commands.predict import predict

    arg.import_plugins(plugins)
    rows = predict(run, data, out, columns or ColumnOptions(), level, overwrite, cache_dir, device)
    if json:
        print_json(rows)
    elif not out:
        lines = []
        for row in rows:
            shown = [f"{name} {row[f'p_{name}']:.1%}" for name in row["differential"]]
            answer = (
                "no answer: unlike the training images" if row["unfamiliar"] else some_of(shown, _MOST_CLASSES_SHOWN)
            )
            answer = answer or "every finding is ruled out"
            answer += "" if row.get("grade") is None else f"; expected grade {row['grade']:.1f}"
            lines.append([Cell(row["path"]), Cell(answer)])
        print_table(
            TextTable(f"The classes that cannot be ruled out at {100 * level:g}%", ["Image", "Differential"], lines)
        )
