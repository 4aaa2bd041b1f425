"""Each image decoded once, reduced, and kept on disk."""

import struct
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from PIL import Image

from lookalike.console import progress_bar
from lookalike.data.dataset import Dataset
from lookalike.data.images import UnreadableImage
from lookalike.data.pictures import in_parallel, read_picture, stamp
from lookalike.data.views import Views
from lookalike.errors import LookalikeError
from lookalike.storage.cache import Cache

T = TypeVar("T")

# Width, height and the file's digest; then the pixels or, if the width is 0, why there are none.
_HEADER = struct.Struct("<II16s")


class ImageCache:
    """The images of a data set by row. Opening it moves unreadable samples to `dataset.skipped`."""

    def __init__(self, dataset: Dataset, views: Views, cache: Cache) -> None:
        self.views = views
        paths = [sample.path for sample in dataset.samples]
        files = [[str(path), *stamp(path)] for path in paths]
        path = cache.path("images", views.reduced_side, views.settings.window, files)
        self._file = cache.fill(path, self._records(paths, cache))
        self._record_of_row: list[int] = []
        readable = []
        for index, sample in enumerate(dataset.samples):
            width, _, digest = _HEADER.unpack(self._file.read(index, _HEADER.size))
            if width:
                self._record_of_row.append(index)
                readable.append(replace(sample, digest=digest.hex()))
            else:
                dataset.skipped[str(sample.path)] = self._file.read(index)[_HEADER.size :].decode()
        dataset.samples = readable
        dataset.check_skipped()
        self.digests = [sample.digest for sample in readable]

    def __getitem__(self, row: int) -> Image.Image:
        record = self._file.read(self._record_of_row[row])
        width, height, _ = _HEADER.unpack_from(record)
        return Image.frombytes("RGB", (width, height), memoryview(record)[_HEADER.size :])

    def _records(self, paths: list[Path], cache: Cache) -> Iterator[bytes]:
        sizes = [len(self._record(path)) for path in spread_sample(paths, 8)]
        needed = len(paths) * sum(sizes) / len(sizes)
        if not cache.make_room(needed):
            raise LookalikeError(
                f"The decoded images need about {needed / 1e9:.1f} GB, more than fits in {cache.folder}. "
                "Free some space, or set --cache-dir or LOOKALIKE_CACHE_GB."
            )
        with progress_bar("Reading images", len(paths)) as advance:
            for record in in_parallel(self._record, paths):
                yield record
                advance(1)

    def _record(self, path: Path) -> bytes:
        try:
            picture = read_picture(path, self.views)
        except UnreadableImage as error:
            return _HEADER.pack(0, 0, b"") + error.reason.encode()
        return _HEADER.pack(*picture.reduced.size, bytes.fromhex(picture.digest)) + picture.reduced.tobytes()


def spread_sample(items: Sequence[T], count: int) -> Sequence[T]:
    return items[:: max(1, len(items) // count)]
