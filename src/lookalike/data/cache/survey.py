"""A first look at every file. It does not depend on a model's image size, so neither do duplicates and splits."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from lookalike.data.cache.cases import CaseCache
from lookalike.data.cache.images import images_of, read_images, reduced_images
from lookalike.data.cache.records import FileRecords, ReadableRecords, read_files, spread
from lookalike.data.cache.thumbnails import thumbnail_of, thumbnail_records
from lookalike.data.checks.near_duplicates import COLOUR_SIDE, SIDE, Thumbnails
from lookalike.data.dataset import Dataset
from lookalike.data.images.tones import Window
from lookalike.data.views import Views, ViewSettings
from lookalike.storage.cache import Cache

CASE = "case"
_GREY_BYTES, _COLOUR_BYTES = SIDE**2, 3 * COLOUR_SIDE**2
_IMAGES_TO_PROBE = 64

ViewsFor = Views | Callable[[np.ndarray], Views]
"""A model's views; or, while they depend on the images, a function from their (N, 2) widths and heights."""


@dataclass(frozen=True)
class Survey:
    """A row for each of the data set's samples."""

    sizes: np.ndarray
    """(N, 2) width and height."""
    formats: list[str]
    thumbnails: Thumbnails
    counts: np.ndarray | None = None
    """For cases, how many images each has."""
    faults: Sequence[Sequence[str]] = ()
    """For cases, those of each, such as missing slices."""


def survey(dataset: Dataset, window: Window | None, cache: Cache, views: ViewsFor | None = None) -> Survey:
    """Gives the samples their digests, and moves the unreadable ones to `dataset.skipped`.

    With `views`, an image that has to be decoded also goes into the image cache. That changes nothing in the result.
    """
    if any(sample.images for sample in dataset.samples):
        return _of_cases(dataset, window, cache)
    paths = [sample.path for sample in dataset.samples]
    files = thumbnail_records(paths, window, cache)
    if views and len(files.missing()) and (likely := views if isinstance(views, Views) else _guess(files, views)):
        read_images([files, reduced_images(paths, likely, cache)], files.missing())
    read_files([files], files.missing(), "Inspecting images")
    found = ReadableRecords(files)
    found.keep_readable(dataset)
    dataset.count_passed_over()
    pixels = np.empty((len(dataset), _GREY_BYTES + _COLOUR_BYTES), np.uint8)
    sizes, formats = np.empty((len(dataset), 2), int), []
    for row in range(len(dataset)):
        sizes[row], content = found.read(row)
        pixels[row] = content[: pixels.shape[1]]
        formats.append(sys.intern(str(content[pixels.shape[1] :], "utf-8")))
    return Survey(sizes, formats, _thumbnails(pixels))


def _of_cases(dataset: Dataset, window: Window | None, cache: Cache) -> Survey:
    cases = images_of(dataset.samples, Views(ViewSettings(image_size=(SIDE, SIDE), window=window)), cache)
    assert isinstance(cases, CaseCache)
    cases.keep_readable(dataset)
    dataset.count_passed_over()
    counts = np.diff(cases.starts)

    def at(depth: float) -> Thumbnails:
        rows = cases.starts[:-1] + (depth * counts).astype(int)
        pixels = np.frombuffer(b"".join(thumbnail_of(cases.images[row]) for row in rows.tolist()), np.uint8)
        return _thumbnails(pixels.reshape(-1, _GREY_BYTES + _COLOUR_BYTES))

    thumbnails = replace(at(1 / 2), further=(at(1 / 4).grey, at(3 / 4).grey))
    sizes = np.array([one.size for one in cases.listings], int).reshape(-1, 2)
    return Survey(sizes, [CASE] * len(dataset), thumbnails, counts, [one.faults for one in cases.listings])


def _thumbnails(pixels: np.ndarray) -> Thumbnails:
    grey, colours = np.hsplit(pixels, [_GREY_BYTES])
    return Thumbnails(grey.reshape(-1, SIDE, SIDE), colours.reshape(-1, COLOUR_SIDE, COLOUR_SIDE, 3))


def _guess(files: FileRecords, views_for: Callable[[np.ndarray], Views]) -> Views | None:
    """From the images that were surveyed before or, if those are the fewer, from some that are probed now."""
    rows = np.arange(len(files.paths))
    if 2 * len(files.missing()) > len(rows):
        rows = spread(rows, _IMAGES_TO_PROBE)
        read_files([files], rows, "Inspecting images")
    sizes = [size for size, digest in map(files.header, rows.tolist()) if digest]
    return views_for(np.resize(sizes, (len(files.paths), 2))) if sizes else None
