"""Finding the mask files of images and volumes by their names. An ambiguous match is refused."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import zip_longest
from pathlib import Path

import numpy as np

from lookalike.errors import LookalikeError, some_of
from lookalike.io.files import absolute, walk, without_suffix
from lookalike.io.masks import Regions, UnusableMask, read_regions
from lookalike.io.reader import PICTURE_SUFFIXES
from lookalike.io.sidecars import MASK_ENDING, is_sidecar_folder
from lookalike.io.volume_files import is_volume_file, study_and_sequence

_MOST_FOLDERS_WITH_A_NAME = 100
"""A name that occurs in the paths of more folders than this is too common to help in finding a mask's folder."""
_MASK_WORD = r"(?:masks?|segmentations?|seg|gt|labels?|truth)"
_AROUND_A_STRUCTURE = re.compile(rf"^{_MASK_WORD}(?:[_\-. ]|$)|[_\-. ]{_MASK_WORD}$", re.IGNORECASE)
_NO_STRUCTURE = re.compile(r"[\d_\-. ]*|overlay|superpixels|thumb(nail)?|.*probability", re.IGNORECASE)
# Collections of volumes pair `volume-7` with `segmentation-7`, `img7` with `label7`, and `7_image` with `7_label`.
_ROLE = rf"(?:volume|image|img|imaging|{_MASK_WORD})"
_ROLE_OF_A_VOLUME = re.compile(rf"^{_ROLE}(?:[_\-. ]|(?=\d))|[_\-. ]{_ROLE}$")

NO_MASK = "no mask"
MaskFile = tuple[str, Path]
"""The name of the structure that a file's name or folder states, which may be empty, and the file."""


def names_of_a_scan(path: Path, fills_its_folder: bool) -> list[Path]:
    """Return the paths after which the mask of a volume or a series may be named, the most specific first."""
    stem = without_suffix(path.name).casefold()
    stems = stem, (study_and_sequence(path.name) or ("",))[0].casefold(), _ROLE_OF_A_VOLUME.sub("", stem)
    return [*(path.with_name(name) for name in dict.fromkeys(stems) if name), *[path.parent] * fills_its_folder]


def read_image_mask(file: Path, size: tuple[int, int]) -> Regions:
    """Return the regions in one mask file of a single image, which has this width and height."""
    if is_volume_file(file):
        raise UnusableMask(f"{file.name} is a volume, but the image is a single one")
    if (regions := read_regions(file)).shape[::-1] != size:
        height, width = regions.shape
        raise UnusableMask(f"{file.name} is {width}×{height}, the image {size[0]}×{size[1]}")
    return regions


