"""Cached records of what was made from each image file, such as its thumbnail."""

import struct
import uuid
from array import array
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from lookalike.console import progress_bar, warn
from lookalike.errors import LookalikeError
from lookalike.io.faults import budget
from lookalike.io.pictures import digest_of, in_parallel, stamp
from lookalike.io.raster import Window
from lookalike.io.reader import READER_VERSION, Decoded, Size, UnreadableImage, decode
from lookalike.storage.cache import Cache, key_of, source_of
from lookalike.storage.records import Records

# --- A cached record for each file of a data set: what was made of it, or why it cannot be read.

# Width, height and the file's digest; then the content or, if the width is 0, why there is none.
_HEADER = struct.Struct("<II16s")
_IMAGES_IN_A_FILE = 1024


@dataclass(frozen=True)
class Product:
    """Something that is made of a decoded image."""

    kind: str
    side: int
    window: Window | None
    """Besides the file, it depends on these two only."""
    scale: Callable[[Size], float]
    """As for `decode`."""
    make: Callable[[Decoded], tuple[Size, bytes]]


class FileRecords:
    """One product of each of `paths`, by row."""

    def __init__(self, paths: Sequence[Path], product: Product, cache: Cache) -> None:
        self.paths, self.product = paths, product
        # A file that gives no stamp could change unnoticed, so its key is never used again.
        keys = (key_of(str(path), stamp(path) or uuid.uuid4()) for path in paths)
        self.records = Records(cache, product.kind, [READER_VERSION, product.side, product.window], keys)
        self.faults: dict[Path, str] = {}
        """Why the system would not give a file. That may pass, so it is not kept in the cache."""

    def missing(self) -> np.ndarray:
        return np.array([row for row in self.records.missing() if self.paths[row] not in self.faults], int)

    def header(self, row: int) -> tuple[Size, str]:
        """The size and the digest, which is empty if the file is unreadable or not yet read."""
        if self.records.lacks(row):
            return (0, 0), ""
        width, height, digest = _HEADER.unpack(self.records.read(row, _HEADER.size))
        return (width, height), digest.hex() if width else ""

    def read(self, row: int) -> tuple[Size, memoryview]:
        record = self.records.read(row)
        return _HEADER.unpack_from(record)[:2], memoryview(record)[_HEADER.size :]


class ReadableRecords:
    """Those of the readable files, in rows of their own. None may be missing."""

    def __init__(self, files: FileRecords) -> None:
        self.digests: list[str] = []
        self.unreadable: dict[str, str] = {}
        """Path → reason."""
        self._files, self._indices = files, array("q")
        for index, path in enumerate(files.paths):
            if digest := files.header(index)[1]:
                self._indices.append(index)
                self.digests.append(digest)
            else:
                self.unreadable[str(path)] = files.faults.get(path) or str(files.read(index)[1], "utf-8")

    def read(self, row: int) -> tuple[Size, memoryview]:
        return self._files.read(self._indices[row])


def read_files(wanted: Sequence[FileRecords], rows: np.ndarray, title: str) -> None:
    """Make each record that is missing for these rows. All of `wanted` have the same paths and window."""
    if len(rows):
        with progress_bar(title, len(rows)) as advance:
            for start in range(0, len(rows), _IMAGES_IN_A_FILE):
                _write_files(wanted, rows[start : start + _IMAGES_IN_A_FILE], advance)
        wanted[0].records.cache.make_room(0)


