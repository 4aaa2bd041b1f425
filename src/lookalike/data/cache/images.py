"""Each image decoded once, reduced, and kept on disk; or decoded whenever it is needed, if they do not all fit."""

import copy
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from lookalike.data.cache.cases import CaseCache, CaseImages
from lookalike.data.cache.records import FileRecords, Product, ReadableRecords, read_files, spread
from lookalike.data.cache.thumbnails import thumbnail_records
from lookalike.data.cache.uncached import ChangedMeanwhile, warn_of_no_room
from lookalike.data.cases.stack import Stack, as_stack
from lookalike.data.dataset import Dataset, Sample
from lookalike.data.images.pictures import in_parallel, read_picture
from lookalike.data.images.reader import Decoded, Size
from lookalike.data.views import Views
from lookalike.storage.cache import Cache

_IMAGES_TO_SIZE_UP = 8


class ImageCache(ReadableRecords):
    def __init__(self, paths: list[Path], views: Views, cache: Cache, clips: Sequence[Stack] = ()) -> None:
        self.views, self._reduced = views, (listed := reduced_images(paths, views, cache))
        if not read_images([listed], listed.missing()):
            warn_of_no_room(cache)
            listed = thumbnail_records(paths, views.settings.window, cache)
            read_files([listed], listed.missing(), "Inspecting images")
        super().__init__(listed)
        self.owners, by_path = self.digests, {clip.path: clip for clip in clips}
        self.clips = {row: by_path[paths[at]] for row, at in enumerate(self._indices) if clips and paths[at] in by_path}
        """The multi-frame files, by row. The cache holds one frame of each, so an embedding must come from the file."""

    def __getitem__(self, row: int) -> Image.Image:
        if self.holds(row):
            return Image.frombytes("RGB", *self._reduced.read(self._indices[row]))
        picture = read_picture(self._reduced.paths[self._indices[row]], self.views)
        if picture.digest != self.digests[row]:
            raise ChangedMeanwhile(picture.path)
        return picture.reduced

    def holds(self, row: int) -> bool:
        return not self._reduced.records.lacks(self._indices[row])

    def seen_through(self, views: Views) -> "ImageCache":
        """With views of the same size that augment differently."""
        other = copy.copy(self)
        other.views = views
        return other


def read_several(images: ImageCache | CaseImages, rows: Sequence[int]) -> list[Image.Image]:
    """Threads decode those that the cache does not hold."""
    lacking = [row for row in dict.fromkeys(rows) if not images.holds(row)]
    decoded = dict(zip(lacking, in_parallel(images.__getitem__, lacking), strict=True))
    return [decoded[row] if row in decoded else images[row] for row in rows]


def reduced_images(paths: Sequence[Path], views: Views, cache: Cache) -> FileRecords:
    def make(decoded: Decoded) -> tuple[Size, bytes]:
        reduced = views.reduce(decoded.image, decoded.size)
        return reduced.size, reduced.tobytes()

    return FileRecords(paths, Product("images", views.reduced_side, views.settings.window, views.scale, make), cache)


def read_images(wanted: Sequence[FileRecords], rows: np.ndarray) -> bool:
    """`read_files`, where the last of `wanted` is `reduced_images`. It stops after a few, unless all will fit."""
    images, first = wanted[-1], spread(rows, _IMAGES_TO_SIZE_UP)
    read_files(wanted, first, "Reading images")
    rest, cache = np.setdiff1d(rows, first), images.records.cache
    if count := len(np.intersect1d(rest, images.missing())):
        needed = count * sum(3 * math.prod(images.header(row)[0]) for row in first) / len(first)
        if not cache.make_room(needed):
            return False
    read_files(wanted, rest, "Reading images")
    return True


Images = ImageCache | CaseCache


def images_of(samples: Sequence[Sample], views: Views, cache: Cache) -> Images:
    if are_cases(samples):
        return CaseCache([as_stack(sample.item) for sample in samples], views, cache)
    clips = [as_stack(sample.item) for sample in samples if sample.images]
    return ImageCache([sample.path for sample in samples], views, cache, clips)


def are_cases(samples: Sequence[Sample]) -> bool:
    """Multi-frame files among single images do not turn those images into cases."""
    stacks = [sample for sample in samples if sample.images]
    return bool(stacks) and (len(stacks) == len(samples) or not all(as_stack(one.item).is_clip for one in stacks))


def decode_dataset(dataset: Dataset, views: Views, cache: Cache) -> Images:
    """Its images by row. Unreadable samples move to `dataset.skipped`, and too many are an error."""
    images = images_of(dataset.samples, views, cache)
    images.keep_readable(dataset)
    dataset.check_skipped()
    return images
