"""The `predict` command's flags and its table."""

from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from lookalike.cli import arguments as arg
from lookalike.cli.printing import print_json, print_table
from lookalike.errors import some_of
from lookalike.gallery.answer import number_ranges
from lookalike.planning.options import DEFAULT_LEVEL, ColumnOptions
from lookalike.report.tables import Cell, TextTable

_MOST_CLASSES_SHOWN, _MOST_RANGES_SHOWN = 7, 5


def predict(
    run: arg.Run,
    data: Annotated[Path, Parameter(help="An image, a folder of images, or a table.")],
    /,
    *,
    out: Annotated[Path | None, Parameter(name=["--out", "-o"], help="A CSV file to write.")] = None,
    level: arg.Level = DEFAULT_LEVEL,
    per_image: Annotated[
        bool, Parameter(negative="", help="Give a row for each frame, slice or tile, with its number.")
    ] = False,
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
    rows = predict(run, data, out, columns or ColumnOptions(), level, overwrite, cache_dir, device, per_image)
    if json:
        print_json(rows)
    elif not out:
        cells = {"Image": [row["path"] for row in rows]}
        if per_image:
            cells["Number"] = [str(row["number"]) for row in rows]
        cells["Differential"] = list(map(_differential, rows))
        if any(row.get("frames") for row in rows):
            cells["Frames, slices or tiles, from 0"] = [_frames(row["frames"]) if row["frames"] else "" for row in rows]
        lines = [list(map(Cell, line)) for line in zip(*cells.values(), strict=True)]
        print_table(TextTable(f"The classes that cannot be ruled out at {100 * level:g}%", list(cells), lines))


def _differential(row: dict[str, Any]) -> str:
    if row["unfamiliar"]:
        return "no answer: unlike the training images"
    shown = some_of((f"{name} {row[f'p_{name}']:.1%}" for name in row["differential"]), _MOST_CLASSES_SHOWN)
    grade = "" if row.get("grade") is None else f"; expected grade {row['grade']:.1f}"
    shows_several = row.get("frames") and "|" in row["predicted"]
    headline = f"shows {row['predicted'].replace('|', ' and ')}\n" if shows_several else ""
    return headline + (shown or "every finding is ruled out") + grade


def _frames(frames: dict[str, Any]) -> str:
    sets = [*frames["shown_in"].items(), ("unfamiliar", frames["unfamiliar"])]
    lines = [
        f"{name} in {len(numbers):,} of {frames['count']:,}: {some_of(number_ranges(numbers), _MOST_RANGES_SHOWN)}"
        for name, numbers in sets
        if numbers
    ]
    return "\n".join(lines) or f"nothing stands out in {frames['count']:,}"
