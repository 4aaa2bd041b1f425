"""A table with one row per image."""

from pathlib import Path

from lookalike.data.dataset import Dataset, Sample, split_named
from lookalike.data.image_files import absolute
from lookalike.data.image_locator import ImageLocator
from lookalike.data.settings import DataSettings
from lookalike.data.table_cells import Cells, column_key, read_cells
from lookalike.errors import LookalikeError, some_of

_ROWS_TO_TRY = 50
_NO_VALUE = ("na", "n/a", "nan", "none", "null", "unknown", "-", "?")


def read_table(path: Path, settings: DataSettings, labelled: bool) -> Dataset:
    named = {"label": settings.label, "group": settings.group, "split": settings.split}
    cells = read_cells(path, [settings.image_column or "path", *(name or role for role, name in named.items())])
    columns = {role: cells.require(name, f"--{role}") if name else cells.find(role) for role, name in named.items()}
    if labelled:
        columns["label"] = cells.require(settings.label or "label", "--label")
    else:
        columns["split"] = None
    kept = {
        cells.header[index]: index
        for index in (cells.require(name, "--keep-columns") for name in settings.keep_columns)
    }
    kept = {title: index for title, index in kept.items() if index != columns.get(column_key(title))}
    if clashing := [title for title in kept if column_key(title) in ("label", "group")]:
        raise LookalikeError(
            f"A gallery has its own {clashing[0]!r}, so that column of {path} cannot be kept. Rename it."
        )
    locator = ImageLocator(path.parent, absolute(settings.images) if settings.images else None)
    image_column = _image_column(cells, settings.image_column, locator, taken=columns.get("label"))

    dataset = Dataset([])
    first_seen: dict[Path, tuple[int, Sample]] = {}
    unlabelled = []
    for line, row in zip(cells.lines, cells.rows, strict=True):
        values = {role: row[index] for role, index in columns.items() if index is not None}
        if labelled and not values["label"]:
            unlabelled.append(line)
            continue
        files = locator.matches(row[image_column])
        if not files:
            dataset.skipped[row[image_column] or f"line {line}"] = "not found"
            continue
        if len(files) > 1:
            raise LookalikeError(
                f"{path}, line {line}: {row[image_column]!r} matches {some_of(files)}. "
                "Give full paths, or narrow the search with --images."
            )
        if "split" in values:
            values["split"] = _split(values["split"], f"{path}, line {line}")
        sample = Sample(files[0], **values)
        if kept:
            dataset.kept[sample.path] = {title: row[index] for title, index in kept.items()}
        earlier_line, earlier = first_seen.setdefault(sample.path, (line, sample))
        if earlier != sample:
            raise LookalikeError(f"{path}: lines {earlier_line} and {line} disagree about {sample.path}. Keep one.")

    dataset.samples = [sample for _, sample in first_seen.values()]
    if placeholders := sum(sample.group.casefold() in _NO_VALUE for sample in dataset.samples):
        dataset.warn(
            f"{placeholders} rows have a group such as NA, and count as one group. If it is unknown, leave it blank."
        )
    if unlabelled:
        dataset.warn(f"{len(unlabelled)} rows of the table have no label and are skipped: lines {some_of(unlabelled)}.")
    return dataset


def _split(text: str, where: str) -> str:
    split = split_named(text)
    if split is None:
        raise LookalikeError(f"{where}: the split {text!r} is not train, val or test. Correct it.")
    return split


def _image_column(cells: Cells, name: str | None, locator: ImageLocator, taken: int | None) -> int:
    """The column that was named, or `path`, or else the one whose cells name image files."""
    index = cells.require(name, "--image-column") if name else cells.find("path")
    if index is not None:
        return index

    rows = cells.rows[:: max(1, len(cells.rows) // _ROWS_TO_TRY)]
    found = {
        index: [tuple(locator.matches(row[index])) for row in rows]
        for index, title in enumerate(cells.header)
        if title and index != taken
    }
    distinct = {index: len(set(filter(None, files))) for index, files in found.items()}
    best = max(distinct, key=distinct.__getitem__, default=None)
    if best is None or not distinct[best]:
        raise LookalikeError(
            f"No column of {cells.path} names an image under {locator.root}. "
            f"Its columns are: {', '.join(cells.header)}. Give the images' folder with --images."
        )
    rivals = [index for index in found if distinct[index] >= 0.8 * distinct[best] and found[index] != found[best]]
    if rivals:
        titles = some_of(cells.header[index] for index in [best, *rivals])
        raise LookalikeError(f"Several columns of {cells.path} name images: {titles}. Choose with --image-column.")
    return best
