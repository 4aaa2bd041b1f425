"""The image cache, which keeps each image of each case on disk, decoded and shrunk for the model.

If the images do not all fit in the cache, they are decoded whenever they are needed.
"""

import json
import math
import os
import struct
import uuid
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from lookalike.cache.records import (
    ChangedMeanwhile,
    FileRecords,
    Product,
    ReadableRecords,
    evenly_spaced,
    read_files,
    thumbnail_records,
    warn_of_no_room,
)
from lookalike.console import progress_bar
from lookalike.data.cases import CaseFiles, as_case_files, files_of, lost_images_warning
from lookalike.data.dataset import Case, Dataset
from lookalike.data.planes import VolumeFacts, facts_of_volumes, open_as_seen
from lookalike.data.stacks import Stacks
from lookalike.data.views import Views
from lookalike.io.archives import file_of
from lookalike.io.pictures import digest_of, in_parallel, read_picture
from lookalike.io.reader import READER_VERSION, Decoded, Size, UnreadableImage
from lookalike.storage.cache import Cache, key_of, source_of
from lookalike.storage.record_file import Label
from lookalike.storage.records import Records

_SIZE = struct.Struct("<II")
_CASES_IN_A_FILE, _OPEN_CASES = 32, 8

_IMAGES_TO_SIZE_UP = 8


@dataclass(frozen=True)
class Listing:
    """The cached description of a case of many images: its images, which of them are usable, and any problems."""

    path: Path
    digest: str = ""
    """The digest of the case's files. It is empty if the case is unreadable, and `reason` then says why."""
    reason: str = ""
    size: Sequence[int] = (0, 0)
    """The width and height of the case's middle image, before it was shrunk."""
    parts: Sequence[tuple[str, int | None]] = ()
    """The file of each image, and its slice or frame number in that file, which is None if the file has one image."""
    used: Sequence[int] = ()
    """The indices into `parts` of the images that are neither damaged nor blank."""
    skipped: Sequence[tuple[str, str]] = ()
    """The name of each file or image that was left out, with the reason."""
    faults: Sequence[str] = ()
    digests: Sequence[str] = ()
    """The digest of each used image's reduced pixels.

    Features are cached by these digests, so adding an image to a case does not invalidate the other images' features.
    """
    stack_runs: Sequence[Sequence[Any]] = ()
    """The `Stacks.runs` of the case's images."""
    volumes: VolumeFacts = ()

    @property
    def stacks(self) -> Stacks:
        return Stacks(self.stack_runs)


