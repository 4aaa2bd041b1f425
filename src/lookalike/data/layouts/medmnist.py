"""MedMNIST's `.npz` files: the arrays `train_images`, `train_labels`, and likewise for val and test."""

from pathlib import Path

import numpy as np

from lookalike.data.dataset import SPLITS, Dataset, Sample, Unlabelled
from lookalike.data.images.archives import images_shape, member_path, opened_archive
from lookalike.errors import LookalikeError, some_of


def read_archive(archive: Path, labelled: bool) -> Dataset:
    samples = []
    with opened_archive(archive) as opened:
        names = [name.removesuffix(".npy") for name in opened.namelist()]
        if not (splits := [split for split in SPLITS if f"{split}_images" in names]):
            raise LookalikeError(
                f"{archive} is not laid out as MedMNIST, with arrays such as train_images and train_labels. "
                f"It has: {some_of(names)}."
            )
        for split in splits:
            with opened.open(f"{split}_images.npy") as images:
                count = images_shape(images, archive)[0]
            if f"{split}_labels" in names:
                with opened.open(f"{split}_labels.npy") as stored:
                    labels = _classes(np.lib.format.read_array(stored), count, f"{archive}: {split}_labels", labelled)
            elif labelled:
                raise Unlabelled(f"{archive} has no {split}_labels.")
            else:
                labels = [""] * count
            samples += [
                Sample(member_path(archive, split, row), label, split=split) for row, label in enumerate(labels)
            ]
    return Dataset(samples)


def _classes(labels: np.ndarray, count: int, where: str, required: bool) -> list[str]:
    if labels.shape[:1] != (count,):
        raise LookalikeError(f"{where} has the shape {labels.shape}, but there are {count:,} images. Save it again.")
    if labels.size != count:
        if not required:
            return [""] * count
        raise Unlabelled(f"{where} has several findings for each image, and training needs one class.")
    if labels.dtype.kind not in "iub":
        raise LookalikeError(f"{where} must hold whole numbers, as MedMNIST's do, and not {labels.dtype}.")
    return [str(int(label)) for label in labels.ravel()]
