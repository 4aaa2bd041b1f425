"""A first look at every file. It does not depend on a model's image size, so neither do duplicates and splits."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from lookalike.data.cache.records import FileRecords, records_of, stamps_of
from lookalike.data.checks.near_duplicates import COLOUR_SIDE, SIDE, Thumbnails
from lookalike.data.dataset import Dataset
from lookalike.data.images.pictures import digest_of
from lookalike.data.images.reader import Size, decode, read_file
from lookalike.data.images.tones import Window
from lookalike.storage.cache import Cache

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
    records = records_of(paths, lambda path: _describe(path, window), "Inspecting images")
    found = FileRecords(paths, cache.fill(cache.path("survey", window, stamps_of(paths)), records))
    found.keep_readable(dataset)
    dataset.count_without_pixels()
    pixels = np.empty((len(dataset), _GREY_BYTES + _COLOUR_BYTES), np.uint8)
    sizes, formats = [], []
    for row in range(len(dataset)):
        size, content = found.read(row)
        pixels[row] = content[: pixels.shape[1]]
        sizes.append(size)
        formats.append(bytes(content[pixels.shape[1] :]).decode())
    grey, colours = np.hsplit(pixels, [_GREY_BYTES])
    thumbnails = Thumbnails(grey.reshape(-1, SIDE, SIDE), colours.reshape(-1, COLOUR_SIDE, COLOUR_SIDE, 3))
    return Survey(np.array(sizes, int).reshape(-1, 2), formats, thumbnails)


def _describe(path: Path, window: Window | None) -> tuple[Size, str, bytes]:
    """The content is the thumbnail, then the format's name."""
    content = read_file(path)
    decoded = decode(content, path, window, lambda size: _DECODED_SIDE / min(size))
    small = decoded.image.resize((SIDE, SIDE), Image.Resampling.BICUBIC)
    thumbnail = small.convert("L").tobytes() + small.reduce(SIDE // COLOUR_SIDE).tobytes()
    return decoded.size, digest_of(content), thumbnail + decoded.format.encode()
