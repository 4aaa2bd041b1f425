"""A table with one row per image, or per folder of images."""

from collections.abc import Callable, Sequence
from pathlib import Path

from lookalike.data.dataset import Dataset, Sample, split_named
from lookalike.data.image_files import absolute, find_images, is_image
from lookalike.data.image_locator import ImageLocator
from lookalike.data.patients import is_patient_tag
from lookalike.data.settings import DataSettings
from lookalike.data.table_cells import Cells, column_key, read_cells
from lookalike.data.table_joins import joined, key_columns
from lookalike.data.table_labels import label_columns, read_labels
from lookalike.errors import LookalikeError, some_of

_ROWS_TO_TRY = 50
_NO_VALUE = ("na", "n/a", "nan", "none", "null", "unknown", "-", "?")


def expected_columns(settings: DataSettings) -> list[str]:
    labels = (settings.label or "label").split(",")
    roles = [settings.group or "group", settings.split or "split", settings.label or "label", *labels]
    return [settings.image_column or "path", *roles, *settings.keep_columns]


def read_table(cells: Cells, settings: DataSettings, labelled: bool) -> Dataset:
    dataset, locator = (
        Dataset([]),
        ImageLocator(cells.path.parent, absolute(settings.images) if settings.images else None),
    )
    if settings.join:
        cells = _with_second_table(cells, settings, locator, dataset)
    columns = {
        "group": _column(cells, "group", settings.group, optional=is_patient_tag(settings.group)),
        "split": None if settings.ignores_given_split else _column(cells, "split", settings.split),
    }
    of_labels = label_columns(cells, settings.label, columns.values(), required=labelled)
    kept = _kept_columns(cells, settings, columns | {"label": of_labels[0] if len(of_labels) == 1 else None})
    image_column = _image_column(cells, settings.image_column, locator, of_labels)
    splits = {row[columns["split"]] for row in cells.rows} if columns["split"] is not None else set()
    if not any(splits) or not (labelled or all(map(split_named, splits))):
        columns["split"] = None

    first_seen: dict[Path, tuple[int, Sample]] = {}
    unlabelled = []
    for line, row, label in zip(cells.lines, cells.rows, read_labels(cells, of_labels, labelled), strict=True):
        where, cell = f"{cells.path}, line {line}", row[image_column]
        if labelled and not label:
            unlabelled.append(line)
            continue
        files, folder = _images_of(cell, locator, where)
        if not files:
            dataset.skipped[cell or f"line {line}"] = "no images in it" if folder else "not found"
            continue
        values = {role: row[index] for role, index in columns.items() if index is not None}
        if "split" in values:
            values["split"] = _split(values["split"], where)
        if folder and not values.get("group"):
            values["group"] = (
                folder.relative_to(locator.root) if locator.root in folder.parents else folder
            ).as_posix()
        for sample in (Sample(file, label, **values) for file in files):
            if kept:
                dataset.kept[sample.path] = {title: row[index] for title, index in kept.items()}
            earlier_line, earlier = first_seen.setdefault(sample.path, (line, sample))
            if earlier != sample:
                raise LookalikeError(
                    f"{cells.path}: lines {earlier_line} and {line} disagree about {sample.path}. Keep one."
                )

    dataset.samples = [sample for _, sample in first_seen.values()]
    dataset.has_group_column = columns["group"] is not None
    if placeholders := sum(sample.group.casefold() in _NO_VALUE for sample in dataset.samples):
        dataset.warn(
            f"{placeholders} rows have a group such as NA, and count as one group. If it is unknown, leave it blank."
        )
    if unlabelled:
        dataset.warn(f"{len(unlabelled)} rows of the table have no label and are skipped: lines {some_of(unlabelled)}.")
    return dataset


def _column(cells: Cells, role: str, name: str | None, optional: bool = False) -> int | None:
    return cells.require(name, f"--{role}") if name and not optional else cells.find(name or role)


def _kept_columns(cells: Cells, settings: DataSettings, roles: dict[str, int | None]) -> dict[str, int]:
    indices = (cells.require(name, "--keep-columns") for name in settings.keep_columns)
    kept = {cells.header[index]: index for index in indices if index != roles.get(column_key(cells.header[index]))}
    if clashing := [title for title in kept if column_key(title) in ("label", "group")]:
        raise LookalikeError(
            f"A gallery has its own {clashing[0]!r}, so that column of {cells.path} cannot be kept. Rename it."
        )
    return kept


def _with_second_table(cells: Cells, settings: DataSettings, locator: ImageLocator, dataset: Dataset) -> Cells:
    assert settings.join
    expected = expected_columns(settings)
    second, wanted = read_cells(absolute(settings.join), [*expected, *cells.header]), expected[1:]
    image_column = _image_column(cells, settings.image_column, locator, [cells.find(settings.label or "label")])
    cells, unmatched = joined(cells, second, wanted, key_columns(cells, second, image_column, settings.join_on, wanted))
    if unmatched:
        dataset.warn(f"{len(unmatched)} rows have no partner in the joined table: lines {some_of(unmatched)}.")
    return cells


def _images_of(cell: str, locator: ImageLocator, where: str) -> tuple[list[Path], Path | None]:
    """The files that a cell means, and the folder if it names one."""
    files = locator.files(cell)
    if len(found := files or locator.folders(cell)) > 1:
        raise LookalikeError(
            f"{where}: {cell!r} matches {some_of(found)}. Give full paths, or narrow the search with --images."
        )
    return (files, None) if files or not found else (find_images(found[0], quiet=True), found[0])


def _split(text: str, where: str) -> str:
    split = split_named(text)
    if split is None:
        raise LookalikeError(f"{where}: the split {text!r} is not train, val or test. Correct it.")
    return split


def _image_column(cells: Cells, name: str | None, locator: ImageLocator, taken: Sequence[int | None]) -> int:
    """The column that was named, or `path`, or else the one whose cells name image files or, failing that, folders."""
    index = cells.require(name, "--image-column") if name else cells.find("path")
    if index is not None:
        return index
    candidates = [index for index, title in enumerate(cells.header) if title and index not in taken]
    for matches in (lambda cell: list(filter(is_image, locator.files(cell))), locator.folders):
        if (index := _naming_column(cells, candidates, matches)) is not None:
            return index
    raise LookalikeError(
        f"No column of {cells.path} names an image under {locator.root}. "
        f"Its columns are: {', '.join(cells.header)}. Give the images' folder with --images."
    )


def _naming_column(cells: Cells, candidates: list[int], matches: Callable[[str], list[Path]]) -> int | None:
    rows = cells.rows[:: max(1, len(cells.rows) // _ROWS_TO_TRY)]
    found = {index: [tuple(matches(row[index])) for row in rows] for index in candidates}
    distinct = {index: len(set(filter(None, files))) for index, files in found.items()}
    best = max(distinct, key=distinct.__getitem__, default=None)
    if best is None or not distinct[best]:
        return None
    rivals = [index for index in found if distinct[index] >= 0.8 * distinct[best] and found[index] != found[best]]
    if rivals:
        titles = some_of(cells.header[index] for index in [best, *rivals])
        raise LookalikeError(f"Several columns of {cells.path} name images: {titles}. Choose with --image-column.")
    return best
