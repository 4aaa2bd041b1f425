"""Finding the ground-truth mask files of images by their names, and reading them. Ambiguous masks are refused."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from scipy.ndimage import maximum_filter, minimum_filter

from lookalike.errors import LookalikeError, some_of
from lookalike.io.faults import budget
from lookalike.io.files import MASK_ENDING, absolute, walk, without_suffix
from lookalike.io.formats import open_picture
from lookalike.io.raster import Raster, between, top_of
from lookalike.io.reader import PICTURE_SUFFIXES, UnreadableImage, opened, reading

# Resizing and JPEG blur a mask's edge into grey. If more than this share of the image is grey, it is not just an edge.
_MOST_GREY_SHARE = 0.1
_JPEG_NOISE = 0.1
_LOSSY_FORMATS = ("JPEG", "WEBP", "AVIF")

_MOST_FOLDERS_WITH_A_NAME = 100
"""A name that occurs in the paths of more folders than this is too common to help in finding a mask's folder."""


class UnusableMask(LookalikeError):
    """An image's mask is missing, ambiguous or unreadable. The message is a short reason to print after the image's
    name."""


def read_mask(file: Path) -> np.ndarray:
    """Return the mask in a file as an upright boolean array of shape (H, W).

    The background must be black or transparent, and the object must have one other value.
    """
    try:
        with opened(file) as stream, reading(file):
            image = open_picture(stream)
            budget.reserve(*image.size)
            if image.has_more_pages if isinstance(image, Raster) else getattr(image, "n_frames", 1) > 1:
                raise UnusableMask(f"{file.name} has several pages")
            lossy = str(image.format).startswith(_LOSSY_FORMATS)
            values = (
                _raster_values(image) if isinstance(image, Raster) else _pillow_values(ImageOps.exif_transpose(image))
            )
    except UnreadableImage as error:
        raise UnusableMask(f"{file.name}: {error.reason}") from error
    if values is None or not _has_two_levels(values, lossy):
        raise UnusableMask(f"{file.name} is not a mask of two values, such as 0 and 255")
    return values > values.max() / 2


def _raster_values(raster: Raster) -> np.ndarray | None:
    """Return one value for each pixel of a mask that Pillow did not decode, or None if it has no background colour."""
    values = raster.values()
    if raster.white is None and values.shape[2] % 2:
        return values.max(axis=2)
    # Values of more than 8 bits are scaled by the depth that they use. Keeping only the high byte would turn a 1 into
    # 0.
    colour_count = 1 if values.shape[2] < 3 else 3
    parts = (part for part in np.dsplit(values, [colour_count]) if part.size)
    grey_levels = np.dstack([between(part, 0, raster.white or top_of(part)) for part in parts])
    if raster.white and raster.white_is_zero:
        grey_levels[..., :colour_count] = 255 - grey_levels[..., :colour_count]
    return _pillow_values(Image.fromarray(grey_levels[..., 0] if grey_levels.shape[2] == 1 else grey_levels))


def _pillow_values(image: Image.Image) -> np.ndarray | None:
    """Return one value for each pixel of a mask, from its colours or its opacity, or None if it has no background
    colour."""
    if image.mode.startswith(("I", "F", "L")) and not image.has_transparency_data:
        return np.asarray(image)
    pixels = np.asarray(image.convert("RGBA"))
    colours, opacity = pixels[..., :3], pixels[..., 3]
    visible = colours[opacity >= opacity.max() / 2]
    if (visible == visible[0]).all():
        if opacity.min() < opacity.max() / 2 or not opacity.any():
            return opacity
        if image.mode == "P" and not visible.any():  # A palette may map every index to black.
            return np.asarray(image)
    elif colours.max(axis=2)[opacity > 0].min() > 25 and opacity.all():
        return None  # The image has several colours, and no black or transparent background.
    return np.where(opacity >= 128, colours.max(axis=2), 0)


