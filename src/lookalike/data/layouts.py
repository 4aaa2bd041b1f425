"""Recognising public data sets in the layouts in which they are distributed.

The medical layouts are those of the ADSL paper, and HAM10000. The object layouts are those of the A-grouping and DiVA
papers, which test on other classes than they train on. Each is read as a table. MedMNIST's `.npz` archives are read
directly.
"""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import scipy

from lookalike.console import warn
from lookalike.data.cases import OWN_FILE
from lookalike.data.dataset import SPLITS, Case, Dataset, Unlabelled, split_named
from lookalike.data.labels import Classes, Findings
from lookalike.data.labels.text import as_text
from lookalike.data.tables.labels import read_labels
from lookalike.data.tables.reader import joined
from lookalike.errors import LookalikeError, Message, some_of
from lookalike.io.archives import array_header, images_shape, member_path, opened_archive
from lookalike.io.files import find_images, is_hidden
from lookalike.io.table_files import decoded
from lookalike.io.tables import Cells, read_cells

_ISIC_2019_TRAINING_IMAGES = 20_000
_ISIC_CLASSES = ("MEL", "NV", "BCC", "AK", "AKIEC", "BKL", "DF", "VASC", "SCC", "UNK")
_HAM_COLUMNS = ("lesion_id", "image_id", "dx", "dx_type")
_MURA_PATH = re.compile(r"(?P<split>train|valid)/(?P<part>XR_\w+)/(?P<patient>patient\d+)/study\d+_(?P<finding>\w+)/.*")
_TRUTH_2018 = "ISIC2018_Task3_*_GroundTruth"
CARS, PRODUCTS = "Cars196", "Stanford Online Products"
_OBJECT_COLUMNS = ["path", "label", "split"]
_TRAINING_BIRDS, _TRAINING_CARS = 100, 98


@dataclass(frozen=True)
class Layout:
    """How to recognise one public data set, and how to read it."""

    name: str
    index_files: tuple[str, ...]
    """Glob patterns of the files or folders by which the data set is recognised."""
    read: Callable[[list[Path]], Cells]
    """Turns the paths that matched into a table with some or all of the columns path, label, group and split."""
    unseen_classes: bool = False
    """Whether the data set's usual split tests on other classes than it trains on."""
    labelled: bool = True
    confirms: Callable[[Path], bool] = Path.exists
    """Checks that a matching path really belongs to this data set, since some file names are common."""


@dataclass(frozen=True)
class Recognised:
    """A public data set that was found, with the paths that matched its layout's patterns."""

    layout: Layout
    index_files: list[Path]

    def cells(self) -> Cells:
        try:
            return self.layout.read(self.index_files)
        except (
            OSError,
            ValueError,
            KeyError,
            IndexError,
            TypeError,
            StopIteration,
            scipy.io.matlab.MatReadError,
        ) as error:
            raise LookalikeError(
                f"{self.index_files[0]} seems to belong to {self.layout.name}, but is not as published "
                f"({error!r}). "
                "Download it again, or give a table of your own under another name."
            ) from error


def recognise(source: Path, labelled: bool = True) -> Recognised | None:
    """Return the public data set at `source`, or None if there is none.

    `source` may be the data set's index file, its folder, or a folder whose only subfolder is the data set.
    """
    try:
        matches = _layouts_in(source)
        if not matches and source.is_dir():
            folders = [entry for entry in source.iterdir() if entry.is_dir() and not is_hidden(entry.name)]
            matches = _layouts_in(folders[0]) if len(folders) == 1 else []
    except OSError:
        return None  # The ordinary reader runs next, and reports the error.
    if labelled:
        matches = [match for match in matches if match.layout.labelled] or matches
    if len(matches) > 1:
        listing = " and ".join(f"{match.layout.name} ({match.index_files[0].name})" for match in matches)
        raise LookalikeError(f"{source} holds {listing}. Give the one that you mean as DATA.")
    return matches[0] if matches else None


