"""What the network sees of an image: its size, its crops and its flips."""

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
from lookalike.settings import Settings

# --- What the network sees of an image.

Box = tuple[float, float, float, float]
Side = Annotated[int, Field(ge=16, le=2048)]

_CENTRE_CROP = 224 / 256
_MAX_STRETCH = 4 / 3
_MAX_ASPECT = 4


def _accept_short_forms(size: Any) -> Any:
    if isinstance(size, int | str):
        sides = str(size).lower().replace("×", "x").split("x")
        return sides * 2 if len(sides) == 1 else sides
    return size


ImageSize = Annotated[tuple[Side, Side], BeforeValidator(_accept_short_forms)]
"""Height and width."""


class ViewSettings(Settings):
    image_size: ImageSize | None = None
    window: Window | None = None
    evaluation: Literal["whole", "centre-crop"] = "whole"
    min_crop_area: float = Field(0.08, gt=0, le=1)
    horizontal_flip: bool | None = None
    vertical_flip: bool | None = None
    max_turn: float | None = Field(None, ge=0, le=180)
    """In degrees, either way."""
    colour_jitter: float | None = Field(None, ge=0, lt=1)
    """The largest relative change of brightness, contrast and saturation."""

    @property
    def flips(self) -> tuple[bool, bool]:
        """Horizontal and vertical. One that is still open is allowed."""
        return self.horizontal_flip is not False, self.vertical_flip is not False


class Views:
    """Every view is cut from the reduced image, so that a cached image and a freshly read one give the same pixels."""

    def __init__(self, settings: ViewSettings) -> None:
        assert settings.image_size is not None
        self.settings, self.window = settings, settings.window
        self.height, self.width = settings.image_size
        self.reduced_side = math.ceil(max(settings.image_size) / _CENTRE_CROP)

    def scale(self, size: tuple[int, int]) -> float:
        """How far an image can shrink and still serve any view."""
        return min(1, self.reduced_side / min(size), _MAX_ASPECT * self.reduced_side / max(size))

    def reduce(self, image: Image.Image, whole: tuple[int, int] | None = None) -> Image.Image:
        """Shrink, keeping the shape. `whole` is the image's own size, if it was decoded at a smaller one."""
        width, height = whole or image.size
        if (scale := self.scale((width, height))) == 1:
            return image
        return image.resize((max(1, round(width * scale)), max(1, round(height * scale))), Image.Resampling.BICUBIC)

    def evaluation_box(self, width: int, height: int) -> Box:
        """The part of an image that the evaluation view shows: left, top, right, bottom."""
        if self.settings.evaluation == "whole":
            return 0, 0, width, height
        scale = _CENTRE_CROP * min(width / self.width, height / self.height)
        left, top = (width - scale * self.width) / 2, (height - scale * self.height) / 2
        return left, top, width - left, height - top

    def evaluation_view(self, image: Image.Image) -> np.ndarray:
        """uint8 (H, W, 3)."""
        return self._cut(image, self.evaluation_box(*image.size))

    def training_view(self, image: Image.Image, rng: np.random.Generator) -> np.ndarray:
        """A random resized crop with random flips: uint8 (H, W, 3)."""
        left, top, right, bottom = self.training_box(*image.size, rng)
        view = self._cut(image, (min(left, right), min(top, bottom), max(left, right), max(top, bottom)))
        return view[:: 1 if top < bottom else -1, :: 1 if left < right else -1]

    def training_box(self, width: int, height: int, rng: np.random.Generator) -> Box:
        """A flip swaps two sides."""
        left, top, right, bottom = self._random_box(width, height, rng)
        horizontal, vertical = self.settings.flips
        if horizontal and rng.random() < 0.5:
            left, right = right, left
        if vertical and rng.random() < 0.5:
            top, bottom = bottom, top
        return left, top, right, bottom

    def _random_box(self, width: int, height: int, rng: np.random.Generator) -> Box:
        # Crops are shaped like the evaluation box, give or take, so that both views distort alike.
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
    """Height and width, in whole `multiple`s, of about `side`² pixels and the typical shape of (width, height)s."""
    aspect = float(np.clip(np.median([width / height for width, height in shapes]), 0.5, 2))
    height, width = side / math.sqrt(aspect), side * math.sqrt(aspect)
    return round_size((height, width), multiple)


def round_size(size: tuple[float, float], multiple: int) -> tuple[int, int]:
    height, width = (max(2, round(side / multiple)) * multiple for side in size)
    return height, width


# --- Whether images have a right way up, and a left and a right: whether a flipped one would pass for one of them.

_MOST_IMAGES = 1000
# If a flip changes nothing, half of the images have a flipped one as their nearest. Of radiographs upside down, 1%.
_LEAST_SHARE_FLIPPED = 0.3
_STANDARD_ERRORS = 2.5


def suitable_flips(thumbnails: np.ndarray, groups: np.ndarray, rows: np.ndarray | None = None) -> tuple[bool, bool]:
    """Horizontal and vertical, from grey images (N, H, W). A flip suits unless the images clearly speak against it."""
    rows = np.random.default_rng(0).permutation(np.arange(len(thumbnails)) if rows is None else rows)[:_MOST_IMAGES]
    images, own_group = thumbnails[rows].astype(np.float32), groups[rows, None] == groups[rows]
    images -= images.mean(axis=(1, 2), keepdims=True)
    images /= np.linalg.norm(images, axis=(1, 2), keepdims=True) + 1e-6

    def nearest(others: np.ndarray) -> np.ndarray:
        return np.where(own_group, -2, np.tensordot(images, others, ((1, 2), (1, 2)))).max(axis=1).round(4)

    def suits(axis: int) -> bool:
        share = (1 + np.sign(nearest(np.flip(images, axis)) - plain).mean()) / 2
        return bool(share >= min(_LEAST_SHARE_FLIPPED, 0.5 - _STANDARD_ERRORS * 0.5 / len(rows) ** 0.5))

    plain = nearest(images)
    return suits(2), suits(1)


# --- Reading many image files, a batch at a time.

# A CPU is quickest with batches that stay in its caches.
_PIXELS_IN_A_BATCH, _PIXELS_IN_A_GPU_BATCH = 300_000, 6_000_000


def batch_size_for(views: Views, on_gpu: bool = False) -> int:
    """How many images to pass through a network at once, outside a training step."""
    return max(4, (_PIXELS_IN_A_GPU_BATCH if on_gpu else _PIXELS_IN_A_BATCH) // (views.height * views.width))


def read_pictures(views: Views, paths: Sequence[AnyImage], skipped: dict[str, str] | None) -> Iterator[list[Picture]]:
    """An unreadable file is an error, unless `skipped` is there to note it in, and derived objects too."""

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
