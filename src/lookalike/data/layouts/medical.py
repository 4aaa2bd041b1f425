"""The data sets of the ADSL paper, and HAM10000."""

import re
from collections.abc import Sequence
from pathlib import Path

from lookalike.console import warn
from lookalike.data.dataset import split_named
from lookalike.data.images.files import find_images
from lookalike.data.layouts.layout import Layout, mentions, table_of, with_columns, words_of
from lookalike.data.tables.cells import Cells, read_cells
from lookalike.data.tables.joins import joined
from lookalike.data.tables.labels import read_labels
from lookalike.errors import LookalikeError

_ISIC_2019_TRAINING_IMAGES = 20_000
_ISIC_CLASSES = ("MEL", "NV", "BCC", "AK", "AKIEC", "BKL", "DF", "VASC", "SCC", "UNK")
_HAM_COLUMNS = ("lesion_id", "image_id", "dx", "dx_type")
_MURA_PATH = re.compile(r"(?P<split>train|valid)/(?P<part>XR_\w+)/(?P<patient>patient\d+)/study\d+_(?P<finding>\w+)/.*")


def _isic_truth(file: Path) -> Cells:
    cells = read_cells(file, ["image", *_ISIC_CLASSES])
    classes = [index for index, title in enumerate(cells.header) if title.upper() in _ISIC_CLASSES]
    return with_columns(cells, path=cells.column("image"), label=read_labels(cells, classes, warn))


def _with_lesions(cells: Cells, file: Path) -> Cells:
    """Both challenges publish the lesions in a file of its own."""
    if not file.exists():
        warn(f"{file.name} is not in {file.parent}, so images of one lesion are not kept together. Download it too.")
        return cells
    second = read_cells(file, ["image", "lesion_id"])
    keys = cells.require("path", "--image-column"), second.require("image", "--join-on")
    cells = joined(cells, second, second.header, keys)[0]
    return with_columns(cells, group=cells.column("lesion_id"))


def _isic_2019(found: list[Path]) -> Cells:
    cells = _with_lesions(_isic_truth(found[0]), found[0].with_name("ISIC_2019_Training_Metadata.csv"))
    # ADSL's released lists cut the names in their order.
    training = set(sorted(cells.column("path"))[:_ISIC_2019_TRAINING_IMAGES])
    return with_columns(cells, split=["train" if name in training else "test" for name in cells.column("path")])


def _part_in(path: Path) -> str:
    return next(filter(None, map(split_named, path.stem.split("_"))))


def _isic_2018_classes(found: list[Path]) -> Cells:
    tables = [(_isic_truth(file), _part_in(file)) for file in {file.name: file for file in found}.values()]
    rows = [(*row, part) for own, part in tables for row in zip(own.column("path"), own.column("label"), strict=True)]
    folder = found[0].parent
    home = folder.parent if folder.name == found[0].stem else folder
    cells = table_of(home / found[0].name, ["path", "label", "split"], rows)
    cells.doubts = [doubt for own, _ in tables for doubt in own.doubts]
    has_training = any(part == "train" for _, part in tables)
    return _with_lesions(cells, home / "ISIC2018_Task3_Training_LesionGroupings.csv") if has_training else cells


def _isic_2018_masks(found: list[Path]) -> Cells:
    rows = [(str(file), _part_in(folder)) for folder in found for file in find_images(folder)]
    return table_of(found[0], ["path", "split"], rows)


def _has_columns(file: Path, names: Sequence[str]) -> bool:
    try:
        cells = read_cells(file, list(names))
        return all(cells.find(name) is not None for name in names)
    except LookalikeError:
        return False


def _ham(found: list[Path]) -> Cells:
    cells = read_cells(found[0], list(_HAM_COLUMNS))
    # One mirror has each folder of images twice, the second in lower case.
    homes = {file.stem: str(file) for file in found[0].parent.glob("HAM10000_images*/*.jpg")}
    paths = [homes.get(name, name) for name in cells.column("image_id")]
    return with_columns(cells, path=paths, label=cells.column("dx"), group=cells.column("lesion_id"))


def _mura(found: list[Path]) -> Cells:
    """Its lists come with a header or without one. ADSL tests on the published validation list."""
    rows = []
    for file in found:
        for number, (line, *_) in enumerate(words_of(file)):
            if path := _MURA_PATH.search(line.strip('",').replace("\\", "/")):
                split = "train" if path["split"] == "train" else "test"
                rows.append((path[0], f"{path['part']}_{path['finding']}", path["patient"], split))
            elif number:
                raise ValueError(f"{line!r} is no path of an image")
    return table_of(found[0], ["path", "label", "group", "split"], rows)


def _hyperkvasir(found: list[Path]) -> Cells:
    """The first of the five official folds tests. Without their list, the folders give the classes."""
    root = next(
        (folder for folder in (found[0].parent, *found[0].parent.iterdir()) if any(folder.glob("*-gi-tract"))), None
    )
    if not (lists := [file for file in found if file.is_file()]):
        files = [file for folder in found for file in find_images(folder)]
        return table_of(found[0], ["path", "label"], ((str(file), file.parent.name) for file in files))
    cells = read_cells(lists[0], ["file-name", "class-name", "split-index"])
    # The download with masks repeats a thousand names in other folders.
    homes = {file.name: str(file) for tract in (root.glob("*-gi-tract") if root else ()) for file in find_images(tract)}
    return with_columns(
        cells,
        path=[homes.get(name, name) for name in cells.column("file-name")],
        label=cells.column("class-name"),
        split=["test" if fold == "0" else "train" for fold in cells.column("split-index")],
    )


def _is_hyperkvasir(path: Path) -> bool:
    return path.is_dir() or _has_columns(path, ["split-index"])


_TRUTH_2018 = "ISIC2018_Task3_*_GroundTruth"
LAYOUTS = [
    Layout("ISIC 2019", ("ISIC_2019_Training_GroundTruth.csv",), _isic_2019),
    Layout("ISIC 2018, task 3", (f"{_TRUTH_2018}.csv", f"{_TRUTH_2018}/{_TRUTH_2018}.csv"), _isic_2018_classes),
    Layout("ISIC 2018, task 1", ("ISIC2018_Task1-2_*_Input",), _isic_2018_masks, labelled=False, confirms=Path.is_dir),
    Layout(
        "HAM10000", ("HAM10000_metadata*", "metadata.csv"), _ham, confirms=lambda file: _has_columns(file, _HAM_COLUMNS)
    ),
    Layout(
        "MURA",
        ("train_image_paths.csv", "valid_image_paths.csv"),
        _mura,
        confirms=lambda file: mentions(file, "XR_"),
    ),
    Layout("HyperKvasir", ("5_fold_split.csv", "*-gi-tract"), _hyperkvasir, confirms=_is_hyperkvasir),
]