def spread(rows: np.ndarray, count: int) -> np.ndarray:
    """Up to `count` of them, from all over the list."""
    return rows[:: max(1, -(-len(rows) // count))]


def _write_files(wanted: Sequence[FileRecords], rows: np.ndarray, advance: Callable[[float], None]) -> None:
    with ExitStack() as stack:
        adders = {one: stack.enter_context(one.records.adding(rows)) for one in wanted}
        # Backwards, so that a path which is listed twice has its first row.
        row_of = {wanted[0].paths[row]: row for row in rows[::-1].tolist()}
        lacking = {path: [one for one in wanted if one.records.lacks(row)] for path, row in row_of.items()}
        paths = [path for path in reversed(row_of) if lacking[path]]
        results = in_parallel(lambda path: _records_of(path, [one.product for one in lacking[path]]), paths)
        for path, result in zip(paths, results, strict=True):
            for index, one in enumerate(lacking[path]):
                if isinstance(result, str):
                    one.faults[path] = result
                elif record := result[1][index]:
                    adders[one](row_of[path], record, result[0], source_of(path))
            advance(1)


def _records_of(path: Path, products: Sequence[Product]) -> tuple[str, list[bytes]] | str:
    """The digest and a record for each product, or the system's reason for not giving the file."""
    try:
        digest, made = _decode_for(path, products)
    except UnreadableImage as error:
        if getattr(error.__cause__, "errno", None):
            return error.reason
        return "", [_HEADER.pack(0, 0, b"") + error.reason.encode()] * len(products)
    # No run knows a file that was passed over, so its pixels could not be removed with its patient. They are not kept.
    is_passed_over = not all(width for (width, _), _ in made)
    return digest, [
        b"" if is_passed_over and size[0] else _HEADER.pack(*size, bytes.fromhex(digest)) + content
        for size, content in made
    ]


def _decode_for(path: Path, products: Sequence[Product]) -> tuple[str, list[tuple[Size, bytes]]]:
    """Once, unless the products need a JPEG at different ones of its four scales: each must get its own pixels."""
    made, left = {}, list(products)
    while left:
        with budget.decoding():
            decoded = decode(path, path, left[0].window, lambda size: min(one.scale(size) for one in left))
            least = min(one.scale(decoded.size) for one in left)
            for one in left:
                if one.scale(decoded.size) == least or decoded.serves(one.scale):
                    made[one] = one.make(decoded)
            del decoded  # The whole image goes before the next large one may come.
        left[:] = [one for one in left if one not in made]
    return digest_of(path), [made[one] for one in products]


# --- What is said of images that do not fit in the cache.


class ChangedMeanwhile(LookalikeError):
    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} has changed since this command first read it. Restore it, or start anew.")


def warn_of_no_room(cache: Cache) -> None:
    warn(
        f"The images do not fit in {cache.folder}, so they are decoded whenever they are needed, which is slower. "
        "To keep them, set --cache-dir or LOOKALIKE_CACHE_GB."
    )


# --- Each file's size, format and thumbnail. They do not depend on a model's image size.

SIDE, COLOUR_SIDE, FINE_SIDE = 32, 4, 128
"""The sides of the grey thumbnail, the colour thumbnail, and the larger thumbnail that confirms a duplicate."""
_DECODED_SIDE = 4 * SIDE

FineThumbnails = Callable[[int], Sequence[Image.Image]]
"""Gives a row's larger grey thumbnails: one for an image, and several for a case."""


@dataclass(frozen=True)
class Thumbnails:
    grey: np.ndarray
    """uint8 (N, SIDE, SIDE)."""
    colours: np.ndarray
    """uint8 (N, COLOUR_SIDE, COLOUR_SIDE, 3)."""
    read_fine: Callable[[list[int]], FineThumbnails]
    """Prepares the larger thumbnails of some rows. Few images need them, so they are made on demand."""
    further: tuple[np.ndarray, ...] = ()
    """For cases, more of their images like `grey`, since two patients are often alike in one."""


def thumbnail_records(paths: Sequence[Path], window: Window | None, cache: Cache) -> FileRecords:
    """A record's content is the thumbnail, then the format's name."""
    return FileRecords(paths, Product("survey", SIDE, window, lambda size: _DECODED_SIDE / min(size), _describe), cache)


def thumbnail_of(image: Image.Image) -> bytes:
    small = image.resize((SIDE, SIDE), Image.Resampling.BICUBIC)
    return small.convert("L").tobytes() + small.reduce(SIDE // COLOUR_SIDE).tobytes()


def fine_thumbnail_records(paths: Sequence[Path], window: Window | None, cache: Cache) -> FileRecords:
    """A record's content is the grey pixels of `fine_thumbnail_of`."""

    def make(decoded: Decoded) -> tuple[Size, bytes]:
        thumbnail = fine_thumbnail_of(decoded.image)
        return thumbnail.size, thumbnail.tobytes()

    return FileRecords(paths, Product("survey", FINE_SIDE, window, lambda size: FINE_SIDE / min(size), make), cache)


def fine_thumbnail_of(image: Image.Image) -> Image.Image:
    """A small image is not enlarged, since its size says how much detail can be compared."""
    size = min(image.width, FINE_SIDE), min(image.height, FINE_SIDE)
    return image.convert("L").resize(size, Image.Resampling.BICUBIC)


def _describe(decoded: Decoded) -> tuple[Size, bytes]:
    if decoded.derived:
        return (0, 0), decoded.derived.encode()
    return decoded.size, thumbnail_of(decoded.image) + decoded.format.encode()
