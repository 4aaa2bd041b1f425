"""Each image decoded once, reduced, and kept on disk."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from lookalike.data.cache.records import FileRecords, record_of, records_of, stamps_of
from lookalike.data.dataset import Dataset
from lookalike.data.images.pictures import read_picture
from lookalike.data.images.reader import Size
from lookalike.data.views import Views
from lookalike.errors import LookalikeError
from lookalike.storage.cache import Cache

_IMAGES_TO_SIZE_UP = 8


class ImageCache(FileRecords):
    def __init__(self, paths: list[Path], views: Views, cache: Cache) -> None:
        self.views = views
        path = cache.path("images", views.reduced_side, views.settings.window, stamps_of(paths))
        super().__init__(paths, cache.fill(path, self._records(paths, cache)))

    def __getitem__(self, row: int) -> Image.Image:
        return Image.frombytes("RGB", *self.read(row))

    def pixels(self, row: int) -> np.ndarray:
        """uint8 (H, W, 3)."""
        (width, height), content = self.read(row)
        return np.frombuffer(content, np.uint8).reshape(height, width, 3)

    def _records(self, paths: list[Path], cache: Cache) -> Iterator[bytes]:
        sizes = [len(record_of(path, self._describe)) for path in paths[:: max(1, len(paths) // _IMAGES_TO_SIZE_UP)]]
        needed = len(paths) * sum(sizes) / len(sizes)
        if not cache.make_room(needed):
            raise LookalikeError(
                f"The decoded images need about {needed / 1e9:.1f} GB, more than fits in {cache.folder}. "
                "Free some space, or set --cache-dir or LOOKALIKE_CACHE_GB."
            )
        yield from records_of(paths, self._describe, "Reading images")

    def _describe(self, path: Path) -> tuple[Size, str, bytes]:
        picture = read_picture(path, self.views)
        return picture.reduced.size, picture.digest, picture.reduced.tobytes()


def decode_dataset(dataset: Dataset, views: Views, cache: Cache) -> ImageCache:
    """Its images by row. Unreadable samples move to `dataset.skipped`, and too many are an error."""
    images = ImageCache([sample.path for sample in dataset.samples], views, cache)
    images.keep_readable(dataset)
    dataset.check_skipped()
    return images
