"""A first look at every file. It does not depend on a model's image size, so neither do duplicates and splits."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL import Image

from lookalike.console import progress_bar
from lookalike.data.dataset import Dataset, Sample
from lookalike.data.images import UnreadableImage, decode, read_file
from lookalike.data.near_duplicates import COLOUR_SIDE, SIDE, Thumbnails
from lookalike.data.pictures import digest_of, in_parallel, stamp
from lookalike.data.tones import Window
from lookalike.storage.cache import Cache

# Width, height and digest. Then the thumbnail and the format's name or, if the width is 0, why there are none.
_HEADER = struct.Struct("<II16s")
_GREY_BYTES, _COLOUR_BYTES = SIDE**2, 3 * COLOUR_SIDE**2
_DECODED_SIDE = 4 * SIDE


@dataclass(frozen=True)
class Survey:
    """A row for each of the data set's samples."""

    sizes: np.ndarray
    """(N, 2) width and height."""
    formats: list[str]
    thumbnails: Thumbnails


def survey(dataset: Dataset, window: Window | None, cache: Cache) -> Survey:
    """Gives the samples their digests, and moves the unreadable ones to `dataset.skipped`."""
    paths = [sample.path for sample in dataset.samples]
    file = cache.fill(
        cache.path("survey", window, [[str(path), *stamp(path)] for path in paths]), _records(paths, window)
    )
    pixels = np.empty((len(paths), _GREY_BYTES + _COLOUR_BYTES), np.uint8)
    readable: list[Sample] = []
    sizes, formats = [], []
    for index, sample in enumerate(dataset.samples):
        record = file.read(index)
        (width, height, digest), rest = _HEADER.unpack_from(record), record[_HEADER.size :]
        if not width:
            dataset.skipped[str(sample.path)] = rest.decode()
            continue
        pixels[len(readable)] = rest[: pixels.shape[1]]
        readable.append(replace(sample, digest=digest.hex()))
        sizes.append((width, height))
        formats.append(rest[pixels.shape[1] :].decode())
    dataset.samples = readable
    dataset.count_without_pixels()
    grey, colours = np.hsplit(pixels[: len(readable)], [_GREY_BYTES])
    thumbnails = Thumbnails(grey.reshape(-1, SIDE, SIDE), colours.reshape(-1, COLOUR_SIDE, COLOUR_SIDE, 3))
    return Survey(np.array(sizes, int).reshape(-1, 2), formats, thumbnails)


def _records(paths: list[Path], window: Window | None) -> Iterator[bytes]:
    with progress_bar("Inspecting images", len(paths)) as advance:
        for record in in_parallel(lambda path: _record(path, window), paths):
            yield record
            advance(1)


def _record(path: Path, window: Window | None) -> bytes:
    try:
        content = read_file(path)
        decoded = decode(content, path, window, lambda size: _DECODED_SIDE / min(size))
    except UnreadableImage as error:
        return _HEADER.pack(0, 0, b"") + error.reason.encode()
    small = decoded.image.resize((SIDE, SIDE), Image.Resampling.BICUBIC)
    thumbnail = small.convert("L").tobytes() + small.reduce(SIDE // COLOUR_SIDE).tobytes()
    return _HEADER.pack(*decoded.size, bytes.fromhex(digest_of(content))) + thumbnail + decoded.format.encode()
