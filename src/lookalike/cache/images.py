"""The image cache: each image of each case, decoded once and reduced."""

import copy
import json
import math
import os
import struct
import uuid
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
from PIL import Image

from lookalike.cache.records import (
    ChangedMeanwhile,
    FileRecords,
    Product,
    ReadableRecords,
    read_files,
    spread,
    thumbnail_records,
    warn_of_no_room,
)
from lookalike.console import progress_bar
from lookalike.data.cases import CaseFiles, as_case_files, files_of, open_case
from lookalike.data.dataset import Case, Dataset
from lookalike.data.views import Views
from lookalike.io.archives import file_of
from lookalike.io.faults import is_no_fault
from lookalike.io.pictures import digest_of, in_parallel, read_picture
from lookalike.io.reader import READER_VERSION, Decoded, Size, UnreadableImage, reading
from lookalike.storage.cache import Cache, key_of, source_of
from lookalike.storage.record_file import Label
from lookalike.storage.records import Records

# --- How the image cache stores cases of many images: a listing for each case, and a record for each of its images.

_SIZE = struct.Struct("<II")
_CASES_IN_A_FILE, _OPEN_CASES = 32, 8


@dataclass(frozen=True)
class Listing:
    """What reading a case showed."""

    path: Path
    digest: str = ""
    """Empty if the case is refused, and then `reason` says why."""
    reason: str = ""
    size: Sequence[int] = (0, 0)
    parts: Sequence[tuple[str, int | None]] = ()
    """Each image's path and place, as in `Part`."""
    used: Sequence[int] = ()
    """The numbers of the images that are neither damaged nor blank."""
    skipped: Sequence[tuple[str, str]] = ()
    faults: Sequence[str] = ()
    digests: Sequence[str] = ()
    """Of each used image's reduced pixels, so that a case which gains an image keeps the features of the others."""


