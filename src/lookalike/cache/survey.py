"""A first look at every file. It does not depend on a model's image size, so neither do duplicates and splits."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from PIL import Image

from lookalike.cache.images import ImageCache, are_cases, images_of, read_images, reduced_images
from lookalike.cache.records import (
    COLOUR_SIDE,
    FINE_SIDE,
    SIDE,
    ChangedMeanwhile,
    FileRecords,
    FineThumbnails,
    ReadableRecords,
    Thumbnails,
    fine_thumbnail_of,
    fine_thumbnail_records,
    read_files,
    spread,
    thumbnail_of,
    thumbnail_records,
)
from lookalike.data.cases import as_case_files
from lookalike.data.dataset import Case, Dataset
from lookalike.data.views import Views, ViewSettings
from lookalike.io.raster import Window
from lookalike.io.reader import UnreadableImage
from lookalike.storage.cache import Cache

CASE = "case"
_GREY_BYTES, _COLOUR_BYTES = SIDE**2, 3 * COLOUR_SIDE**2
_IMAGES_TO_PROBE = 64
_DEPTHS = (1 / 2, 1 / 4, 3 / 4)
"""How far into a case the images lie by which it is compared with other cases."""

ViewsFor = Views | Callable[[np.ndarray], Views]
"""A model's views; or, while they depend on the images, a function from their (N, 2) widths and heights."""


@dataclass(frozen=True)
class Survey:
    """A row for each of the data set's samples."""

    sizes: np.ndarray
    """(N, 2) width and height."""
    formats: list[str]
    thumbnails: Thumbnails
    counts: np.ndarray
    """How many images each case has."""
    faults: dict[int, Sequence[str]]
    """For the rows that have any, the faults in their geometry, such as missing slices."""


def survey(dataset: Dataset, window: Window | None, cache: Cache, views: ViewsFor | None = None) -> Survey:
    """Gives the samples their digests, and moves the unreadable ones to `dataset.skipped`.

    With `views`, an image that has to be decoded also goes into the image cache. That changes nothing in the result.
    """
    if are_cases(dataset.inputs()):
        found = _of_listed_images(dataset, window, cache)
    else:
        found = _of_files(dataset, window, cache, views)
    dataset.count_passed_over()
    return found


def _of_files(dataset: Dataset, window: Window | None, cache: Cache, views: ViewsFor | None) -> Survey:
    """An image file's thumbnail is made in the same decoding as its reduced image."""
    paths = [case.path for case in dataset.cases]
    files = thumbnail_records(paths, window, cache)
    if views and len(files.missing()) and (likely := views if isinstance(views, Views) else _guess(files, views)):
        read_images([files, reduced_images(paths, likely, cache)], files.missing())
    read_files([files], files.missing(), "Inspecting images")
    found = ReadableRecords(files)
    dataset.set_digests(found.digests, found.unreadable)
    pixels = np.empty((len(dataset), _GREY_BYTES + _COLOUR_BYTES), np.uint8)
    sizes, formats = np.empty((len(dataset), 2), int), []
    for row in range(len(dataset)):
        sizes[row], content = found.read(row)
        pixels[row] = content[: pixels.shape[1]]
        formats.append(sys.intern(str(content[pixels.shape[1] :], "utf-8")))
    read_fine = partial(_fine_of_files, dataset.cases, window, cache)
    return Survey(sizes, formats, Thumbnails(*_grey_and_colours(pixels), read_fine), np.ones(len(dataset), int), {})


def _of_listed_images(dataset: Dataset, window: Window | None, cache: Cache) -> Survey:
    """Blank images are left out of a case, so all are read before those at the three depths are known."""
    cases = images_of(dataset.cases, Views(ViewSettings(image_size=(SIDE, SIDE), window=window)), cache)
    cases.keep_readable(dataset)
    counts = np.diff(cases.starts)

    def at(depth: float) -> tuple[np.ndarray, np.ndarray]:
        numbers = cases.starts[:-1] + (depth * counts).astype(int)
        pixels = np.frombuffer(b"".join(thumbnail_of(cases.image(number)) for number in numbers.tolist()), np.uint8)
        return _grey_and_colours(pixels.reshape(-1, _GREY_BYTES + _COLOUR_BYTES))

    middle, *further = map(at, _DEPTHS)
    read_fine = partial(_fine_of_cases, dataset.cases, window, cache)
    thumbnails = Thumbnails(*middle, read_fine, tuple(grey for grey, _ in further))
    listings = list(filter(None, map(cases.listing, range(len(dataset)))))
    sizes = np.array([listing.size for listing in listings], int).reshape(-1, 2)
    faults = {row: listing.faults for row, listing in enumerate(listings) if listing.faults}
    return Survey(sizes, [CASE] * len(dataset), thumbnails, counts, faults)


def _grey_and_colours(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    grey, colours = np.hsplit(pixels, [_GREY_BYTES])
    return grey.reshape(-1, SIDE, SIDE), colours.reshape(-1, COLOUR_SIDE, COLOUR_SIDE, 3)


def _fine_of_files(cases: list[Case], window: Window | None, cache: Cache, rows: list[int]) -> FineThumbnails:
    files = fine_thumbnail_records([cases[row].path for row in rows], window, cache)
    read_files([files], files.missing(), "Reading possible duplicates")
    for place, (row, path) in enumerate(zip(rows, files.paths, strict=True)):
        if path in files.faults:
            raise UnreadableImage(path, files.faults[path])
        if files.header(place)[1] != cases[row].digest:
            raise ChangedMeanwhile(path)
    places = {row: place for place, row in enumerate(rows)}
    return lambda row: [Image.frombytes("L", *files.read(places[row]))]


def _fine_of_cases(samples: list[Case], window: Window | None, cache: Cache, rows: list[int]) -> FineThumbnails:
    views = Views(ViewSettings(image_size=(FINE_SIDE, FINE_SIDE), window=window))
    cases = ImageCache([as_case_files(samples[row].input) for row in rows], views, cache)
    places = {digest: place for place, digest in enumerate(cases.digests)}
    for row in rows:
        if samples[row].digest not in places:
            raise ChangedMeanwhile(samples[row].path)

    def thumbnails(row: int) -> list[Image.Image]:
        start, end = cases.starts[places[samples[row].digest] :][:2].tolist()
        return [fine_thumbnail_of(cases.image(start + int(depth * (end - start)))) for depth in _DEPTHS]

    return thumbnails


def _guess(files: FileRecords, views_for: Callable[[np.ndarray], Views]) -> Views | None:
    """From the images that were surveyed before or, if those are the fewer, from some that are probed now."""
    rows = np.arange(len(files.paths))
    if 2 * len(files.missing()) > len(rows):
        rows = spread(rows, _IMAGES_TO_PROBE)
        read_files([files], rows, "Inspecting images")
    sizes = [size for size, digest in map(files.header, rows.tolist()) if digest]
    return views_for(np.resize(sizes, (len(files.paths), 2))) if sizes else None
