"""Reading a data set from a folder, and accounting for the files in it that are not images.

The images lie in a folder for each class, either directly or under train/, val/ and test/.
"""

import re
from collections.abc import Collection
from functools import cache
from pathlib import Path
from typing import TypeVar
from unicodedata import normalize

from lookalike.data.dataset import Case, Dataset, Unlabelled, split_named
from lookalike.errors import LookalikeError, counted, some_of
from lookalike.io.faults import is_intact_non_image
from lookalike.io.files import UNREAD_ADVICE, Found, is_hidden, is_paperwork_folder, search
from lookalike.io.reader import PICTURE_SUFFIXES, UnreadableImage, decode
from lookalike.io.sidecars import MASK, families, is_another_view, is_sidecar_folder, masks_in
from lookalike.storage.run_folder import MARKER

T = TypeVar("T")

_UNREAD = "file of an unread type"
# Files that are named after other images cause a warning only in these numbers, since a few arise by chance.
_LEAST_PAIRS, _LEAST_SHARE_OF_PAIRS = 3, 0.02
_Folders = dict[Path, tuple[str, ...]]
"""For each image, the names of the folders between the root and the image."""


def read_folder(root: Path, labelled: bool) -> Dataset:
    """Read the images below `root`, with their classes and splits taken from the names of the folders.

    If `labelled` is true, images outside every class folder are left out. Otherwise they get an empty label.
    """
    listing, dataset = search(root), Dataset([])
    if not listing.images:
        unread = some_of(file.relative_to(root) for file in _each_type_first(listing.unread))
        raise LookalikeError(
            f"{root} holds no images of a type that can be read, only {unread}. {UNREAD_ADVICE}"
            if unread
            else f"{root} holds no images, such as JPEG, PNG, TIFF or DICOM files. Check the path."
        )
    no_labels = Unlabelled(f"The images in {root} have no labels. Put them in a folder per class, or give a table.")
    parents = {file.parent.relative_to(root).parts for file in (*listing.images, *listing.unread)}
    if labelled and all(not parts or (len(parts) == 1 and split_named(parts[0])) for parts in parents):
        raise no_labels  # This precedes every note, since the caller may read the folder again without labels.
    masks = pass_over(dataset, [listing], root)
    names_below = cache(lambda folder: folder.relative_to(root).parts)
    folders: _Folders = {file: names_below(file.parent) for file in listing.images if file not in masks}
    if not labelled:
        for file, parts in folders.items():
            label = next((normalize("NFC", part) for part in parts if not split_named(part)), "")
            label = "" if _is_unlabelled(label) else label
            dataset.cases.append(Case(file, label, split=split_named("".join(parts[:1])) or ""))
        return dataset

    loose = [file.relative_to(root) for file, parts in folders.items() if any(map(_is_unlabelled, parts[:2]))]
    all_folders, folders = (
        folders,
        {file: names for file, names in folders.items() if not any(map(_is_unlabelled, names[:2]))},
    )
    splits = _splits_of({parts[0] for parts in folders.values() if parts})
    depth = 1 if any(splits.values()) else 0
    other_folders: set[str] = set()
    for file, parts in folders.items():
        if len(parts) > depth and (splits[parts[0]] or not depth):
            dataset.cases.append(Case(file, label=normalize("NFC", parts[depth]), split=splits[parts[0]] or ""))
        elif parts and parts[0] in other_folders:
            continue
        elif reason := _why_no_image(file):
            dataset.skipped[str(file)] = reason
        elif parts and not splits[parts[0]]:
            other_folders.add(parts[0])
        else:
            loose.append(file.relative_to(root))
    if other_folders:
        raise LookalikeError(
            f"{root} mixes split folders with other folders of images: {some_of(sorted(other_folders))}. "
            "Move those folders under train/, val/ or test/, or out of the data."
        )
    if not dataset.cases:
        raise no_labels
    if loose:
        dataset.without_label = len(loose)
        dataset.warn(
            f"{counted(len(loose), 'image lies', 'images lie')} in no class folder, and will not be trained on or "
            "scored.",
            loose,
        )
    _warn_of_empty_classes(dataset, root, all_folders, listing, [name for name, split in splits.items() if split])
    _warn_of_wrapping(dataset, root, {folders[case.path] for case in dataset.cases}, depth)
    return dataset


