"""Cached records of what was computed from each image file, such as its thumbnail, or of why it is unreadable."""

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

# A record starts with a width, a height and the file's digest. The content follows. If the width is 0, the file is
# unreadable, and the content is the reason.
_HEADER = struct.Struct("<II16s")
_IMAGES_IN_A_FILE = 1024

SIDE, COLOUR_SIDE, FINE_SIDE = 32, 4, 128
"""The sides of the grey thumbnail, the colour thumbnail, and the larger thumbnail that confirms a duplicate."""
_DECODED_SIDE = 4 * SIDE

FineThumbnails = Callable[[int], Sequence[Image.Image]]
"""A function from a case's row to its larger grey thumbnails: one for a single image, and three for a case of many."""


@dataclass(frozen=True)
class Product:
    """Describes something to compute from each decoded image and cache, such as a thumbnail or a reduced image."""

    kind: str
    """The name of the section of the cache in which the records are stored."""
    side: int
    window: Window | None
    """The grey window for decoding. A record may depend only on the file, `side`, `window` and `slide_profiles`."""
    scale: Callable[[Size], float]
    """A function from an image's size to the factor by which it will be shrunk, so that a JPEG can be decoded smaller.
    """
    make: Callable[[Decoded], tuple[Size, bytes]]
    """A function that computes a record's size and content from the decoded image."""
    slide_profiles: bool = True
    """Whether `make` uses a tile's pixels with its slide's colour profile applied."""


class FileRecords:
    """The cached records of one `Product` for a list of image files. A row is an index into `paths`."""

    def __init__(self, paths: Sequence[Path], product: Product, cache: Cache) -> None:
        self.paths, self.product = paths, product
        # A file without time stamps could change unnoticed, so it gets a random key that never matches again.
        keys = (key_of(str(path), stamp(path) or uuid.uuid4()) for path in paths)
        settings = [READER_VERSION, product.side, product.window, product.slide_profiles]
        self.records = Records(cache, product.kind, settings, keys)
        self.faults: dict[Path, str] = {}
        """The system's error for each file that could not be opened. It may be temporary, so it is not cached."""

    def missing(self) -> np.ndarray:
        """Return the rows that have no record yet, leaving out the files that could not be opened."""
        return np.array([row for row in self.records.missing() if self.paths[row] not in self.faults], int)

    def header(self, row: int) -> tuple[Size, str]:
        """Return the size in a row's record, and its file's digest. The digest is empty for an unreadable or unread
        file."""
        if self.records.lacks(row):
            return (0, 0), ""
        width, height, digest = _HEADER.unpack(self.records.read(row, _HEADER.size))
        return (width, height), digest.hex() if width else ""

    def read(self, row: int) -> tuple[Size, memoryview]:
        record = self.records.read(row)
        return _HEADER.unpack_from(record)[:2], memoryview(record)[_HEADER.size :]


class ReadableRecords:
    """The records of the readable files, with their rows renumbered from 0. All files must have been read first."""

    def __init__(self, files: FileRecords) -> None:
        self.digests: list[str] = []
        self.unreadable: dict[str, str] = {}
        """The reason why each unreadable file could not be read, by its path."""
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
    """Decode the files in these rows, and store any of their records that are missing.

    All of `wanted` must have the same paths and window. `title` labels the progress bar.
    """
    if len(rows):
        with progress_bar(title, len(rows)) as advance:
            for start in range(0, len(rows), _IMAGES_IN_A_FILE):
                _write_files(wanted, rows[start : start + _IMAGES_IN_A_FILE], advance)
        wanted[0].records.cache.make_room(0)


