"""A folder per class, alone or under train/, val/ and test/."""

import re
from pathlib import Path
from unicodedata import normalize

from lookalike.data.dataset import NO_PIXELS, Dataset, Sample, Unlabelled, split_named
from lookalike.data.images.files import find_images
from lookalike.data.images.reader import PICTURE_SUFFIXES, UnreadableImage, read_whole
from lookalike.errors import LookalikeError, some_of


def read_folder(root: Path, labelled: bool) -> Dataset:
    files = find_images(root)
    if not files:
        raise LookalikeError(f"{root} holds no images (JPEG, PNG, TIFF, BMP, WebP or DICOM). Check the path.")
    folders = {file: file.relative_to(root).parts[:-1] for file in files}
    if not labelled:
        return Dataset(
            [
                Sample(
                    file,
                    next((normalize("NFC", p) for p in parts if not split_named(p)), ""),
                    split=split_named("".join(parts[:1])) or "",
                )
                for file, parts in folders.items()
            ]
        )

    top = {parts[0] for parts in folders.values() if parts}
    splits = _splits_of(top)
    others = sorted(name for name in top if not splits[name])
    has_splits = len(others) < len(top)
    if has_splits and others:
        raise LookalikeError(
            f"{root} mixes split folders with other folders of images: {some_of(others)}. "
            "Move those under train/, val/ or test/, or out of the data."
        )

    depth = 1 if has_splits else 0
    dataset = Dataset(
        [
            Sample(file, label=normalize("NFC", parts[depth]), split=splits[parts[0]] or "")
            for file, parts in folders.items()
            if len(parts) > depth
        ]
    )
    if not dataset.samples:
        raise Unlabelled(f"The images in {root} have no labels. Put them in a folder per class, or give a table.")
    loose = [file for file, parts in folders.items() if len(parts) <= depth]
    dataset.skipped = {str(file): NO_PIXELS for file in loose if _has_no_pixels(file)}
    if names := [file.relative_to(root) for file in loose if str(file) not in dataset.skipped]:
        dataset.warn(f"{len(names)} images lie in no class folder and are skipped: {some_of(names)}.")
    return dataset


def _has_no_pixels(file: Path) -> bool:
    try:
        if file.suffix.lower() not in PICTURE_SUFFIXES:
            read_whole(file, None)
    except UnreadableImage as error:
        return error.reason == NO_PIXELS
    return False


def _splits_of(names: set[str]) -> dict[str, str | None]:
    """Names such as `train_set` count too, but only if all are like that: a class may be called `stress_test`."""
    loose = {
        name: next(filter(None, map(split_named, re.split(r"[\W_]+|(?i:set|data)", name))), None) for name in names
    }
    return loose if all(loose.values()) and "train" in loose.values() else {name: split_named(name) for name in names}