def _has_two_levels(values: np.ndarray, lossy: bool) -> bool:
    """Return whether the values form a binary mask, allowing for blurred edges and for compression noise if `lossy`."""
    low, top = values.min(), values.max()
    if not 0 <= low <= top < np.inf:
        return False
    if low == top:
        return top in (0, 1) or top >= 128
    if ((values == 0) | (values == top)).all():
        return True
    if low > 0.1 * top or (top < 128 and values.dtype.kind != "f"):
        return False
    # Grey values at a blurred edge form a gradient. A flat grey area is a third class.
    noise = _JPEG_NOISE * top if lossy else 0
    flat = maximum_filter(values, 3) - minimum_filter(values, 3) <= noise
    third_class = (flat & (values > noise) & (values < top - noise)).any()
    return not third_class and ((values > 0.1 * top) & (values < 0.9 * top)).mean() <= _MOST_GREY_SHARE


class Masks:
    """The mask files in a folder, matched to images by name. A mask file is opened only when it is read."""

    def __init__(self, folder: str | Path, images: Sequence[Path]) -> None:
        self.folder = absolute(folder)
        if not self.folder.is_dir():
            raise LookalikeError(f"The folder {folder} does not exist. Check --masks.")
        self._image_folders: dict[str, _FolderIndex] = defaultdict(_FolderIndex)
        self._mask_folders: dict[str, _FolderIndex] = defaultdict(_FolderIndex)
        self._files: dict[tuple[Path, str], list[Path]] = defaultdict(list)
        for image in images:
            self._image_folders[without_suffix(image.name).casefold()].add(image.parent)
        originals = {image.resolve() for image in images}
        for file in walk(self.folder):
            if file.suffix.lower() in PICTURE_SUFFIXES and file.resolve() not in originals:
                for stem in {file.stem.casefold(), MASK_ENDING.sub("", file.stem).casefold()}:
                    if stem in self._image_folders and (file.parent, stem) not in self._files:
                        self._mask_folders[stem].add(file.parent)
                    self._files[file.parent, stem].append(file)
        self._all_mask_folders = {_folder_names(parent) for parent in {parent for parent, _ in self._files}}

    def read(self, image: Path, size: tuple[int, int]) -> np.ndarray:
        """Return the union of an image's masks as a boolean array (H, W). `size` is the image's width and height."""
        masks = [(file, read_mask(file)) for file in self.files_of(image)]
        for file, mask in masks:
            if mask.shape[::-1] != size:
                raise UnusableMask(f"{file.name} is {mask.shape[1]}×{mask.shape[0]}, the image {size[0]}×{size[1]}")
        return np.any([mask for _, mask in masks], axis=0)

    def files_of(self, image: Path) -> list[Path]:
        """Return the mask files of an image, or raise `UnusableMask` if it has none or they are ambiguous.

        If images share a name, as `a/1.png` and `b/1.png` do, the folders decide. The mask's folder must be the best
        match for the image's folder, and the reverse must hold too.
        """
        stem = without_suffix(image.name).casefold()
        mask_folders = [
            folder
            for folder in self._mask_folders[stem].closest(image.parent)
            if not self._belongs_to_other_images(folder, image)
        ]
        if len(mask_folders) > 1:
            raise UnusableMask(
                f"it has masks in several folders: {some_of(sorted(folder.name for folder in mask_folders))}"
            )
        image_folders = self._image_folders[stem].closest(mask_folders[0]) if mask_folders else []
        if image.parent not in image_folders:
            raise UnusableMask("no mask")
        if len(image_folders) > 1:
            raise UnusableMask("its mask could also belong to another image of the same name")
        files = self._files[mask_folders[0], stem]
        # `a_mask` and `a_mask_1` are parts of one mask, but `a` beside `a_mask` may be a prediction.
        if len({file.stem.casefold().removeprefix(stem).strip("_-. 0123456789") for file in files}) > 1:
            raise UnusableMask(f"it has masks of several kinds: {some_of(file.name for file in files)}")
        return files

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


class _FolderIndex:
    """A set of folders that can be searched for the folder whose path is most like a given path."""

    def __init__(self) -> None:
        self._folders: list[Path] = []
        self._by_name: dict[str, list[int]] = defaultdict(list)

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


def at_size(values: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """Resize one map or mask bilinearly to this height and width, and return it as float32."""
    picture = Image.fromarray(values.astype(np.float32))
    return np.asarray(picture.resize((size[1], size[0]), Image.Resampling.BILINEAR))
