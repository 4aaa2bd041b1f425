"""Finding the masks of images by name, and reading them."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from lookalike.data.image_files import MASK_ENDING, absolute, walk
from lookalike.data.images import IMAGE_SUFFIXES, UnreadableImage, opened, read_file
from lookalike.errors import LookalikeError, some_of

# Resizing and JPEG blur a mask's edge. More grey than this share of the image is not an edge.
_MOST_GREY = 0.1


class UnusableMask(LookalikeError):
    """Its message is a reason, to stand beside the image's name."""


class Masks:
    """Lists a folder, but opens no file until its mask is asked for."""

    def __init__(self, folder: str | Path, images: Sequence[Path]) -> None:
        self.folder = absolute(folder)
        if not self.folder.is_dir():
            raise LookalikeError(f"The folder {folder} does not exist. Check --masks.")
        self._namesakes: dict[str, list[Path]] = defaultdict(list)
        for image in images:
            self._namesakes[image.stem.casefold()].append(image)
        originals = {image.resolve() for image in images}
        self._files: dict[str, dict[Path, list[Path]]] = defaultdict(lambda: defaultdict(list))
        for file in walk(self.folder):
            if file.suffix.lower() in IMAGE_SUFFIXES and file.resolve() not in originals:
                for stem in {file.stem, MASK_ENDING.sub("", file.stem)}:
                    self._files[stem.casefold()][file.parent].append(file)

    def read(self, image: Path, size: tuple[int, int]) -> np.ndarray:
        """All of an image's masks joined: bool (H, W). `size` is the image's own width and height."""
        masks = [(file, read_mask(file)) for file in self.files_of(image)]
        for file, mask in masks:
            if mask.shape[::-1] != size:
                raise UnusableMask(f"{file.name} is {mask.shape[1]}×{mask.shape[0]}, the image {size[0]}×{size[1]}")
        return np.any([mask for _, mask in masks], axis=0)

    def files_of(self, image: Path) -> list[Path]:
        """Where names repeat, as `a/1.png` and `b/1.png`, image and mask must be each other's closest by folder."""
        stem = image.stem.casefold()
        namesakes, folders = self._namesakes[stem], self._files.get(stem, {})
        best = _closest(image.parent, list(folders))
        if len(best) > 1:
            raise UnusableMask(f"masks in several folders: {some_of(sorted(folder.name for folder in best))}")
        owners = _closest(best[0], [other.parent for other in namesakes]) if best else []
        if image.parent not in owners:
            raise UnusableMask("no mask")
        if len(owners) > 1:
            raise UnusableMask("its mask's name also fits another image")
        return folders[best[0]]


def _closest(folder: Path, candidates: list[Path]) -> list[Path]:
    """Those whose paths share the most names with it."""
    names = {part.casefold() for part in folder.parts}
    shared = [len(names & {part.casefold() for part in candidate.parts}) for candidate in candidates]
    most = max(shared, default=0)
    return [candidate for candidate, count in zip(candidates, shared, strict=True) if count == most]


def read_mask(file: Path) -> np.ndarray:
    """bool (H, W), upright. The background is 0, and the object has one other value or colour."""
    try:
        with opened(read_file(file), file) as image:
            values = _values(image)
    except UnreadableImage as error:
        raise UnusableMask(f"{file.name}: {error.reason}") from error
    top = values.max()
    if ((values == 0) | (values == top)).all() and (top in (0, 1) or top >= 128 or not values.all()):
        return values > 0
    if top < 128 or not values.min() <= 0.1 * top or ((values > 0.1 * top) & (values < 0.9 * top)).mean() > _MOST_GREY:
        raise UnusableMask(f"{file.name} is not a mask of two values, such as 0 and 255")
    return values > top / 2


def _values(image: Image.Image) -> np.ndarray:
    if image.mode.startswith(("I", "F")):
        return np.asarray(image)
    pixels = np.asarray(image.convert("RGBA"))
    brightest, opacity = pixels[..., :3].max(axis=2), pixels[..., 3]
    if opacity.min() < opacity.max():
        return opacity
    # A palette may leave every index black.
    return np.asarray(image) if image.mode == "P" and not brightest.any() else brightest