class Masks:
    """The mask files in a folder, matched to images by name. A mask file is opened only when it is read."""

    def __init__(
        self, folder: str | Path, images: Sequence[Path], originals: Iterable[Path] = (), flag: str = "--masks"
    ) -> None:
        """List the folder. Neither the `images` nor the further `originals` are ever taken for masks."""
        self.folder, self.flag = absolute(folder), flag
        if not self.folder.is_dir():
            raise LookalikeError(f"The folder {folder} does not exist. Check {flag}.")
        self._image_folders: dict[str, _FolderIndex] = defaultdict(_FolderIndex)
        for image in images:
            self._image_folders[without_suffix(image.name).casefold()].add(image.parent)
        self._image_folder_names = {name for parent in {i.parent for i in images} for name in _folder_names(parent)}
        known = {image.resolve() for image in (*images, *originals) if not image.is_dir()}
        self._candidates = [file for file in walk(self.folder) if file.resolve() not in known]
        self.expect(())

    def expect(self, structures: Iterable[str]) -> None:
        """Match the files again, and take those whose name or folder states one of these structures to show it."""
        spellings = {name.casefold(): name for name in structures}
        self._mask_folders: dict[str, _FolderIndex] = defaultdict(_FolderIndex)
        self._files: dict[tuple[Path, str], list[MaskFile]] = defaultdict(list)
        for file in filter(_may_be_a_mask, self._candidates):
            named = [*self._named_by_file(file), *self._named_by_folder(file)] if spellings else []
            places = [(spellings[name.casefold()], place) for name, place in named if name.casefold() in spellings]
            for name, (folder, stem) in places[:1] or (("", place) for place in _plain_places(file)):
                if stem in self._image_folders and (folder, stem) not in self._files:
                    self._mask_folders[stem].add(folder)
                self._files[folder, stem].append((name, file))
        self._all_mask_folders = {_folder_names(parent) for parent in {parent for parent, _ in self._files}}

    def structures_in_names(self) -> list[str]:
        """Return the structures that the files' names or folders state, as in `a_liver.png` or `liver/a.png`.

        File names count only if no image has a plain mask, and folders only if an image has a mask in several of them.
        """
        files = list(filter(_may_be_a_mask, self._candidates))
        if not any(stem in self._image_folders for file in files for _, stem in _plain_places(file)):
            names = [name for file in files for name, _ in list(self._named_by_file(file))[:1]]
        else:
            by_place = defaultdict[tuple[Path, str], list[str]](list)
            for name, place in (pair for file in files for pair in self._named_by_folder(file)):
                if name.casefold() not in self._image_folder_names and not is_sidecar_folder(name):
                    by_place[place] += [name] * (self._image_folders[place[1]].count == 1)
            shared = {folder for (folder, _), found in by_place.items() if len(set(found)) > 1}
            names = [name for (folder, _), found in by_place.items() if folder in shared for name in found]
        return sorted({name.casefold(): name for name in names}.values())

    @cached_property
    def other_files(self) -> list[Path]:
        """The files that are neither pictures nor volumes by their names, which may be DICOM segmentations."""
        return [file for file in self._candidates if not _may_be_a_mask(file)]

    def read(self, image: Path, size: tuple[int, int]) -> Regions:
        """Return the regions of all mask files of an image. `size` is the image's width and height."""
        marked: dict[str | int, np.ndarray] = {}
        for name, file in self.files_of(image):
            regions = read_image_mask(file, size)
            # The numbered parts of one mask may have been saved with different values.
            values = [key for key in marked if isinstance(key, int)]
            joined = name or (values[0] if len(values) == len(regions.marked) == 1 else "")
            for key, mask in [(joined, regions.union())] if joined else regions.marked.items():
                marked[key] = marked.get(key, False) | mask
        return Regions(size[::-1], marked)

    def has_mask(self, image: Path) -> bool:
        try:
            return bool(self.files_of(image))
        except UnusableMask:
            return False

    def files_of(self, image: Path) -> list[MaskFile]:
        """Return the mask files of an image, or raise `UnusableMask` if it has none or they are ambiguous.

        If images share a name, as `a/1.png` and `b/1.png` do, the folders decide. The mask's folder must be the best
        match for the image's folder, and the reverse must hold too.
        """
        stem = without_suffix(image.name).casefold()
        mask_folders = [
            folder
            for folder in self._mask_folders.get(stem, _FolderIndex()).closest(image.parent)
            if not self._belongs_to_other_images(folder, image)
        ]
        if len(mask_folders) > 1:
            raise UnusableMask(
                f"it has masks in several folders: {some_of(sorted(folder.name for folder in mask_folders))}"
            )
        image_folders = self._image_folders[stem].closest(mask_folders[0]) if mask_folders else []
        if image.parent not in image_folders:
            raise UnusableMask(NO_MASK)
        if len(image_folders) > 1:
            raise UnusableMask("its mask could also belong to another image of the same name")
        files = self._files[mask_folders[0], stem]
        # `a_mask` and `a_mask_1` are parts of one mask, but `a` beside `a_mask` may be a prediction.
        plain = [file for name, file in files if not name]
        if len({_stem(file).casefold().removeprefix(stem).strip("_-. 0123456789") for file in plain}) > 1:
            raise UnusableMask(f"it has masks of several kinds: {some_of(file.name for file in plain)}")
        return files

    def _named_by_file(self, file: Path) -> Iterator[tuple[str, tuple[Path, str]]]:
        """Yield each way to read a file as `a_liver` or `a/liver`: the structure, and the image's folder and name."""
        stem, folder = _stem(file), file.parent.parent if is_sidecar_folder(file.parent.name) else file.parent
        cuts = reversed([match.start() for match in re.finditer(r"[_\-. ]", stem)])
        readings = [*((stem[cut + 1 :], file.parent, stem[:cut]) for cut in cuts), (stem, folder.parent, folder.name)]
        for rest, parent, image in readings if stem.casefold() not in self._image_folders else ():
            name = _AROUND_A_STRUCTURE.sub("", rest)
            if image.casefold() in self._image_folders and not _NO_STRUCTURE.fullmatch(name):
                yield name, (parent, image.casefold())

    def _named_by_folder(self, file: Path) -> Iterator[tuple[str, tuple[Path, str]]]:
        """Yield each way to read a file as `liver/a`: the structure, and the place that remains without its folder."""
        for folder, stem in _plain_places(file):
            parts = folder.parts
            for index in range(len(self.folder.parts), len(parts)) if stem in self._image_folders else ():
                yield parts[index], (Path(*parts[:index], *parts[index + 1 :]), stem)

    def _belongs_to_other_images(self, mask_folder: Path, image: Path) -> bool:
        """Return whether another folder of masks mirrors the image's folder better than `mask_folder` does.

        For example, `masks/train` does not hold the mask of `images/test/1.png` if there is a folder `masks/test`.
        """
        names, image_names = _folder_names(mask_folder), _folder_names(image.parent)
        swapped = {
            (*names[:index], other, *names[index + 1 :])
            for index in range(len(self.folder.parts), len(names))
            if names[index] not in image_names
            for other in image_names
        }
        return bool((swapped - {image_names}) & self._all_mask_folders)


