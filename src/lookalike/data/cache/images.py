"""Each image decoded once, reduced, and kept on disk."""

import copy
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from lookalike.data.cache.cases import CaseCache
from lookalike.data.cache.records import FileRecords, Product, ReadableRecords, read_files, spread
from lookalike.data.cases.stack import Stack, as_stack
from lookalike.data.dataset import Dataset, Sample
from lookalike.data.images.reader import Decoded, Size
from lookalike.data.views import Views
from lookalike.errors import LookalikeError
from lookalike.storage.cache import Cache

_IMAGES_TO_SIZE_UP = 8


class ImageCache(ReadableRecords):
    def __init__(self, paths: list[Path], views: Views, cache: Cache) -> None:
        self.views, files = views, reduced_images(paths, views, cache)
        read_images([files], files.missing())
        super().__init__(files)
        self.owners = self.digests

    def __getitem__(self, row: int) -> Image.Image:
        return Image.frombytes("RGB", *self.read(row))

    def seen_through(self, views: Views) -> "ImageCache":
        """With views of the same size that augment differently."""
        other = copy.copy(self)
        other.views = views
        return other

    def pixels(self, row: int) -> np.ndarray:
        """uint8 (H, W, 3)."""
        (width, height), content = self.read(row)
        return np.frombuffer(content, np.uint8).reshape(height, width, 3)


def reduced_images(paths: Sequence[Path], views: Views, cache: Cache) -> FileRecords:
    def make(decoded: Decoded) -> tuple[Size, bytes]:
        reduced = views.reduce(decoded.image, decoded.size)
        return reduced.size, reduced.tobytes()

    return FileRecords(paths, Product("images", views.reduced_side, views.settings.window, views.scale, make), cache)


def read_images(wanted: Sequence[FileRecords], rows: np.ndarray) -> None:
    """`read_files`, where the last of `wanted` is `reduced_images`. A few go first, to show whether all will fit."""
    images, first = wanted[-1], spread(rows, _IMAGES_TO_SIZE_UP)
    read_files(wanted, first, "Reading images")
    rest, cache = np.setdiff1d(rows, first), images.records.cache
    if count := len(np.intersect1d(rest, images.missing())):
        needed = count * sum(3 * math.prod(images.header(row)[0]) for row in first) / len(first)
        if not cache.make_room(needed):
            raise LookalikeError(
                f"The decoded images need about {needed / 1e6:,.0f} MB, more than fits in {cache.folder}. "
                "Free some space, or set --cache-dir or LOOKALIKE_CACHE_GB."
            )
    read_files(wanted, rest, "Reading images")


Images = ImageCache | CaseCache


def images_of(samples: Sequence[Sample], views: Views, cache: Cache) -> Images:
    items = [sample.item for sample in samples]
    if not any(isinstance(item, Stack) for item in items):
        return ImageCache([sample.path for sample in samples], views, cache)
    return CaseCache(list(map(as_stack, items)), views, cache)


def decode_dataset(dataset: Dataset, views: Views, cache: Cache) -> Images:
    """Its images by row. Unreadable samples move to `dataset.skipped`, and too many are an error."""
    images = images_of(dataset.samples, views, cache)
    images.keep_readable(dataset)
    dataset.check_skipped()
    return images
