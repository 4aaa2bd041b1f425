"""How the image cache stores cases of many images: a listing for each case, and a record for each of its images."""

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
from lookalike.data.cases.contents import open_case
from lookalike.data.cases.stack import CaseFiles, as_case_files, files_of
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
