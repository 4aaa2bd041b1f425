"""`lookalike.inspect`."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from lookalike.api.arguments import AnyPath, Data, data_path, options_from
from lookalike.commands import inspect as workflow
from lookalike.planning.options import InspectOptions


def inspect(
    data: Data,
    out: AnyPath | None = None,
    *,
    label: str | None = None,
    label_separator: str | None = None,
    uncertain: Literal["unknown", "absent", "present"] | None = None,
    blank: Literal["unknown", "absent"] | None = None,
    grades: Sequence[str | int] | str | None = None,
    case: str | None = None,
    tile_size: int | None = None,
    microns_per_pixel: float | None = None,
    group: str | None = None,
    group_pattern: str | None = None,
    split: str | None = None,
    image_column: str | None = None,
    images: AnyPath | None = None,
    join: Data = None,
    join_on: str | None = None,
    hide_names: bool | None = None,
    class_names: Mapping[str, str] | AnyPath | None = None,
    unseen_classes: bool | None = None,
    split_from: AnyPath | None = None,
    window: Sequence[float] | str | None = None,
    cache_dir: AnyPath | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Find out what a folder or table holds and what is wrong with it, and write that as a page.

    Args:
        data: A folder of images, a table's file or a DataFrame.
        out: The `.html` file to write; by default one in the cache.
        label: The table's column of classes or findings, or its 0/1 columns with commas between them.
        label_separator: As in `train`.
        uncertain: As in `train`.
        blank: As in `train`.
        grades: As in `train`.
        case: As in `train`.
        tile_size: As in `train`.
        microns_per_pixel: As in `train`.
        group: The column of patients, lesions or studies. `"PatientID"` is hashed, and may be DICOM's.
        group_pattern: A regular expression whose first brackets find the group in a file's path.
        split: The column that says train, val or test. `"none"` ignores any given split.
        image_column: The column of paths or ids, if several could be meant.
        images: The folder of the table's images, if they do not lie beside it.
        join: A second table, for columns that the first lacks.
        join_on: The column that links the two tables, or `"FIRST=SECOND"` if its names differ.
        hide_names: Keep file names and group ids out of the page.
        class_names: Full names for the page, as in `train`.
        unseen_classes: Check the split that trains on the first half of the classes, and tests on the second.
        split_from: Check the split that keeps this run's for the images that it had.
        window: The centre and width of the values to show, such as `(40, 400)`, for DICOM and deep grey images.
        cache_dir: Where decoded images are kept; by default `LOOKALIKE_CACHE`, or the user's cache folder.
        overwrite: Replace an existing `out`.

    Returns:
        What `lookalike inspect --json` prints, such as `classes`, `splits`, `duplicates`, `leaks`, `warnings` and the
            path of the `page`.
    """
    with data_path(data, options := options_from(InspectOptions, locals())) as source:
        return workflow.inspect(source, out, options)