class ListedImages:
    """The usable images of all readable cases, numbered in turn. Use it through `ImageCache`."""

    def __init__(self, cases: Sequence[Path | CaseFiles], views: Views, cache: Cache) -> None:
        stacks = list(map(as_case_files, cases))
        settings = "cases by pixels", READER_VERSION, views.reduced_side, views.settings.window
        keys = [key_of(str(stack), stack.stamp() or uuid.uuid4(), _forbidden(stack)) for stack in stacks]
        listings = Records(cache, "images", settings, keys)
        found = [
            None if listings.lacks(row) else Listing(stack.path, **json.loads(listings.read(row)))
            for row, stack in enumerate(stacks)
        ]

        def images_of(rows: Sequence[int]) -> Records:
            pairs = ((row, number) for row in rows if (listing := found[row]) for number in listing.used)
            return Records(cache, "images", [*settings, "parts"], (key_of(keys[row], number) for row, number in pairs))

        # The cache may have dropped the images of a case whose listing it kept.
        owners = np.repeat(np.arange(len(stacks)), [len(one.used) if one else 0 for one in found])
        missing = np.union1d(listings.missing(), owners[images_of(range(len(stacks))).missing()])
        has_room = True
        with progress_bar("Reading cases", len(missing)) as advance:
            for rows in np.array_split(missing, max(1, -(-len(missing) // _CASES_IN_A_FILE))) if len(missing) else ():
                if has_room and not (has_room := cache.make_room(0)):
                    warn_of_no_room(cache)
                writing = cache.writing(cache.path("images", [*settings, "parts"])) if has_room else nullcontext(None)
                with listings.adding(rows) as add, writing as write:
                    for row in rows.tolist():
                        if write or found[row] is None:
                            found[row] = listing = _read(stacks[row], views, keys[row], write)
                            stored = {name: value for name, value in vars(listing).items() if name != "path"}
                            add(row, json.dumps(stored).encode(), listing.digest, source_of(listing.path))
                        advance(1)
        readable = [row for row, one in enumerate(found) if one and one.digest]
        self.listings = [listing for listing in found if listing and listing.digest]
        self.unreadable = {str(listing.path): listing.reason for listing in found if listing and listing.reason}
        self.digests = [listing.digest for listing in self.listings]
        self.image_digests = [digest for listing in self.listings for digest in listing.digests]
        self.starts = np.cumsum([0, *(len(listing.used) for listing in self.listings)])
        self.clips: dict[int, CaseFiles] = {}
        self._records, self._views, self._open_case = images_of(readable), views, lru_cache(_OPEN_CASES)(open_case)
        pairs = zip(readable, self.listings, strict=True)
        self._sources = [(stacks[row], part) for row, listing in pairs for part in listing.used]

    def image(self, number: int) -> Image.Image:
        record = self._records.read(number) if self.holds(number) else self._decoded(number)
        return Image.frombytes("RGB", _SIZE.unpack_from(record), record[_SIZE.size :])

    def holds(self, number: int) -> bool:
        return not self._records.lacks(number)

    def _decoded(self, number: int) -> bytes:
        stack, part = self._sources[number]
        with reading(stack.path):
            image = self._open_case(stack).parts[part].read(self._views.settings.window)
            record = _as_record(self._views.reduce(image))
        if digest_of(record) != self.image_digests[number]:
            raise ChangedMeanwhile(stack.path)
        return record


def _forbidden(stack: CaseFiles) -> list[str]:
    """The files that may not be read. Permission can be granted without a change to the file, so it is in the key."""
    return [str(file) for file in files_of(stack) if not os.access(file_of(file), os.R_OK)]


def _as_record(image: Image.Image) -> bytes:
    return _SIZE.pack(*image.size) + image.tobytes()


def _read(stack: CaseFiles, views: Views, key: bytes, write: Callable[[Label, bytes], None] | None) -> Listing:
    try:
        contents, digest, used = open_case(stack), stack.digest(), {}
        for number, image in enumerate(contents.reduced(views)):
            if image is not None:
                used[number] = digest_of(record := _as_record(image))
                if write:
                    write(Label(key_of(key, number), digest, source_of(stack.path)), record)
        size = contents.parts[list(used)[len(used) // 2]].read(views.settings.window).size
    except UnreadableImage as error:
        return Listing(stack.path, reason=error.reason)
    parts = [(str(part.path), part.place) for part in contents.parts]
    skipped = list(contents.skipped.items())
    return Listing(stack.path, digest, "", size, parts, list(used), skipped, contents.faults, list(used.values()))


# --- The images of a data set's cases, each decoded once, reduced, and kept on disk.
#
# If the images do not all fit in the cache, they are decoded whenever they are needed.

_IMAGES_TO_SIZE_UP = 8


class ImageCache:
    """The reduced images of the readable cases. An image file is a case of one image.

    A `row` is the position of a case. The images of all cases are numbered in turn, and those of one case have the
    numbers from `starts[row]` up to `starts[row + 1]`.
    """

    def __init__(self, cases: Sequence[Path | CaseFiles], views: Views, cache: Cache) -> None:
        self.views = views
        self.has_cases = are_cases(cases)
        """Whether the cases may have many images, in which event each case has a listing of its images."""
        self._reader = ListedImages(cases, views, cache) if self.has_cases else _FileImages(cases, views, cache)
        self.digests, self.image_digests = self._reader.digests, self._reader.image_digests
        self.starts = self._reader.starts
        self.unreadable = self._reader.unreadable
        """For the path of each case that cannot be read, the reason. These cases have no row."""
        self.clips = self._reader.clips
        """The multi-frame files among single images, by row. The cache holds only one frame of each."""

    def __getitem__(self, row: int) -> Image.Image:
        """The middle image of a case, which stands for the case in plots and previews."""
        return self.image(int(self.middles(np.array(row))))

    def image(self, number: int) -> Image.Image:
        return self._reader.image(number)

    def holds(self, number: int) -> bool:
        """Whether an image is stored, so that reading it needs no decoding."""
        return self._reader.holds(number)

    def read_several(self, numbers: Sequence[int]) -> list[Image.Image]:
        """Read these images, and use threads to decode any that are not stored."""
        lacking = [number for number in dict.fromkeys(numbers) if not self.holds(number)]
        decoded = dict(zip(lacking, in_parallel(self.image, lacking), strict=True))
        return [decoded[number] if number in decoded else self.image(number) for number in numbers]

    def listing(self, row: int) -> Listing | None:
        """The files and slices that a case's images come from, or None for a single image file."""
        return self._reader.listings[row] if self.has_cases else None

    def counts(self, rows: np.ndarray) -> np.ndarray:
        """How many images each of these cases has."""
        return self.starts[rows + 1] - self.starts[rows]

    def numbers(self, rows: np.ndarray) -> np.ndarray:
        """The numbers of all images of these cases, one case after another."""
        counts = self.counts(rows)
        return np.repeat(self.starts[rows + 1] - counts.cumsum(), counts) + np.arange(counts.sum())

    def middles(self, rows: np.ndarray) -> np.ndarray:
        """The number of the middle image of each case."""
        return (self.starts[rows] + self.starts[rows + 1]) // 2

    def case_digest(self, number: int) -> str:
        """The digest of an image's case. Whatever is cached of the image carries it, so that `remove` finds it."""
        return self.digests[int(self.starts.searchsorted(number, "right")) - 1]

    def draw(self, rows: np.ndarray, per_case: int, rng: np.random.Generator) -> np.ndarray:
        """The numbers of `per_case` images of each case, at even steps from a random start.

        A case with fewer images repeats some. Single images leave nothing to choose, and use no random numbers.
        """
        offsets = rng.random((len(rows), 1)) if self.has_cases else 0
        places = (np.arange(per_case) + offsets) / per_case
        return (self.starts[rows, None] + (places * self.counts(rows)[:, None]).astype(int)).ravel()

    def sample(self, shuffled_rows: np.ndarray, most: int, rng: np.random.Generator) -> np.ndarray:
        """The numbers of up to `most` images of these cases, in a random order."""
        numbers = self.numbers(shuffled_rows)
        return (rng.permutation(numbers) if self.has_cases else numbers)[:most]

    def seen_through(self, views: Views) -> "ImageCache":
        """The same images, with views of the same size that augment differently."""
        other = copy.copy(self)
        other.views = views
        return other

    def keep_readable(self, dataset: Dataset) -> None:
        """Drop the unreadable cases from the data set, so that its rows match the cache's, and set their digests."""
        dataset.set_digests(self.digests, self.unreadable)
        skipped = (pair for listing in self._reader.listings for pair in listing.skipped)
        if lost := [f"{Path(name).name} ({reason})" for name, reason in skipped if not is_no_fault(reason)]:
            dataset.warn(f"{len(lost):,} images could not be read, and their cases go on without them.", lost)


class _FileImages(ReadableRecords):
    """Stores one record for each image file. That needs no listings, so a million files stay quick to open."""

    listings: Sequence[Listing] = ()

    def __init__(self, cases: Sequence[Path | CaseFiles], views: Views, cache: Cache) -> None:
        paths = [case if isinstance(case, Path) else case.path for case in cases]
        self._views, self._reduced = views, (listed := reduced_images(paths, views, cache))
        if not read_images([listed], listed.missing()):
            warn_of_no_room(cache)
            listed = thumbnail_records(paths, views.settings.window, cache)
            read_files([listed], listed.missing(), "Inspecting images")
        super().__init__(listed)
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
    def make(decoded: Decoded) -> tuple[Size, bytes]:
        reduced = views.reduce(decoded.image, decoded.size)
        return reduced.size, reduced.tobytes()

    return FileRecords(paths, Product("images", views.reduced_side, views.settings.window, views.scale, make), cache)


def read_images(wanted: Sequence[FileRecords], rows: np.ndarray) -> bool:
    """Like `read_files`, where the last of `wanted` comes from `reduced_images`.

    The first few images show how much room all will need. If they will not fit, this stops and returns False.
    """
    images, first = wanted[-1], spread(rows, _IMAGES_TO_SIZE_UP)
    read_files(wanted, first, "Reading images")
    rest, cache = np.setdiff1d(rows, first), images.records.cache
    if count := len(np.intersect1d(rest, images.missing())):
        needed = count * sum(3 * math.prod(images.header(row)[0]) for row in first) / len(first)
        if not cache.make_room(needed):
            return False
    read_files(wanted, rest, "Reading images")
    return True


def are_cases(cases: Sequence[Path | CaseFiles]) -> bool:
    """Whether these are read as cases of many images. Multi-frame files among single images do not make them so."""
    stacks = [case for case in cases if isinstance(case, CaseFiles)]
    return bool(stacks) and (len(stacks) == len(cases) or not all(stack.is_clip for stack in stacks))


def images_of(cases: Sequence[Case], views: Views, cache: Cache) -> ImageCache:
    return ImageCache([case.input for case in cases], views, cache)


def decode_dataset(dataset: Dataset, views: Views, cache: Cache) -> ImageCache:
    """Cache the images of a data set. Unreadable cases move to `dataset.skipped`, and too many are an error."""
    images = images_of(dataset.cases, views, cache)
    images.keep_readable(dataset)
    dataset.check_skipped()
    return images
