"""Reading DATA, whichever form it has."""

from collections import defaultdict

from lookalike.data.dataset import Dataset
from lookalike.data.folders import read_folder
from lookalike.data.image_files import absolute
from lookalike.data.settings import DataSettings
from lookalike.data.table_cells import TABLE_SUFFIXES, read_cells
from lookalike.data.tables import read_table
from lookalike.errors import LookalikeError


def read_dataset(settings: DataSettings, labelled: bool = True) -> Dataset:
    """If not `labelled`, labels are read where there are some, and an image needs none."""
    source = absolute(settings.source)
    if not source.exists():
        raise LookalikeError(f"{source} does not exist. Give a folder of images or a table.")
    if settings.images and not absolute(settings.images).is_dir():
        raise LookalikeError(f"The folder {settings.images} does not exist. Check --images.")

    if source.is_dir():
        for option in ("label", "group", "split", "image_column", "images", "keep_columns"):
            if getattr(settings, option):
                flag = option.replace("_", "-")
                raise LookalikeError(f"--{flag} is for a table, but {source} is a folder. Give the table as DATA.")
        dataset = read_folder(source, labelled)
    elif source.suffix.lower() in TABLE_SUFFIXES:
        dataset = read_table(source, settings, labelled)
    else:
        raise LookalikeError(f"{source} is neither a folder nor a table ({', '.join(TABLE_SUFFIXES)}).")

    if not dataset.samples:
        dataset.check_skipped()
        raise LookalikeError(f"{source} lists no labelled image. Check --label.")
    for role in ("label", "group") if labelled else ():
        _refuse_near_spellings({getattr(sample, role) for sample in dataset.samples}, f"{source}: the {role}s")
    return dataset


def with_columns_of(earlier: DataSettings, settings: DataSettings) -> DataSettings:
    """Take over the label, group and kept columns that a run was given, where this table has them too."""
    source = absolute(settings.source)
    roles = {role: getattr(earlier, role) for role in ("label", "group") if not getattr(settings, role)}
    names = [name for name in [*roles.values(), *earlier.keep_columns] if name]
    if not (names and source.is_file() and source.suffix.lower() in TABLE_SUFFIXES):
        return settings
    cells = read_cells(source, names)
    present = [name for name in names if cells.find(name) is not None]
    kept = settings.keep_columns or [name for name in earlier.keep_columns if name in present]
    return settings.model_copy(
        update={role: name for role, name in roles.items() if name in present} | {"keep_columns": kept}
    )


def _refuse_near_spellings(names: set[str], what: str) -> None:
    spellings = defaultdict(list)
    for name in sorted(names):
        spellings[" ".join(name.casefold().split())].append(name)
    for variants in spellings.values():
        if len(variants) > 1:
            listing = " and ".join(map(repr, variants))
            raise LookalikeError(f"{what} {listing} differ only in case or spacing. Spell them alike, or rename one.")