def evenly_spaced(rows: np.ndarray, count: int) -> np.ndarray:
    """Return up to `count` of the rows, taken at even steps through the list."""
    return rows[:: max(1, -(-len(rows) // count))]


def _write_files(wanted: Sequence[FileRecords], rows: np.ndarray, advance: Callable[[float], None]) -> None:
    with ExitStack() as stack:
        adders = {files: stack.enter_context(files.records.adding(rows)) for files in wanted}
        # Go backwards, so that a path which is listed twice maps to its first row.
        row_of = {wanted[0].paths[row]: row for row in rows[::-1].tolist()}
        lacking = {path: [files for files in wanted if files.records.lacks(row)] for path, row in row_of.items()}
        paths = [path for path in reversed(row_of) if lacking[path]]
        results = in_parallel(lambda path: _records_of(path, [files.product for files in lacking[path]]), paths)
        for path, result in zip(paths, results, strict=True):
            for index, files in enumerate(lacking[path]):
                if isinstance(result, str):
                    files.faults[path] = result
                elif record := result[1][index]:
                    adders[files](row_of[path], record, result[0], source_of(path))
            advance(1)


def _records_of(path: Path, products: Sequence[Product]) -> tuple[str, list[bytes]] | str:
    """Return a file's digest and its record for each product, or the system's error text if it cannot be opened."""
    try:
        digest, contents = _decode_for(path, products)
    except UnreadableImage as error:
        if getattr(error.__cause__, "errno", None):
            return error.reason
        return "", [_HEADER.pack(0, 0, b"") + error.reason.encode()] * len(products)
    # No run lists a skipped file, so `lookalike remove` could not erase its pixels when its patient withdraws. They are
    # therefore not cached.
    is_skipped = not all(width for (width, _), _ in contents)
    return digest, [
        b"" if is_skipped and size[0] else _HEADER.pack(*size, bytes.fromhex(digest)) + content
        for size, content in contents
    ]


def _decode_for(path: Path, products: Sequence[Product]) -> tuple[str, list[tuple[Size, bytes]]]:
    """Decode a file, and return its digest and the size and content of each product.

    The file is decoded once, unless it is a JPEG that the products need at different decoding scales. Each product must
    get the same pixels as if it were computed alone.
    """
    contents, pending = {}, list(products)
    while pending:
        with budget.decoding():
            decoded = decode(
                path, path, pending[0].window, lambda size: min(product.scale(size) for product in pending)
            )
            smallest_scale = min(product.scale(decoded.size) for product in pending)
            for product in pending:
                if product.scale(decoded.size) == smallest_scale or decoded.serves(product.scale):
                    contents[product] = product.make(decoded)
            del decoded  # Free the full-size image before the pixel budget admits another.
        pending[:] = [product for product in pending if product not in contents]
    return digest_of(path), [contents[product] for product in products]


class ChangedMeanwhile(LookalikeError):
    def __init__(self, path: Path) -> None:
        super().__init__(
            f"{path} has changed since this command first read it. Restore the file, or run the command again."
        )


def warn_of_no_room(cache: Cache) -> None:
    warn(
        f"The images do not fit in the cache at {cache.folder}, so they are decoded whenever they are needed, which "
        "is slower. To cache them, choose a larger disk with --cache-dir, or raise the limit LOOKALIKE_CACHE_GB."
    )


@dataclass(frozen=True)
class Thumbnails:
    """Tiny copies of every case's image, for finding duplicates. They do not depend on a model's image size."""

    grey: np.ndarray
    """A grey thumbnail for each case, as uint8 with the shape (N, SIDE, SIDE)."""
    colours: np.ndarray
    """A colour thumbnail for each case, as uint8 with the shape (N, COLOUR_SIDE, COLOUR_SIDE, 3)."""
    read_fine: Callable[[list[int]], FineThumbnails]
    """A function that prepares the larger thumbnails of the given rows. Few images need them, so they are made on
    demand."""
    further: tuple[np.ndarray, ...] = ()
    """For cases of many images, grey thumbnails of other images of each case, in arrays shaped like `grey`.

    Two patients' scans often look alike in one slice, so one thumbnail cannot show that they are duplicates.
    """


def thumbnail_records(paths: Sequence[Path], window: Window | None, cache: Cache) -> FileRecords:
    """Return the files' thumbnail records. Each holds the bytes from `thumbnail_of`, then the file format's name."""
    return FileRecords(
        paths, Product("survey", SIDE, window, lambda size: _DECODED_SIDE / min(size), _survey_record), cache
    )


def thumbnail_of(image: Image.Image) -> bytes:
    """Return the pixels of an image's grey thumbnail, followed by the pixels of its colour thumbnail."""
    small = image.resize((SIDE, SIDE), Image.Resampling.BICUBIC)
    return small.convert("L").tobytes() + small.reduce(SIDE // COLOUR_SIDE).tobytes()


def fine_thumbnail_records(paths: Sequence[Path], window: Window | None, cache: Cache) -> FileRecords:
    """Return the records of the files' larger grey thumbnails, which are used to confirm duplicates."""

    def make(decoded: Decoded) -> tuple[Size, bytes]:
        thumbnail = fine_thumbnail_of(decoded.image)
        return thumbnail.size, thumbnail.tobytes()

    return FileRecords(paths, Product("survey", FINE_SIDE, window, lambda size: FINE_SIDE / min(size), make), cache)


def fine_thumbnail_of(image: Image.Image) -> Image.Image:
    """Return the larger grey thumbnail that confirms a duplicate.

    A small image is not enlarged, since its size says how much detail can be compared.
    """
    size = min(image.width, FINE_SIDE), min(image.height, FINE_SIDE)
    return image.convert("L").resize(size, Image.Resampling.BICUBIC)


def _survey_record(decoded: Decoded) -> tuple[Size, bytes]:
    if decoded.derived:
        return (0, 0), decoded.derived.encode()
    return decoded.size, thumbnail_of(decoded.image) + decoded.format.encode()