class _ListedImages:
    """The storage behind `ImageCache` for cases of many images.

    It keeps a `Listing` for each case, and a record for each image.
    """

    def __init__(self, cases: Sequence[Path | CaseFiles], views: Views, cache: Cache) -> None:
        case_files = list(map(as_case_files, cases))
        of_pixels = views.settings.window, views.settings.of_volumes, views.settings.slide_profiles
        settings = "stacks", READER_VERSION, views.reduced_side, *of_pixels
        keys = [key_of(str(files), files.stamp() or uuid.uuid4(), _forbidden_files(files)) for files in case_files]
        listings = Records(cache, "images", settings, keys)
        listing_by_row = [
            None if listings.lacks(row) else Listing(files.path, **json.loads(listings.read(row)))
            for row, files in enumerate(case_files)
        ]

        def image_records(rows: Sequence[int]) -> Records:
            pairs = ((row, number) for row in rows if (listing := listing_by_row[row]) for number in listing.used)
            return Records(cache, "images", [*settings, "parts"], (key_of(keys[row], number) for row, number in pairs))

        # The cache may have dropped the images of a case whose listing it kept.
        case_rows = np.repeat(
            np.arange(len(case_files)), [len(listing.used) if listing else 0 for listing in listing_by_row]
        )
        missing = np.union1d(listings.missing(), case_rows[image_records(range(len(case_files))).missing()])
        has_room = True
        with progress_bar("Reading cases", len(missing)) as advance:
            for rows in np.array_split(missing, max(1, -(-len(missing) // _CASES_IN_A_FILE))) if len(missing) else ():
                if has_room and not (has_room := cache.make_room(0)):
                    warn_of_no_room(cache)
                writing = cache.writing(cache.path("images", [*settings, "parts"])) if has_room else nullcontext(None)
                with listings.adding(rows) as add, writing as write:
                    for row in rows.tolist():
                        if write or listing_by_row[row] is None:
                            listing_by_row[row] = listing = _read_case(case_files[row], views, keys[row], write)
                            stored = {name: value for name, value in vars(listing).items() if name != "path"}
                            add(row, json.dumps(stored).encode(), listing.digest, source_of(listing.path))
                        advance(1)
        readable = [row for row, listing in enumerate(listing_by_row) if listing and listing.digest]
        self.listings = [listing for listing in listing_by_row if listing and listing.digest]
        self.unreadable = {
            str(listing.path): listing.reason for listing in listing_by_row if listing and listing.reason
        }
        self.digests = [listing.digest for listing in self.listings]
        self.image_digests = [digest for listing in self.listings for digest in listing.digests]
        self.starts = np.cumsum([0, *(len(listing.used) for listing in self.listings)])
        self.clips: dict[int, CaseFiles] = {}
        self._records, self._views = image_records(readable), views
        self._open_case = lru_cache(_OPEN_CASES)(partial(open_as_seen, settings=views.settings))
        pairs = zip(readable, self.listings, strict=True)
        self._sources = [(case_files[row], part) for row, listing in pairs for part in listing.used]

    def image(self, number: int) -> Image.Image:
        record = self._records.read(number) if self.holds(number) else self._decoded(number)
        return Image.frombytes("RGB", _SIZE.unpack_from(record), record[_SIZE.size :])

    def holds(self, number: int) -> bool:
        return not self._records.lacks(number)

    def _decoded(self, number: int) -> bytes:
        files, part = self._sources[number]
        record = _as_record(self._open_case(files).reduced_image(part, self._views))
        if digest_of(record) != self.image_digests[number]:
            raise ChangedMeanwhile(files.path)
        return record


def _forbidden_files(files: CaseFiles) -> list[str]:
    """Return the case's files that the user has no permission to read.

    They are part of the cache key, because permission can be granted without changing the file.
    """
    return [str(file) for file in files_of(files) if not os.access(file_of(file), os.R_OK)]


def _as_record(image: Image.Image) -> bytes:
    return _SIZE.pack(*image.size) + image.tobytes()


def _read_case(files: CaseFiles, views: Views, key: bytes, write: Callable[[Label, bytes], None] | None) -> Listing:
    """Decode and shrink every image of a case, store each with `write` if that is given, and return the listing."""
    try:
        contents, digest, used = open_as_seen(files, views.settings), files.digest(), {}
        for number, image in enumerate(contents.reduced(views)):
            if image is not None:
                used[number] = digest_of(record := _as_record(image))
                if write:
                    write(Label(key_of(key, number), digest, source_of(files.path)), record)
        size = contents.parts[list(used)[contents.stacks.cover(list(used))]].read(views.settings.window).size
    except UnreadableImage as error:
        return Listing(files.path, reason=error.reason)
    parts = [(str(part.path), part.place) for part in contents.parts]
    skipped = list(contents.skipped.items())
    images = list(used), skipped, contents.faults, list(used.values())
    return Listing(files.path, digest, "", size, parts, *images, contents.stacks.runs, facts_of_volumes(contents))


class ImageCache:
    """The reduced images of the readable cases. An image file is a case of one image.

    A `row` is the position of a case. The images of all cases are numbered in turn, and those of one case have the
    numbers from `starts[row]` up to `starts[row + 1]`.
    """

    def __init__(self, cases: Sequence[Path | CaseFiles], views: Views, cache: Cache) -> None:
        self.views = views
        self.has_cases = are_cases(cases)
        """Whether the cases may have many images. If so, each case has a `Listing` of its images."""
        self._reader = _ListedImages(cases, views, cache) if self.has_cases else _FileImages(cases, views, cache)
        self.digests, self.image_digests = self._reader.digests, self._reader.image_digests
        self.starts = self._reader.starts
        self.unreadable = self._reader.unreadable
        """The reason why each unreadable case could not be read, by its path. These cases have no row."""
        self.clips = self._reader.clips
        """The multi-frame files in a data set of single images, by row. The cache holds only one frame of each file."""

    def __getitem__(self, row: int) -> Image.Image:
        """Return the middle image of a case, which stands for the case in plots and previews."""
        return self.image(int(self.middles(np.array([row]))[0]))

    def image(self, number: int) -> Image.Image:
        return self._reader.image(number)

    def holds(self, number: int) -> bool:
        """Return whether the image with this number is stored in the cache, so that reading it needs no decoding."""
        return self._reader.holds(number)

    def read_several(self, numbers: Sequence[int]) -> list[Image.Image]:
        """Return the images with these numbers. Images that are not in the cache are decoded in parallel."""
        lacking = [number for number in dict.fromkeys(numbers) if not self.holds(number)]
        decoded = dict(zip(lacking, in_parallel(self.image, lacking), strict=True))
        return [decoded[number] if number in decoded else self.image(number) for number in numbers]

    def listing(self, row: int) -> Listing | None:
        """Return the files and slices that a case's images come from, or None in a data set of single images."""
        return self._reader.listings[row] if self.has_cases else None

    def counts(self, rows: np.ndarray) -> np.ndarray:
        """Return the number of images in each of these cases."""
        return self.starts[rows + 1] - self.starts[rows]

    def total_as_read(self, rows: np.ndarray) -> int:
        """Return the number of images in all these cases, without the sections that are made of a volume's slices."""
        listings = (self._reader.listings[row] for row in rows) if self.has_cases else ()
        sections = sum(listing.stacks.are_sections(listing.used).sum() for listing in listings)
        return int(self.counts(rows).sum() - sections)

    def numbers(self, rows: np.ndarray) -> np.ndarray:
        """Return the image numbers of all images of these cases, one case after another."""
        counts = self.counts(rows)
        return np.repeat(self.starts[rows + 1] - counts.cumsum(), counts) + np.arange(counts.sum())

    def middles(self, rows: np.ndarray) -> np.ndarray:
        """Return the image number of the middle image of each of these cases, or of its first stack."""
        listings = (self._reader.listings[row] for row in rows) if self.has_cases else ()
        return self.starts[rows] + np.array([listing.stacks.cover(listing.used) for listing in listings] or 0)

    def case_digest(self, number: int) -> str:
        """Return the digest of the case to which an image belongs.

        Everything that is cached for the image is tagged with this digest, so that `lookalike remove` can erase it.
        """
        return self.digests[int(self.starts.searchsorted(number, "right")) - 1]

    def log_priors(self, rows: np.ndarray) -> np.ndarray:
        """Return what to add to the gate's score of each image of these cases, so that a case's stacks weigh alike."""
        if not self.has_cases:
            return np.zeros(len(rows))
        listings = (self._reader.listings[row] for row in rows)
        return np.concatenate([listing.stacks.log_priors(listing.used) for listing in listings])

    def sample(self, shuffled_rows: np.ndarray, most: int, rng: np.random.Generator) -> np.ndarray:
        """Return the image numbers of up to `most` images of these cases, in a random order."""
        numbers = self.numbers(shuffled_rows)
        return (rng.permutation(numbers) if self.has_cases else numbers)[:most]

    def keep_readable(self, dataset: Dataset) -> None:
        """Drop the unreadable cases from the data set, so that its rows match the cache's, and set their digests."""
        dataset.set_digests(self.digests, self.unreadable)
        if warning := lost_images_warning(pair for listing in self._reader.listings for pair in listing.skipped):
            dataset.warn(*warning)


class _FileImages(ReadableRecords):
    """The storage behind `ImageCache` for single images, with one record for each file.

    It needs no listings, so a data set of a million files stays quick to open.
    """

    listings: Sequence[Listing] = ()

    def __init__(self, cases: Sequence[Path | CaseFiles], views: Views, cache: Cache) -> None:
        paths = [case if isinstance(case, Path) else case.path for case in cases]
        self._views, self._reduced = views, (records := reduced_images(paths, views, cache))
        if not read_images([records], records.missing()):
            warn_of_no_room(cache)
            records = thumbnail_records(paths, views.settings.window, cache)
            read_files([records], records.missing(), "Inspecting images")
        super().__init__(records)
        self.image_digests, self.starts = self.digests, np.arange(len(self.digests) + 1)
        readable = (cases[index] for index in self._indices)
        self.clips = {row: case for row, case in enumerate(readable) if isinstance(case, CaseFiles)}

    def image(self, number: int) -> Image.Image:
        if self.holds(number):
            return Image.frombytes("RGB", *self._reduced.read(self._indices[number]))
        picture = read_picture(self._reduced.paths[self._indices[number]], self._views)
        if picture.digest != self.digests[number]:
            raise ChangedMeanwhile(picture.path)
        return picture.reduced

    def holds(self, number: int) -> bool:
        return not self._reduced.records.lacks(self._indices[number])


def reduced_images(paths: Sequence[Path], views: Views, cache: Cache) -> FileRecords:
    """Return the records that hold these image files, shrunk to the size that `views` needs."""

    def make(decoded: Decoded) -> tuple[Size, bytes]:
        reduced = views.reduce(decoded.image, decoded.size)
        return reduced.size, reduced.tobytes()

    product = Product("images", views.reduced_side, views.window, views.scale, make, views.settings.slide_profiles)
    return FileRecords(paths, product, cache)


def read_images(wanted: Sequence[FileRecords], rows: np.ndarray) -> bool:
    """Store the missing records for these rows, and return whether the reduced images fit in the cache.

    The last of `wanted` must come from `reduced_images`. The first few images show how much room all will need, and if
    that is too much, the other files are not read.
    """
    images, sampled = wanted[-1], evenly_spaced(rows, _IMAGES_TO_SIZE_UP)
    read_files(wanted, sampled, "Reading images")
    remaining, cache = np.setdiff1d(rows, sampled), images.records.cache
    if count := len(np.intersect1d(remaining, images.missing())):
        needed = count * sum(3 * math.prod(images.header(row)[0]) for row in sampled) / len(sampled)
        if not cache.make_room(needed):
            return False
    read_files(wanted, remaining, "Reading images")
    return True


def are_cases(cases: Sequence[Path | CaseFiles]) -> bool:
    """Return whether these inputs must be read as cases of many images.

    A mixture of single images and multi-frame files is read as single images.
    """
    case_files = [case for case in cases if isinstance(case, CaseFiles)]
    return bool(case_files) and (len(case_files) == len(cases) or not all(files.is_clip for files in case_files))


def images_of(cases: Sequence[Case], views: Views, cache: Cache) -> ImageCache:
    """Return the `ImageCache` of these cases, decoding any images that are not cached yet."""
    return ImageCache([case.input for case in cases], views, cache)


def decode_dataset(dataset: Dataset, views: Views, cache: Cache) -> ImageCache:
    """Cache the images of a data set, and move unreadable cases to `dataset.skipped`. Raise an error if too many are
    unreadable."""
    images = images_of(dataset.cases, views, cache)
    images.keep_readable(dataset)
    dataset.check_skipped()
    return images
