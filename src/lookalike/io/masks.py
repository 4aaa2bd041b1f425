"""Finding the true masks of images by name, and reading them."""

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

# --- Reading a mask's file. Whatever could mean two things is refused.

# Resizing and JPEG blur a mask's edge. More grey than this share of the image is not an edge.
_MOST_GREY = 0.1
_JPEG_NOISE = 0.1
_LOSSY_FORMATS = ("JPEG", "WEBP", "AVIF")


class UnusableMask(LookalikeError):
    """Its message is a reason, to stand beside the image's name."""


def read_mask(file: Path) -> np.ndarray:
    """bool (H, W), upright. The background is black or transparent, and the object has one other value."""
    try:
        with opened(file) as stream, reading(file):
            image = open_picture(stream)
            budget.reserve(*image.size)
            if image.has_more_pages if isinstance(image, Raster) else getattr(image, "n_frames", 1) > 1:
                raise UnusableMask(f"{file.name} has several pages")
            lossy = str(image.format).startswith(_LOSSY_FORMATS)
            values = _raster_values(image) if isinstance(image, Raster) else _values(ImageOps.exif_transpose(image))
    except UnreadableImage as error:
        raise UnusableMask(f"{file.name}: {error.reason}") from error
    if values is None or not _has_two_levels(values, lossy):
        raise UnusableMask(f"{file.name} is not a mask of two values, such as 0 and 255")
    return values > values.max() / 2


def _raster_values(raster: Raster) -> np.ndarray | None:
    values = raster.values()
    if raster.white is None and values.shape[2] % 2:
        return values.max(axis=2)
    # Deep values go by the depth that they use, since their high byte alone would lose a 1.
    count = 1 if values.shape[2] < 3 else 3
    parts = (part for part in np.dsplit(values, [count]) if part.size)
    tones = np.dstack([between(part, 0, raster.white or top_of(part)) for part in parts])
    if raster.white and raster.white_is_zero:
        tones[..., :count] = 255 - tones[..., :count]
    return _values(Image.fromarray(tones[..., 0] if tones.shape[2] == 1 else tones))


def _values(image: Image.Image) -> np.ndarray | None:
    if image.mode.startswith(("I", "F", "L")) and not image.has_transparency_data:
        return np.asarray(image)
    pixels = np.asarray(image.convert("RGBA"))
    colours, opacity = pixels[..., :3], pixels[..., 3]
    visible = colours[opacity >= opacity.max() / 2]
    if (visible == visible[0]).all():
        if opacity.min() < opacity.max() / 2 or not opacity.any():
            return opacity
        if image.mode == "P" and not visible.any():  # A palette may leave every index black.
            return np.asarray(image)
    elif colours.max(axis=2)[opacity > 0].min() > 25 and opacity.all():
        return None  # Several colours, and none is the background's.
    return np.where(opacity >= 128, colours.max(axis=2), 0)


def _has_two_levels(values: np.ndarray, lossy: bool) -> bool:
    low, top = values.min(), values.max()
    if not 0 <= low <= top < np.inf:
        return False
    if low == top:
        return top in (0, 1) or top >= 128
    if ((values == 0) | (values == top)).all():
        return True
    if low > 0.1 * top or (top < 128 and values.dtype.kind != "f"):
        return False
    # A blurred edge slopes, and a third class is flat.
    noise = _JPEG_NOISE * top if lossy else 0
    flat = maximum_filter(values, 3) - minimum_filter(values, 3) <= noise
    third_class = (flat & (values > noise) & (values < top - noise)).any()
    return not third_class and ((values > 0.1 * top) & (values < 0.9 * top)).mean() <= _MOST_GREY


# --- Finding the masks of images by name.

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
