"""Choosing which of an earlier run's data settings a new run inherits, given what fits the new data."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import product

from lookalike.console import muted
from lookalike.data.cases import CUTTING_SETTINGS, as_case_files
from lookalike.data.dataset import Case, Dataset
from lookalike.data.groups import pattern_that_fits, share_matched
from lookalike.data.joining import FOLDER, SERIES
from lookalike.data.labels import Grades
from lookalike.data.reading import cells_of, read_dataset, root_of
from lookalike.data.settings import CELL_SETTINGS, DataSettings
from lookalike.data.tables.ids import dicom_tag
from lookalike.data.tables.reader import expected_columns
from lookalike.errors import LookalikeError
from lookalike.io.files import absolute
from lookalike.io.tables import Cells, read_cells
from lookalike.settings import Table, parse_settings

GROUPS_AND_PRIVACY = frozenset({"group", "group_pattern", "hide_names", "folder_labels", "join", "join_on"})
"""The settings that --split-from inherits: those that decide the groups, and whether names are hidden."""
JOIN_SETTINGS = frozenset({"join", "join_on", "label", "group", "keep_columns"})
"""The settings that name a joined table, or columns that may come from it."""


def inherited_data(given: Table, earlier: DataSettings, only: frozenset[str] | None = None) -> Table:
    """Return the `earlier` run's settings that the user has not `given` anew and that fit the new data.

    A column's title fits if the new table has that column. The other settings are tested by reading the data with them.
    `only` limits the result to the settings with those names.
    """
    asked = parse_settings(DataSettings, given, "data")
    skipped = set(given) | ({"group", "group_pattern"} if asked.group or asked.group_pattern else set())
    if (asked.label and asked.label != earlier.label) or (asked.numbers and not earlier.numbers):
        skipped |= {*CELL_SETTINGS, "grades"}
    if asked.join:
        skipped.add("join_on")
    offered = {
        name: value
        for name, value in earlier.model_dump(mode="json", exclude_defaults=True).items()
        if name not in skipped and (only is None or name in only)
    }
    taken = _pick(offered, "hide_names", "folder_labels", "split_seed")
    if absolute(asked.source) == absolute(earlier.source):
        taken |= _pick(offered, "unseen_classes")
    taken |= _pick(offered, "group") if earlier.has_no_groups else {}
    taken |= _pick(offered, "split") if earlier.ignores_given_split else {}
    # Data that cannot be read at all are refused later, when they are read for the run.
    with suppress(LookalikeError, OSError), muted():
        taken |= _table_settings(asked, earlier, offered)
        taken |= _image_settings(given | taken, offered)
    return taken


def found_pattern(settings: Table, earlier: Sequence[Case]) -> Table:
    """Return the file name pattern that gave an earlier run its groups, as a `group_pattern` setting.

    The result is empty unless the new files are named alike and are too few for their groups to be found again.
    """
    if settings.get("group") or settings.get("group_pattern") or not any(case.group for case in earlier):
        return {}
    with suppress(LookalikeError), muted():
        dataset = read_dataset(parse_settings(DataSettings, settings | {"whole_slides": True}), labelled=False)
        if not dataset.has_groups and (pattern := pattern_that_fits(earlier, [entry.path for entry in dataset.cases])):
            return {"group_pattern": pattern}
    return {}


def _pick(settings: Table, *names: str) -> Table:
    return {name: settings[name] for name in names if name in settings}


def _table_settings(asked: DataSettings, earlier: DataSettings, offered: Table) -> Table:
    """Return the `offered` settings for columns, findings, a joined table and images that fit the new table."""
    expected = expected_columns(asked) + expected_columns(earlier)
    if not (cells := cells_of(absolute(asked.source), expected, labelled=True)):
        return {}
    tables = [cells, read_cells(absolute(asked.join), expected)] if asked.join else [cells]
    columns = _columns_in(tables, offered) | _pick(offered, *CELL_SETTINGS)
    if offered.get("findings") is False:  # The run predates findings, so this says nothing about the new table.
        del columns["findings"]
    # The joined table is inherited if the new table can be read with it, and the image folder only if it is needed.
    joins: list[Table] = [{}]
    with suppress(LookalikeError):
        if "join" in offered:
            second = read_cells(absolute(offered["join"]), expected)
            joins.insert(0, _pick(offered, "join", "join_on") | _columns_in([cells, second], offered))
    folders = [{}, _pick(offered, "images")] if "images" in offered else [{}]
    for join, folder in product(joins, folders) if joins[1:] or folders[1:] else ():
        if _try_reading(asked.model_dump() | columns | join | folder):
            return columns | join | folder
    return columns


def _columns_in(tables: list[Cells], offered: Table) -> Table:
    """Return the `offered` settings that name columns which one of these tables has."""

    def is_present(name: str) -> bool:
        return any(cells.find(name) is not None for cells in tables)

    roles = _pick(offered, "label", "group", "split", "image_column", "case")
    columns = {role: name for role, name in roles.items() if is_present(name) or all(map(is_present, name.split(",")))}
    kept = list(filter(is_present, offered.get("keep_columns", [])))
    return columns | ({"keep_columns": kept} if kept else {})


def _image_settings(settings: Table, offered: Table) -> Table:
    """Return the `offered` settings for cases, tiles, grades and groups that prove to fit when the data are read."""
    taken: Table = {}
    case = offered.get("case", "").casefold()
    if case == "none":
        taken["case"] = case
    elif case in (FOLDER, SERIES) and (cases := _try_reading(settings | {"case": case})):
        # In a plain folder for each class, every class would become a single case.
        taken |= {"case": case} if len(cases) > len(set(cases.labels().tolist()) - {""}) else {}
    tiles = _pick(offered, *CUTTING_SETTINGS)
    taken |= _pick(tiles, "frames_per_second")
    tag = offered["group"] if "group" not in settings and dicom_tag(offered.get("group")) else None
    if tag and _try_reading(settings | taken | {"group": tag}):
        taken["group"] = tag
    if not (tiles or _pick(offered, "grades", "group_pattern")) or not (
        dataset := _try_reading(settings | taken | tiles)
    ):
        return taken
    if any(entry.images and as_case_files(entry.input).tiling for entry in dataset.cases):
        taken |= tiles | _pick(offered, "whole_slides")
    if "grades" in offered:
        with suppress(LookalikeError):
            dataset.kind.check_can_be_ordered("the table")
            Grades(tuple(offered["grades"])).as_grades(entry.label for entry in dataset.cases)
            taken["grades"] = offered["grades"]
    pattern, root = offered.get("group_pattern"), root_of(parse_settings(DataSettings, settings))
    if pattern and not dataset.has_group_column and share_matched(dataset, pattern, root) > 1 / 2:
        taken["group_pattern"] = pattern
    return taken


def _try_reading(settings: Table) -> Dataset | None:
    """Read the data with these settings, opening as few files as possible.

    Return None if that fails, or if most images are missing.
    """
    quickly = {"find_groups": False, "whole_slides": True}
    try:
        dataset = read_dataset(parse_settings(DataSettings, settings | quickly), labelled=False)
    except LookalikeError:
        return None
    return dataset if len(dataset) >= len(dataset.skipped) else None