def _layouts_in(source: Path) -> list[Recognised]:
    matches = []
    for layout in _LAYOUTS:
        if source.is_dir():
            index_files = [path for pattern in layout.index_files for path in sorted(source.glob(pattern))]
        else:
            index_files = [source] * any(map(source.match, layout.index_files))
        if index_files := list(filter(layout.confirms, index_files)):
            matches.append(Recognised(layout, index_files))
    return matches


def read_archive(archive: Path, labelled: bool) -> Dataset:
    """Read a MedMNIST `.npz` file, with the arrays `train_images` and `train_labels`, and likewise for val and test."""
    cases, widths = [], set()
    with opened_archive(archive) as opened:
        names = [name.removesuffix(".npy") for name in opened.namelist()]
        if not (splits := [split for split in SPLITS if f"{split}_images" in names]):
            raise LookalikeError(
                f"{archive} is not laid out as MedMNIST, with arrays such as train_images and train_labels. "
                f"It has: {some_of(names)}."
            )
        for split in splits:
            with opened.open(f"{split}_images.npy") as images:
                count, *shape = images_shape(images, archive)
            _check_length(opened, f"{split}_images.npy", archive)
            if f"{split}_labels" in names:
                _check_length(opened, f"{split}_labels.npy", archive)
                with opened.open(f"{split}_labels.npy") as stored:
                    array = np.lib.format.read_array(stored)
                labels = _archive_labels(array, count, f"{archive}: {split}_labels")
                widths |= {array.size // count} if count else set()
            elif labelled:
                raise Unlabelled(f"{archive} has no {split}_labels.")
            else:
                labels = [""] * count
            cases += [
                Case(member_path(archive, split, row), label, split=split, images=OWN_FILE * (len(shape) == 4))
                for row, label in enumerate(labels)
            ]
    if len(widths) > 1:
        raise LookalikeError(f"The splits of {archive} differ in how many labels an image has. Save it again.")
    return Dataset(cases, kind=Findings() if max(widths, default=1) > 1 else Classes())


def _check_length(opened: ZipFile, name: str, archive: Path) -> None:
    """Raise if an array's header claims more data than the archive holds. Call this before allocating the array."""
    with opened.open(name) as array:
        shape, _, dtype = array_header(array, archive)
    if not dtype.hasobject and math.prod(shape) * dtype.itemsize > opened.getinfo(name).file_size:
        raise ValueError(f"{name.removesuffix('.npy')} is not as long as its shape says")


def _archive_labels(labels: np.ndarray, count: int, where: str) -> list[str]:
    """Return the labels of a MedMNIST array as text.

    ChestMNIST has a column for each finding. The archive has no names, so findings are numbered as classes are.
    """
    if labels.shape[:1] != (count,) or labels.ndim > 2 or labels.size < count:
        raise LookalikeError(f"{where} has the shape {labels.shape}, but there are {count:,} images. Save it again.")
    if labels.dtype.kind not in "iub":
        raise LookalikeError(f"{where} must hold whole numbers, as MedMNIST's do, and not {labels.dtype}.")
    if labels.size == count:
        return [str(int(label)) for label in labels.ravel()]
    if not np.isin(labels, (0, 1)).all():
        raise LookalikeError(f"{where} has a column for each finding, so it must hold only 0 and 1.")
    return [as_text(map(str, np.flatnonzero(row))) for row in labels]


def table_of(source: Path, header: list[str], rows: Iterable[Sequence[str]]) -> Cells:
    """Build a table from rows in memory. Messages about the table will name the file `source`."""
    body = [list(row) for row in rows]
    return Cells(source, header, list(range(1, len(body) + 1)), body)


def _with_columns(cells: Cells, **columns: Sequence[str]) -> Cells:
    """Return the table with these columns added. If the table already has a column of that title, it is kept."""
    new = {name: values for name, values in columns.items() if cells.find(name) is None}
    rows = [[*row, *(values[number] for values in new.values())] for number, row in enumerate(cells.rows)]
    return replace(cells, header=[*cells.header, *new], rows=rows)


def words_of(file: Path) -> list[list[str]]:
    """Read a text file whose columns are separated by spaces, and return the words of each non-empty line."""
    text, doubt = decoded(file)
    if doubt:
        warn(Message(*doubt))
    return [line.split() for line in text.splitlines() if line.strip()]


def _mentions(file: Path, word: str) -> bool:
    """Return whether the file is a text file that contains the word."""
    try:
        return word in decoded(file)[0]
    except LookalikeError:
        return False


def _isic_truth(file: Path) -> Cells:
    cells = read_cells(file, ["image", *_ISIC_CLASSES])
    classes = [index for index, title in enumerate(cells.header) if title.upper() in _ISIC_CLASSES]
    return _with_columns(cells, path=cells.column("image"), label=read_labels(cells, classes, warn))


def _with_lesions(cells: Cells, file: Path) -> Cells:
    """Add the lesion ids as groups. ISIC 2018 and ISIC 2019 both publish them in a separate `file`."""
    if not file.exists():
        warn(f"{file.name} is not in {file.parent}, so images of one lesion are not kept together. Download it too.")
        return cells
    second = read_cells(file, ["image", "lesion_id"])
    keys = cells.require("path", "--image-column"), second.require("image", "--join-on")
    cells = joined(cells, second, second.header, keys)[0]
    return _with_columns(cells, group=cells.column("lesion_id"))


def _isic_2019(index_files: list[Path]) -> Cells:
    cells = _with_lesions(_isic_truth(index_files[0]), index_files[0].with_name("ISIC_2019_Training_Metadata.csv"))
    # The lists that ADSL released train on the first images in the order of their names, and test on the others.
    training = set(sorted(cells.column("path"))[:_ISIC_2019_TRAINING_IMAGES])
    return _with_columns(cells, split=["train" if name in training else "test" for name in cells.column("path")])


def _split_in_name(path: Path) -> str:
    return next(filter(None, map(split_named, path.stem.split("_"))))


def _isic_2018_classes(index_files: list[Path]) -> Cells:
    tables = [(_isic_truth(file), _split_in_name(file)) for file in {file.name: file for file in index_files}.values()]
    rows = [
        (*row, split)
        for table, split in tables
        for row in zip(table.column("path"), table.column("label"), strict=True)
    ]
    folder = index_files[0].parent
    home = folder.parent if folder.name == index_files[0].stem else folder
    cells = table_of(home / index_files[0].name, ["path", "label", "split"], rows)
    cells.doubts = [doubt for table, _ in tables for doubt in table.doubts]
    has_training = any(split == "train" for _, split in tables)
    return _with_lesions(cells, home / "ISIC2018_Task3_Training_LesionGroupings.csv") if has_training else cells


def _isic_2018_masks(folders: list[Path]) -> Cells:
    rows = [(str(file), _split_in_name(folder)) for folder in folders for file in find_images(folder)]
    return table_of(folders[0], ["path", "split"], rows)


def _has_columns(file: Path, names: Sequence[str]) -> bool:
    try:
        cells = read_cells(file, list(names))
        return all(cells.find(name) is not None for name in names)
    except LookalikeError:
        return False


def _ham(index_files: list[Path]) -> Cells:
    cells = read_cells(index_files[0], list(_HAM_COLUMNS))
    # One mirror has each folder of images twice, the second in lower case.
    path_by_id = {file.stem: str(file) for file in index_files[0].parent.glob("HAM10000_images*/*.jpg")}
    paths = [path_by_id.get(name, name) for name in cells.column("image_id")]
    return _with_columns(cells, path=paths, label=cells.column("dx"), group=cells.column("lesion_id"))


def _mura(index_files: list[Path]) -> Cells:
    """Read MURA's lists of images, with or without a header. As in ADSL, the validation list is the test split."""
    rows = []
    for file in index_files:
        for number, (line, *_) in enumerate(words_of(file)):
            if path := _MURA_PATH.search(line.strip('",').replace("\\", "/")):
                split = "train" if path["split"] == "train" else "test"
                rows.append((path[0], f"{path['part']}_{path['finding']}", path["patient"], split))
            elif number:
                raise ValueError(f"{line!r} is no path of an image")
    return table_of(index_files[0], ["path", "label", "group", "split"], rows)


def _hyperkvasir(matches: list[Path]) -> Cells:
    """Read HyperKvasir, with the first of its five official folds as the test split.

    Without the list of folds, the folders give the classes.
    """
    root = next(
        (folder for folder in (matches[0].parent, *matches[0].parent.iterdir()) if any(folder.glob("*-gi-tract"))), None
    )
    if not (lists := [file for file in matches if file.is_file()]):
        files = [file for folder in matches for file in find_images(folder)]
        return table_of(matches[0], ["path", "label"], ((str(file), file.parent.name) for file in files))
    cells = read_cells(lists[0], ["file-name", "class-name", "split-index"])
    # The download with masks repeats a thousand names in other folders, so only the tracts are searched.
    path_by_name = {
        file.name: str(file) for tract in (root.glob("*-gi-tract") if root else ()) for file in find_images(tract)
    }
    return _with_columns(
        cells,
        path=[path_by_name.get(name, name) for name in cells.column("file-name")],
        label=cells.column("class-name"),
        split=["test" if fold == "0" else "train" for fold in cells.column("split-index")],
    )


def _is_hyperkvasir(path: Path) -> bool:
    return path.is_dir() or _has_columns(path, ["split-index"])


def _cub(index_files: list[Path]) -> Cells:
    """Read CUB-200-2011, with its first 100 classes for training.

    Its train_test_split.txt is ignored, since that split is for classification and no paper on metric learning uses it.
    """
    files, classes, names = (
        {words[0]: words[1] for words in words_of(index_files[0].with_name(name))}
        for name in ("images.txt", "image_class_labels.txt", "classes.txt")
    )
    rows = [
        (f"images/{path}", names[classes[number]], "train" if int(classes[number]) <= _TRAINING_BIRDS else "test")
        for number, path in files.items()
    ]
    return table_of(index_files[0], _OBJECT_COLUMNS, rows)


def _is_cub(file: Path) -> bool:
    names = file.with_name("classes.txt")
    return names.exists() and file.with_name("image_class_labels.txt").exists() and _mentions(names, "Albatross")


def _cars(index_files: list[Path]) -> Cells:
    index = scipy.io.loadmat(index_files[0], simplify_cells=True)
    rows = [
        (
            car["relative_im_path"],
            index["class_names"][car["class"] - 1],
            "train" if car["class"] <= _TRAINING_CARS else "test",
        )
        for car in index["annotations"]
    ]
    return table_of(index_files[0], _OBJECT_COLUMNS, rows)


def _products(index_files: list[Path]) -> Cells:
    rows = [
        (path, product, file.stem.removeprefix("Ebay_"))
        for file in index_files
        for _, product, _, path in words_of(file)
        if product != "class_id"
    ]
    return table_of(index_files[0], _OBJECT_COLUMNS, rows)


_MEDICAL_LAYOUTS = [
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
        confirms=lambda file: _mentions(file, "XR_"),
    ),
    Layout("HyperKvasir", ("5_fold_split.csv", "*-gi-tract"), _hyperkvasir, confirms=_is_hyperkvasir),
]

_OBJECT_LAYOUTS = [
    Layout("CUB-200-2011", ("images.txt",), _cub, unseen_classes=True, confirms=_is_cub),
    Layout(CARS, ("cars_annos.mat",), _cars, unseen_classes=True),
    Layout(PRODUCTS, ("Ebay_train.txt", "Ebay_test.txt"), _products, unseen_classes=True),
]

_LAYOUTS = [*_MEDICAL_LAYOUTS, *_OBJECT_LAYOUTS]
