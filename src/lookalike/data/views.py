"""Preparing images for the network: their size, crops and flips, and reading them in batches.

A view is the part of an image that the network sees, resized to the network's input size.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Annotated, Any, Literal

import numpy as np
from PIL import Image
from pydantic import BeforeValidator, Field

from lookalike.io.pictures import Picture, in_parallel, read_picture
from lookalike.io.raster import Window
from lookalike.io.reader import AnyImage, UnreadableImage
from lookalike.io.slides import AS_SCANNED
from lookalike.settings import Settings

Box = tuple[float, float, float, float]
Side = Annotated[int, Field(ge=16, le=2048)]

_CENTRE_CROP = 224 / 256
_MAX_STRETCH = 4 / 3
_MAX_ASPECT = 4
_MOST_IMAGES_FOR_FLIPS = 1000
# If orientation does not matter, half of the images have a flipped image as their nearest neighbour.
# For radiographs that are flipped upside down, the share is 1%.
_LEAST_SHARE_FLIPPED = 0.3
_STANDARD_ERRORS = 2.5
# A CPU is quickest with batches that stay in its caches.
_PIXELS_IN_A_BATCH, _PIXELS_IN_A_GPU_BATCH = 300_000, 6_000_000


def _accept_short_forms(size: Any) -> Any:
    if isinstance(size, int | str):
        sides = str(size).lower().replace("×", "x").split("x")
        return sides * 2 if len(sides) == 1 else sides
    return size


ImageSize = Annotated[tuple[Side, Side], BeforeValidator(_accept_short_forms)]
"""The height and width of the network's input, in pixels. It may be given as one number, or as `224x320`."""


class ViewSettings(Settings):
    """The size of the network's input, and how images are cropped, flipped and tinted for training."""

    image_size: ImageSize | None = None
    window: Window | None = None
    evaluation: Literal["whole", "centre-crop"] = "whole"
    min_crop_area: float = Field(0.08, gt=0, le=1)
    horizontal_flip: bool | None = None
    vertical_flip: bool | None = None
    max_turn: float | None = Field(None, ge=0, le=180)
    """The largest random rotation of a training image, in degrees clockwise or anticlockwise."""
    colour_jitter: float | None = Field(None, ge=0, lt=1)
    """The largest random change of a training image's brightness, contrast and saturation, as a fraction."""
    sections: int | None = Field(None, ge=0, le=256)
    """How many sections of a thick volume are seen in each of the two planes across its slices. It may be 0."""
    sequences: tuple[str, ...] | None = Field(None, max_length=8)
    """The names of the sequences of a study that the model tells apart, such as `flair` and `t1`."""
    slide_profiles: bool = True
    """Whether a slide's colour profile is applied to its tiles. Models from before release 0.3 have False."""

    @property
    def of_volumes(self) -> tuple[int | str, ...]:
        """The settings that change the images of a volume, as part of a key. It is empty if they change nothing."""
        return (self.sections or 0, *(self.sequences or ())) if self.sections or self.sequences else ()

    @property
    def flips(self) -> tuple[bool, bool]:
        """Whether horizontal and vertical flips are allowed, in that order. An undecided flip counts as allowed."""
        return self.horizontal_flip is not False, self.vertical_flip is not False


class Views:
    """Cuts the network's input from an image: random crops for training, and one fixed view for evaluation.

    Every view is cut from the image after `reduce`, so that a cached image and a freshly read one give the same pixels.
    """

    def __init__(self, settings: ViewSettings) -> None:
        assert settings.image_size is not None
        self.settings, self.window = settings, settings.window
        self.height, self.width = settings.image_size
        self.reduced_side = math.ceil(max(settings.image_size) / _CENTRE_CROP)

    def scale(self, size: tuple[int, int]) -> float:
        """Return the smallest factor, at most 1, by which an image of this size can be scaled and still serve the
        views.
        """
        return min(1, self.reduced_side / min(size), _MAX_ASPECT * self.reduced_side / max(size))

    def reduce(self, image: Image.Image, whole: tuple[int, int] | None = None) -> Image.Image:
        """Shrink an image to the size that the views need, keeping its aspect ratio.

        `whole` is the original width and height, if the image was decoded at a smaller size.
        """
        image = image if self.settings.slide_profiles else image.info.get(AS_SCANNED, image)
        width, height = whole or image.size
        if (scale := self.scale((width, height))) == 1:
            return image
        return image.resize((max(1, round(width * scale)), max(1, round(height * scale))), Image.Resampling.BICUBIC)

    def evaluation_box(self, width: int, height: int) -> Box:
        """Return the part of an image that the evaluation view shows, as left, top, right and bottom in pixels."""
        if self.settings.evaluation == "whole":
            return 0, 0, width, height
        scale = _CENTRE_CROP * min(width / self.width, height / self.height)
        left, top = (width - scale * self.width) / 2, (height - scale * self.height) / 2
        return left, top, width - left, height - top

    def evaluation_view(self, image: Image.Image) -> np.ndarray:
        """Return the fixed view of an image that is used outside training, as a uint8 array (H, W, 3)."""
        return self._cut(image, self.evaluation_box(*image.size))

    def training_view(self, image: Image.Image, rng: np.random.Generator) -> np.ndarray:
        """Return a random resized crop of the image with random flips, as a uint8 array (H, W, 3)."""
        left, top, right, bottom = self.training_box(*image.size, rng)
        view = self._cut(image, (min(left, right), min(top, bottom), max(left, right), max(top, bottom)))
        return view[:: 1 if top < bottom else -1, :: 1 if left < right else -1]

    def training_box(self, width: int, height: int, rng: np.random.Generator) -> Box:
        """Return a random crop as left, top, right and bottom. A flip is expressed by swapping two opposite sides."""
        left, top, right, bottom = self._random_box(width, height, rng)
        horizontal, vertical = self.settings.flips
        if horizontal and rng.random() < 0.5:
            left, right = right, left
        if vertical and rng.random() < 0.5:
            top, bottom = bottom, top
        return left, top, right, bottom

    def _random_box(self, width: int, height: int, rng: np.random.Generator) -> Box:
        # Crops have about the shape of the evaluation box, so that resizing distorts both kinds of view alike.
        left, top, right, bottom = shown = self.evaluation_box(width, height)
        for _ in range(10):
            area = width * height * rng.uniform(self.settings.min_crop_area, 1)
            aspect = (right - left) / (bottom - top) * _MAX_STRETCH ** rng.uniform(-1, 1)
            w, h = math.sqrt(area * aspect), math.sqrt(area / aspect)
            if w <= width and h <= height:
                x, y = rng.uniform(0, width - w), rng.uniform(0, height - h)
                return x, y, min(x + w, width), min(y + h, height)
        return shown

    def _cut(self, image: Image.Image, box: Box) -> np.ndarray:
        return np.asarray(image.resize((self.width, self.height), Image.Resampling.BICUBIC, box))