def pass_over(dataset: Dataset, searches: Collection[Found], root: Path) -> set[Path]:
    """Count and report the files that searches of folders left out, and return the images that prove to be masks."""

    def shown(file: Path) -> str:
        return str(file.relative_to(root)) if file.is_relative_to(root) else file.name

    images = list(dict.fromkeys(file for listing in searches for file in listing.images))
    masks: dict[Path, str] = {}
    doubtful: list[list[str]] = []
    for words, family in families(images).items():
        masks |= dict.fromkeys(masks_in(family), MASK)
        unexplained = [file for file in family if file not in masks]
        if len(unexplained) >= max(_LEAST_PAIRS, _LEAST_SHARE_OF_PAIRS * len(images)) and not is_another_view(words):
            doubtful.append([f"{shown(file)} beside {shown(family[file])}" for file in unexplained])

    sidecars = {file: kind for listing in searches for file, kind in listing.sidecar_files.items()}
    dataset.pass_over({shown(file): kind for file, kind in (sidecars | masks).items()})
    if unread := list(dict.fromkeys(file for listing in searches for file in listing.unread)):
        dataset.passed_over[_UNREAD] += len(unread)
        dataset.warn(
            f"Skipping {counted(len(unread), 'file')} of a type that cannot be read. {UNREAD_ADVICE}",
            map(shown, _each_type_first(unread)),
        )
    if doubtful:
        dataset.warn(
            f"These data seem to hold two kinds of file, since {sum(map(len, doubtful)):,} are named after other "
            "images. All are used as images. If they are masks or other sidecar files, move them away, or list only "
            "the images in a table.",
            _interleave(doubtful),
            limit=4,
        )
    return set(masks)


def _each_type_first(files: list[Path]) -> list[Path]:
    """Reorder the files so that their suffixes alternate. A shortened list then still shows every file type."""
    types: dict[str, list[Path]] = {}
    for file in files:
        types.setdefault(file.suffix.lower(), []).append(file)
    return _interleave(list(types.values()))


def _interleave(lists: list[list[T]]) -> list[T]:
    """Return the first item of every list, then the second item of every list, and so on."""
    ranked = [(rank, item) for items in lists for rank, item in enumerate(items)]
    return [item for _, item in sorted(ranked, key=lambda pair: pair[0])]


def _is_unlabelled(name: str) -> bool:
    return name.casefold() in ("unlabelled", "unlabeled")


def _why_no_image(file: Path) -> str | None:
    """Return why an intact file is not an image, as for a DICOM report. Return None for images and damaged files."""
    try:
        if file.suffix.lower() not in PICTURE_SUFFIXES:
            return decode(file, file, None).derived or None
    except UnreadableImage as error:
        return error.reason if is_intact_non_image(error.reason) else None
    return None


def _warn_of_empty_classes(dataset: Dataset, root: Path, folders: _Folders, listing: Found, splits: list[str]) -> None:
    """Warn of the folders that lie where a class or a split would, but hold no readable image."""
    filled = {root.joinpath(*parts[:length]) for parts in set(folders.values()) for length in (1, 2)}
    with_unread = {above for home in {file.parent for file in listing.unread} for above in (home, *home.parents)}
    empty = [
        folder
        for parent in (root, *(root / name for name in sorted(splits)))
        for folder in sorted(parent.iterdir())
        if folder not in filled and folder.is_dir() and not is_hidden(folder.name) and not _holds_runs(folder)
        if not is_sidecar_folder(folder.name) and (folder in with_unread or not is_paperwork_folder(folder.name))
    ]
    if empty:
        dataset.warn(
            f"{counted(len(empty), 'folder holds', 'folders hold')} no image that can be read, "
            "so a whole class may be missing. Fill such a folder, convert its files, or remove it.",
            (f"{folder.relative_to(root).as_posix()}/" for folder in empty),
            limit=20,
        )


def _holds_runs(folder: Path) -> bool:
    return (folder / MARKER).exists() or any(folder.glob(f"*/{MARKER}"))


def _warn_of_wrapping(dataset: Dataset, root: Path, image_folders: set[tuple[str, ...]], depth: int) -> None:
    """Warn if one extra folder encloses all classes, as unpacking an archive often leaves it.

    That folder would be read as the only class.
    """
    inner = [_innermost_wrapper(start, image_folders) for start in sorted({parts[:depth] for parts in image_folders})]
    if not all(parts and len(parts) > depth for parts in inner):
        return
    names = ["/".join([root.name, *parts, ""]) for parts in inner]
    if len(inner) == 1:
        dataset.inner_folder = root.joinpath(*inner[0])
        dataset.warn(
            "All images lie under one folder, which counts as their only class. "
            "If the classes or splits lie further down, give the folder that holds them as DATA.",
            names,
        )
    else:
        dataset.warn(
            "In each split all images lie under one folder, which counts as their only class. "
            "If the classes lie further down, move them up, out of the folders that hold them.",
            names,
        )


def _innermost_wrapper(start: tuple[str, ...], image_folders: set[tuple[str, ...]]) -> tuple[str, ...]:
    """Descend from `start` to the first folder that has several subfolders with images, and return its path as names.

    The result is empty if there is no such folder.
    """
    while True:
        below = {
            parts[len(start)] for parts in image_folders if parts[: len(start)] == start and len(parts) > len(start)
        }
        if len(below) != 1:
            return start if below else ()
        start = (*start, *below)


def _splits_of(names: set[str]) -> dict[str, str | None]:
    """Return the split that each folder name stands for, or None for a name that is no split.

    Names such as `train_set` count only if all names are of that sort, because a class may be called `stress_test`.
    """
    loose = {
        name: next(filter(None, map(split_named, re.split(r"[\W_]+|(?i:set|data)", name))), None) for name in names
    }
    return loose if all(loose.values()) and "train" in loose.values() else {name: split_named(name) for name in names}