def _may_be_a_mask(file: Path) -> bool:
    return file.suffix.lower() in PICTURE_SUFFIXES or is_volume_file(file)


def _stem(file: Path) -> str:
    return without_suffix(file.name)


def _plain_places(file: Path) -> list[tuple[Path, str]]:
    """Return the folders and the names, in lower case, of the images that a file may be the whole mask of."""
    stem = _stem(file).casefold()
    stems = [stem, MASK_ENDING.sub("", stem)]
    if not is_volume_file(file):
        return [(file.parent, name) for name in dict.fromkeys(stems)]
    if re.fullmatch(_MASK_WORD, stem):
        return [(file.parent.parent, file.parent.name.casefold())]
    return [(file.parent, name) for name in dict.fromkeys([*stems, _ROLE_OF_A_VOLUME.sub("", stem)])]


class _FolderIndex:
    """A set of folders that can be searched for the folder whose path is most like a given path."""

    def __init__(self) -> None:
        self._folders: list[Path] = []
        self._by_name: dict[str, list[int]] = defaultdict(list)

    @property
    def count(self) -> int:
        return len(self._folders)

    def add(self, folder: Path) -> None:
        self._folders.append(folder)

    def closest(self, folder: Path) -> list[Path]:
        """Return the folder whose path shares the most names with `folder`, or several folders if they tie."""
        if len(self._folders) < 2:
            return self._folders
        if not self._by_name:
            for index, known_folder in enumerate(self._folders):
                for name in set(_folder_names(known_folder)):
                    self._by_name[name].append(index)
        names = _folder_names(folder)
        sharing = sorted((self._by_name[name] for name in names if name in self._by_name), key=len)
        candidates = {
            index
            for rank, indices in enumerate(sharing)
            if not rank or len(indices) <= _MOST_FOLDERS_WITH_A_NAME
            for index in indices
        }
        overlaps = {index: _path_overlap(names, _folder_names(self._folders[index])) for index in sorted(candidates)}
        best = max(overlaps.values(), default=None)
        return [self._folders[index] for index, value in overlaps.items() if value == best]


def _folder_names(folder: Path) -> tuple[str, ...]:
    return tuple(part.casefold() for part in folder.parts)


def _path_overlap(first: tuple[str, ...], second: tuple[str, ...]) -> tuple[int, int]:
    """Return how many names two paths share and, to break ties, the length of their common beginning."""
    start = next((index for index, (a, b) in enumerate(zip_longest(first, second)) if a != b), len(first))
    return start + len(set(first[start:]) & set(second[start:])), start
