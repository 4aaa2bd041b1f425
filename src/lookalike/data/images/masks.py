"""Finding the masks of images by name."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path

import numpy as np

from lookalike.data.images.files import MASK_ENDING, absolute, walk, without_suffix
from lookalike.data.images.mask_values import UnusableMask, read_mask
from lookalike.data.images.reader import PICTURE_SUFFIXES
from lookalike.errors import LookalikeError, some_of

_TELLING_NAME = 100
"""A name that more folders than this share cannot single one out."""


class Masks:
    """Lists a folder, but opens no file until its mask is asked for."""

    def __init__(self, folder: str | Path, images: Sequence[Path]) -> None:
        self.folder = absolute(folder)
        if not self.folder.is_dir():
            raise LookalikeError(f"The folder {folder} does not exist. Check --masks.")
        self._homes_of_images: dict[str, _Folders] = defaultdict(_Folders)
        self._homes_of_masks: dict[str, _Folders] = defaultdict(_Folders)
        self._files: dict[tuple[Path, str], list[Path]] = defaultdict(list)
        for image in images:
            self._homes_of_images[without_suffix(image.name).casefold()].add(image.parent)
        originals = {image.resolve() for image in images}
        for file in walk(self.folder):
            if file.suffix.lower() in PICTURE_SUFFIXES and file.resolve() not in originals:
                for stem in {file.stem.casefold(), MASK_ENDING.sub("", file.stem).casefold()}:
                    if stem in self._homes_of_images and (file.parent, stem) not in self._files:
                        self._homes_of_masks[stem].add(file.parent)
                    self._files[file.parent, stem].append(file)
        self._all_homes = {_names(home) for home in {home for home, _ in self._files}}

    def read(self, image: Path, size: tuple[int, int]) -> np.ndarray:
        """All of an image's masks joined: bool (H, W). `size` is the image's own width and height."""
        masks = [(file, read_mask(file)) for file in self.files_of(image)]
        for file, mask in masks:
            if mask.shape[::-1] != size:
                raise UnusableMask(f"{file.name} is {mask.shape[1]}×{mask.shape[0]}, the image {size[0]}×{size[1]}")
        return np.any([mask for _, mask in masks], axis=0)

    def files_of(self, image: Path) -> list[Path]:
        """Where names repeat, as `a/1.png` and `b/1.png`, image and mask must be each other's closest by folder."""
        stem = without_suffix(image.name).casefold()
        homes = [
            home for home in self._homes_of_masks[stem].closest(image.parent) if not self._is_anothers(home, image)
        ]
        if len(homes) > 1:
            raise UnusableMask(f"masks in several folders: {some_of(sorted(home.name for home in homes))}")
        owners = self._homes_of_images[stem].closest(homes[0]) if homes else []
        if image.parent not in owners:
            raise UnusableMask("no mask")
        if len(owners) > 1:
            raise UnusableMask("its mask's name also fits another image")
        files = self._files[homes[0], stem]
        # `a_mask` and `a_mask_1` are parts of one mask, but `a` beside `a_mask` may be a prediction.
        if len({file.stem.casefold().removeprefix(stem).strip("_-. 0123456789") for file in files}) > 1:
            raise UnusableMask(f"masks of several kinds: {some_of(file.name for file in files)}")
        return files

    def _is_anothers(self, home: Path, image: Path) -> bool:
        """As `masks/train` is for `images/test/1.png`, if there is a `masks/test`."""
        names, own = _names(home), _names(image.parent)
        swapped = {
            (*names[:index], other, *names[index + 1 :])
            for index in range(len(self.folder.parts), len(names))
            if names[index] not in own
            for other in own
        }
        return bool((swapped - {own}) & self._all_homes)


class _Folders:
    def __init__(self) -> None:
        self._folders: list[Path] = []
        self._by_name: dict[str, list[int]] = defaultdict(list)

    def add(self, folder: Path) -> None:
        self._folders.append(folder)

    def closest(self, folder: Path) -> list[Path]:
        """Those whose paths have the most in common with it."""
        if len(self._folders) < 2:
            return self._folders
        if not self._by_name:
            for index, one in enumerate(self._folders):
                for name in set(_names(one)):
                    self._by_name[name].append(index)
        own = _names(folder)
        sharing = sorted((self._by_name[name] for name in own if name in self._by_name), key=len)
        pool = {index for rank, some in enumerate(sharing) if not rank or len(some) <= _TELLING_NAME for index in some}
        likeness = {index: _likeness(own, _names(self._folders[index])) for index in sorted(pool)}
        most = max(likeness.values(), default=None)
        return [self._folders[index] for index, value in likeness.items() if value == most]


def _names(folder: Path) -> tuple[str, ...]:
    return tuple(part.casefold() for part in folder.parts)


def _likeness(first: tuple[str, ...], second: tuple[str, ...]) -> tuple[int, int]:
    """The names that two paths share; in a tie, those before they part."""
    start = next((index for index, (a, b) in enumerate(zip_longest(first, second)) if a != b), len(first))
    return start + len(set(first[start:]) & set(second[start:])), start