def fitting_size(shapes: Sequence[tuple[int, int]], side: float, multiple: int) -> tuple[int, int]:
    """Return an input height and width with about `side`² pixels and the median aspect ratio of the images.

    `shapes` holds each image's width and height. Both sides of the result are multiples of `multiple`.
    """
    aspect = float(np.clip(np.median([width / height for width, height in shapes]), 0.5, 2))
    height, width = side / math.sqrt(aspect), side * math.sqrt(aspect)
    return round_size((height, width), multiple)


def round_size(size: tuple[float, float], multiple: int) -> tuple[int, int]:
    height, width = (max(2, round(side / multiple)) * multiple for side in size)
    return height, width


def suitable_flips(thumbnails: np.ndarray, groups: np.ndarray, rows: np.ndarray | None = None) -> tuple[bool, bool]:
    """Return whether horizontal and vertical flips suit these images, judged from grey thumbnails (N, H, W).

    A flip suits if a flipped image would pass for an original. It is ruled out only if the images are clearly nearer to
    unflipped images of other groups than to flipped ones.
    """
    rows = np.random.default_rng(0).permutation(np.arange(len(thumbnails)) if rows is None else rows)[
        :_MOST_IMAGES_FOR_FLIPS
    ]
    images, same_group = thumbnails[rows].astype(np.float32), groups[rows, None] == groups[rows]
    images -= images.mean(axis=(1, 2), keepdims=True)
    images /= np.linalg.norm(images, axis=(1, 2), keepdims=True) + 1e-6

    def nearest(others: np.ndarray) -> np.ndarray:
        return np.where(same_group, -2, np.tensordot(images, others, ((1, 2), (1, 2)))).max(axis=1).round(4)

    def suits(axis: int) -> bool:
        share = (1 + np.sign(nearest(np.flip(images, axis)) - unflipped).mean()) / 2
        return bool(share >= min(_LEAST_SHARE_FLIPPED, 0.5 - _STANDARD_ERRORS * 0.5 / len(rows) ** 0.5))

    unflipped = nearest(images)
    return suits(2), suits(1)


def batch_size_for(views: Views, on_gpu: bool = False) -> int:
    """Return how many images to pass through a network at once, outside a training step."""
    return max(4, (_PIXELS_IN_A_GPU_BATCH if on_gpu else _PIXELS_IN_A_BATCH) // (views.height * views.width))


def read_pictures(views: Views, paths: Sequence[AnyImage], skipped: dict[str, str] | None) -> Iterator[list[Picture]]:
    """Read the images in parallel, and yield them in batches.

    If `skipped` is None, an unreadable file raises. Otherwise it is recorded there and left out, and so is a derived
    DICOM object such as a segmentation.
    """

    def read(path: AnyImage) -> Picture | UnreadableImage:
        try:
            picture = read_picture(path, views)
        except UnreadableImage as error:
            return error
        return UnreadableImage(picture.path, picture.derived) if picture.derived and skipped is not None else picture

    def readable() -> Iterator[Picture]:
        for path, result in zip(paths, in_parallel(read, paths), strict=True):
            if isinstance(result, Picture):
                yield result
            elif skipped is None:
                raise result
            else:
                skipped[str(path)] = result.reason

    pictures = readable()
    while batch := list(islice(pictures, batch_size_for(views))):
        yield batch
