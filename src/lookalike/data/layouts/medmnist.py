"""MedMNIST's `.npz` files: the arrays `train_images`, `train_labels`, and likewise for val and test."""

import math
from pathlib import Path
from zipfile import ZipFile

import numpy as np

from lookalike.data.cases.stack import OWN_FILE
from lookalike.data.dataset import SPLITS, Case, Dataset, Unlabelled
from lookalike.data.images.archives import array_header, images_shape, member_path, opened_archive
from lookalike.data.labels import Classes, Findings
from lookalike.data.labels.text import as_text
from lookalike.errors import LookalikeError, some_of


def read_archive(archive: Path, labelled: bool) -> Dataset:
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
                labels = _labels(array, count, f"{archive}: {split}_labels")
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
    """Call this before anything is allocated for the shape that the header claims."""
    with opened.open(name) as array:
        shape, _, dtype = array_header(array, archive)
    if not dtype.hasobject and math.prod(shape) * dtype.itemsize > opened.getinfo(name).file_size:
        raise ValueError(f"{name.removesuffix('.npy')} is not as long as its shape says")


def _labels(labels: np.ndarray, count: int, where: str) -> list[str]:
    """ChestMNIST has a column for each finding. The file has no names, so they are numbered like its classes."""
    if labels.shape[:1] != (count,) or labels.ndim > 2 or labels.size < count:
        raise LookalikeError(f"{where} has the shape {labels.shape}, but there are {count:,} images. Save it again.")
    if labels.dtype.kind not in "iub":
        raise LookalikeError(f"{where} must hold whole numbers, as MedMNIST's do, and not {labels.dtype}.")
    if labels.size == count:
        return [str(int(label)) for label in labels.ravel()]
    if not np.isin(labels, (0, 1)).all():
        raise LookalikeError(f"{where} has a column for each finding, so it must hold only 0 and 1.")
    return [as_text(map(str, np.flatnonzero(row))) for row in labels]
