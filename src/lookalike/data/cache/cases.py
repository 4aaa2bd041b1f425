"""The images of cases, each decoded once, reduced, and kept on disk."""

import copy
import json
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

from lookalike.console import progress_bar
from lookalike.data.cache.uncached import ChangedMeanwhile, warn_of_no_room
from lookalike.data.cases.contents import contents_of
from lookalike.data.cases.stack import Stack, files_of
from lookalike.data.dataset import Dataset, is_no_fault
from lookalike.data.images.archives import file_of
from lookalike.data.images.pictures import digest_of
from lookalike.data.images.reader import READER_VERSION, UnreadableImage, reading
from lookalike.data.views import Views
from lookalike.storage.cache import Cache, key_of, source_of
from lookalike.storage.record_file import Label
from lookalike.storage.records import Records

_SIZE = struct.Struct("<II")
_CASES_IN_A_FILE, _OPEN_CASES = 32, 8


@dataclass(frozen=True)
class Listing:
    """What reading a case showed."""

    digest: str = ""
    """Empty if it is refused, for `reason`."""
    reason: str = ""
    size: Sequence[int] = (0, 0)
    parts: Sequence[tuple[str, int | None]] = ()
    """Each image's path and place, as in `Part`."""
    used: Sequence[int] = ()
    """The numbers of those that are neither damaged nor blank."""
    skipped: Sequence[tuple[str, str]] = ()
    faults: Sequence[str] = ()
    digests: Sequence[str] = ()
    """Of each used image's reduced pixels, so that a case which gains an image keeps the features of the others."""


class CaseCache:
    """By row of the readable cases. It stands in for an `ImageCache`, with each case's middle image as its picture."""

    def __init__(self, stacks: Sequence[Stack], views: Views, cache: Cache) -> None:
        settings = "cases by pixels", READER_VERSION, views.reduced_side, views.settings.window
        keys = [key_of(str(stack), stack.stamp() or uuid.uuid4(), _forbidden(stack)) for stack in stacks]
        listings = Records(cache, "images", settings, keys)
        found = [None if listings.lacks(row) else _listing(listings, row) for row in range(len(stacks))]

        def images_of(rows: Sequence[int]) -> Records:
            pairs = ((row, number) for row in rows for number in (found[row] or Listing()).used)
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
                            found[row] = own = _read(stacks[row], views, keys[row], write)
                            add(row, json.dumps(vars(own)).encode(), own.digest, source_of(stacks[row].path))
                        advance(1)
        readable = [row for row, one in enumerate(found) if one and one.digest]
        self.views, self.listings = views, [one for one in found if one and one.digest]
        self.unreadable = {
            str(stack): one.reason for stack, one in zip(stacks, found, strict=True) if one and one.reason
        }
        self.digests, self.paths = [one.digest for one in self.listings], [stacks[row].path for row in readable]
        self.starts = np.cumsum([0, *(len(one.used) for one in self.listings)])
        """Where each case's rows of `images` begin."""
        self.images = CaseImages(images_of(readable), [stacks[row] for row in readable], self.listings, views)

    def __getitem__(self, row: int) -> Image.Image:
        return self.images[int(self.middles(np.array(row)))]

    def middles(self, rows: np.ndarray) -> np.ndarray:
        return (self.starts[rows] + self.starts[rows + 1]) // 2

    def rows_of(self, rows: np.ndarray) -> np.ndarray:
        """Those of `images`, for all of these cases in turn."""
        return np.concatenate([np.empty(0, int), *(np.arange(*self.starts[row : row + 2]) for row in rows)])

    def seen_through(self, views: Views) -> "CaseCache":
        other = copy.copy(self)
        other.views, other.images = views, copy.copy(self.images)
        other.images.views = views
        return other

    def keep_readable(self, dataset: Dataset) -> None:
        """As `ImageCache.keep_readable`. What a case lost is said, and it stays."""
        dataset.set_digests(self.digests, self.unreadable)
        lost = [
            f"{Path(name).name} ({why})" for one in self.listings for name, why in one.skipped if not is_no_fault(why)
        ]
        if lost:
            dataset.warn(f"{len(lost):,} images could not be read, and their cases go on without them.", lost)


class CaseImages:
    """All usable images of all cases, as an `ImageCache` has plain ones."""

    def __init__(self, records: Records, stacks: list[Stack], listings: list[Listing], views: Views) -> None:
        self._records, self.views, self._contents_of = records, views, lru_cache(_OPEN_CASES)(contents_of)
        self._sources = [(stack, number) for stack, one in zip(stacks, listings, strict=True) for number in one.used]
        self.owners = [one.digest for one in listings for _ in one.used]
        """The digest of each one's case, by which the cache forgets all that was made of it."""
        self.digests = [digest for one in listings for digest in one.digests]

    def __getitem__(self, row: int) -> Image.Image:
        record = self._records.read(row) if self.holds(row) else self._decoded(row)
        return Image.frombytes("RGB", _SIZE.unpack_from(record), record[_SIZE.size :])

    def holds(self, row: int) -> bool:
        return not self._records.lacks(row)

    def _decoded(self, row: int) -> bytes:
        stack, number = self._sources[row]
        with reading(stack.path):
            record = _as_record(
                self.views.reduce(self._contents_of(stack).parts[number].read(self.views.settings.window))
            )
        if digest_of(record) != self.digests[row]:
            raise ChangedMeanwhile(stack.path)
        return record


def _forbidden(stack: Stack) -> list[str]:
    """The files that may not be read. Permission can be granted without a change to the file, so it is in the key."""
    return [str(file) for file in files_of(stack) if not os.access(file_of(file), os.R_OK)]


def _as_record(image: Image.Image) -> bytes:
    return _SIZE.pack(*image.size) + image.tobytes()


def _listing(records: Records, row: int) -> Listing:
    return Listing(**json.loads(records.read(row)))


def _read(stack: Stack, views: Views, key: bytes, write: Callable[[Label, bytes], None] | None) -> Listing:
    try:
        contents, digest, used = contents_of(stack), stack.digest(), {}
        for number, image in enumerate(contents.reduced(views)):
            if image is not None:
                used[number] = digest_of(record := _as_record(image))
                if write:
                    write(Label(key_of(key, number), digest, source_of(stack.path)), record)
        size = contents.parts[list(used)[len(used) // 2]].read(views.settings.window).size
    except UnreadableImage as error:
        return Listing(reason=error.reason)
    parts = [(str(part.path), part.place) for part in contents.parts]
    return Listing(
        digest, "", size, parts, list(used), list(contents.skipped.items()), contents.faults, [*used.values()]
    )
