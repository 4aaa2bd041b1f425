"""The settings for reading data that one run takes over from another, as far as they apply to its own data."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import product

from lookalike.console import muted
from lookalike.data.cases import as_case_files
from lookalike.data.dataset import Case, Dataset
from lookalike.data.groups import pattern_that_fits, share_matched
from lookalike.data.joining import FOLDER, SERIES
from lookalike.data.labels import Grades
from lookalike.data.reading import cells_of, read_dataset, root_of
from lookalike.data.settings import DataSettings
from lookalike.data.tables.ids import dicom_tag
from lookalike.data.tables.reader import expected_columns
from lookalike.errors import LookalikeError
from lookalike.io.files import absolute
from lookalike.io.tables import Cells, read_cells
from lookalike.settings import Table, parse_settings

_OF_FINDINGS = ("findings", "label_separator", "uncertain", "blank")
_OF_TILES = ("tile_size", "microns_per_pixel")
GROUPS_AND_PRIVACY = frozenset({"group", "group_pattern", "hide_names", "folder_labels", "join", "join_on"})
OF_THE_SECOND_TABLE = frozenset({"join", "join_on", "label", "group", "keep_columns"})


def inherited_data(given: Table, earlier: DataSettings, only: frozenset[str] | None = None) -> Table:
    """The `earlier` settings that the user has not `given` anew, and that fit the given data.

    A column fits if the new table has it. Whether the other settings fit is found out by reading the data with them.
    """
    asked = parse_settings(DataSettings, given, "data")
    skipped = set(given) | ({"group", "group_pattern"} if asked.group or asked.group_pattern else set())
    if asked.label and asked.label != earlier.label:
        skipped |= {*_OF_FINDINGS, "grades"}
    if asked.join:
        skipped.add("join_on")
    offered = {
        name: value
        for name, value in earlier.model_dump(mode="json", exclude_defaults=True).items()
        if name not in skipped and (only is None or name in only)
    }
    taken = _those(offered, "hide_names", "folder_labels", "split_seed")
    if absolute(asked.source) == absolute(earlier.source):
        taken |= _those(offered, "unseen_classes")
    taken |= _those(offered, "group") if earlier.has_no_groups else {}
    taken |= _those(offered, "split") if earlier.ignores_given_split else {}
    # Data that cannot be read at all are refused later, by the reading proper.
    with suppress(LookalikeError, OSError), muted():
        taken |= _of_the_table(asked, earlier, offered)
        taken |= _that_fit_the_images(given | taken, offered)
    return taken


def found_pattern(settings: Table, earlier: Sequence[Case]) -> Table:
    """The pattern that was found in an earlier run's file names, if the new files are too few to show it again."""
    if settings.get("group") or settings.get("group_pattern") or not any(case.group for case in earlier):
        return {}
    with suppress(LookalikeError), muted():
        dataset = read_dataset(parse_settings(DataSettings, settings | {"whole_slides": True}), labelled=False)
        if not dataset.has_groups and (pattern := pattern_that_fits(earlier, [one.path for one in dataset.cases])):
            return {"group_pattern": pattern}
    return {}


def _those(settings: Table, *names: str) -> Table:
    return {name: settings[name] for name in names if name in settings}


def _of_the_table(asked: DataSettings, earlier: DataSettings, offered: Table) -> Table:
    expected = expected_columns(asked) + expected_columns(earlier)
    if not (cells := cells_of(absolute(asked.source), expected, labelled=True)):
        return {}
    tables = [cells, read_cells(absolute(asked.join), expected)] if asked.join else [cells]
    columns = _columns_in(tables, offered) | _those(offered, *_OF_FINDINGS)
    if offered.get("findings") is False:  # The run was older than findings, which says nothing about this table.
        del columns["findings"]
    # The second table and the folder of images apply if the new table can be read with them, and needs the folder.
    joins: list[Table] = [{}]
    with suppress(LookalikeError):
        if "join" in offered:
            second = read_cells(absolute(offered["join"]), expected)
            joins.insert(0, _those(offered, "join", "join_on") | _columns_in([cells, second], offered))
    folders = [{}, _those(offered, "images")] if "images" in offered else [{}]
    for join, folder in product(joins, folders) if joins[1:] or folders[1:] else ():
        if _trial(asked.model_dump() | columns | join | folder):
            return columns | join | folder
    return columns


def _columns_in(tables: list[Cells], offered: Table) -> Table:
    def is_present(name: str) -> bool:
        return any(cells.find(name) is not None for cells in tables)

    roles = _those(offered, "label", "group", "split", "image_column", "case")
    columns = {role: name for role, name in roles.items() if is_present(name) or all(map(is_present, name.split(",")))}
    kept = list(filter(is_present, offered.get("keep_columns", [])))
    return columns | ({"keep_columns": kept} if kept else {})


def _that_fit_the_images(settings: Table, offered: Table) -> Table:
    taken: Table = {}
    case = offered.get("case", "").casefold()
    if case == "none":
        taken["case"] = case
    elif case in (FOLDER, SERIES) and (cases := _trial(settings | {"case": case})):
        # In a plain folder for each class, every class would become a single case.
        taken |= {"case": case} if len(cases) > len(set(cases.labels().tolist()) - {""}) else {}
    tiles = _those(offered, *_OF_TILES)
    tag = offered["group"] if "group" not in settings and dicom_tag(offered.get("group")) else None
    if tag and _trial(settings | taken | {"group": tag}):
        taken["group"] = tag
    if not (tiles or _those(offered, "grades", "group_pattern")) or not (dataset := _trial(settings | taken | tiles)):
        return taken
    if any(sample.images and as_case_files(sample.input).tiling for sample in dataset.cases):
        taken |= tiles | _those(offered, "whole_slides")
    if "grades" in offered:
        with suppress(LookalikeError):
            dataset.kind.check_can_be_ordered("the table")
            Grades(tuple(offered["grades"])).as_grades(sample.label for sample in dataset.cases)
            taken["grades"] = offered["grades"]
    pattern, root = offered.get("group_pattern"), root_of(parse_settings(DataSettings, settings))
    if pattern and not dataset.has_group_column and share_matched(dataset, pattern, root) > 1 / 2:
        taken["group_pattern"] = pattern
    return taken


def _trial(settings: Table) -> Dataset | None:
    """The data as these settings read them, without opening more files than needed. None if they cannot be read."""
    quickly = {"find_groups": False, "whole_slides": True}
    try:
        dataset = read_dataset(parse_settings(DataSettings, settings | quickly), labelled=False)
    except LookalikeError:
        return None
    return dataset if len(dataset) >= len(dataset.skipped) else None
