"""The survey of a data set, which reads each case's size, format, digest and thumbnails.

The survey does not depend on a model's image size, so the duplicates and splits that are based on it do not either.
"""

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
    evenly_spaced,
    fine_thumbnail_of,
    fine_thumbnail_records,
    read_files,
    thumbnail_of,
    thumbnail_records,
)
from lookalike.data.cases import as_case_files
from lookalike.data.dataset import Case, Dataset
from lookalike.data.planes import VolumeFacts
from lookalike.data.views import Views, ViewSettings
from lookalike.io.raster import Window
from lookalike.io.reader import UnreadableImage
from lookalike.storage.cache import Cache

CASE = "case"
"""The format name that the survey reports for a case of many images."""
_GREY_BYTES, _COLOUR_BYTES = SIDE**2, 3 * COLOUR_SIDE**2
_IMAGES_TO_PROBE = 64
_DEPTHS = (1 / 2, 1 / 4, 3 / 4)
"""Cases are compared by their images at these fractions of their length. The middle image comes first."""

ViewsFor = Views | Callable[[np.ndarray], Views]
"""A model's `Views`, or a function that chooses them from the images' widths and heights, of shape (N, 2)."""


@dataclass(frozen=True)
class Survey:
    """What the survey found, with one row for each readable case of the data set."""

    sizes: np.ndarray
    """The width and height of each case's image in pixels, with the shape (N, 2)."""
    formats: list[str]
    thumbnails: Thumbnails
    counts: np.ndarray
    """The number of images in each case."""
    faults: dict[int, Sequence[str]]
    """The problems with a case's geometry, such as missing slices, by row. Cases without problems are left out."""
    volumes: Sequence[VolumeFacts] = ()
    """The volumes of each case. It is empty for a data set of single images."""


def survey(dataset: Dataset, window: Window | None, cache: Cache, views: ViewsFor | None = None) -> Survey:
    """Read the size, format and thumbnails of every case, set its digest, and move unreadable cases to
    `dataset.skipped`.

    With `views`, any image that has to be decoded is also put into the image cache, which saves decoding it again. That
    does not change the result.
    """
    if are_cases(dataset.inputs()):
        result = _survey_cases(dataset, window, cache)
    else:
        result = _survey_files(dataset, window, cache, views)
    dataset.count_passed_over()
    return result


def _survey_files(dataset: Dataset, window: Window | None, cache: Cache, views: ViewsFor | None) -> Survey:
    """Survey a data set of single images. One decoding of a file gives both its thumbnail and its reduced image."""
    paths = [case.path for case in dataset.cases]
    files = thumbnail_records(paths, window, cache)
    if (
        views
        and len(files.missing())
        and (likely_views := views if isinstance(views, Views) else _guess_views(files, views))
    ):
        read_images([files, reduced_images(paths, likely_views, cache)], files.missing())
    read_files([files], files.missing(), "Inspecting images")
    readable = ReadableRecords(files)
    dataset.set_digests(readable.digests, readable.unreadable)
    pixels = np.empty((len(dataset), _GREY_BYTES + _COLOUR_BYTES), np.uint8)
    sizes, formats = np.empty((len(dataset), 2), int), []
    for row in range(len(dataset)):
        sizes[row], content = readable.read(row)
        pixels[row] = content[: pixels.shape[1]]
        formats.append(sys.intern(str(content[pixels.shape[1] :], "utf-8")))
    read_fine = partial(_fine_of_files, dataset.cases, window, cache)
    return Survey(sizes, formats, Thumbnails(*_grey_and_colours(pixels), read_fine), np.ones(len(dataset), int), {})


def _survey_cases(dataset: Dataset, window: Window | None, cache: Cache) -> Survey:
    """Survey a data set whose cases have many images.

    Every image is read, because blank images are left out of a case, and that decides which images lie at `_DEPTHS`.
    """
    images = images_of(dataset.cases, Views(ViewSettings(image_size=(SIDE, SIDE), window=window)), cache)
    images.keep_readable(dataset)
    counts = np.diff(images.starts)

    def thumbnails_at(depth: float) -> tuple[np.ndarray, np.ndarray]:
        numbers = images.starts[:-1] + (depth * counts).astype(int)
        pixels = np.frombuffer(b"".join(thumbnail_of(images.image(number)) for number in numbers.tolist()), np.uint8)
        return _grey_and_colours(pixels.reshape(-1, _GREY_BYTES + _COLOUR_BYTES))

    middle, *further = map(thumbnails_at, _DEPTHS)
    read_fine = partial(_fine_of_cases, dataset.cases, window, cache)
    thumbnails = Thumbnails(*middle, read_fine, tuple(grey for grey, _ in further))
    listings = list(filter(None, map(images.listing, range(len(dataset)))))
    sizes = np.array([listing.size for listing in listings], int).reshape(-1, 2)
    faults = {row: listing.faults for row, listing in enumerate(listings) if listing.faults}
    return Survey(sizes, [CASE] * len(dataset), thumbnails, counts, faults, [listing.volumes for listing in listings])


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


def _fine_of_cases(cases: list[Case], window: Window | None, cache: Cache, rows: list[int]) -> FineThumbnails:
    views = Views(ViewSettings(image_size=(FINE_SIDE, FINE_SIDE), window=window))
    images = ImageCache([as_case_files(cases[row].input) for row in rows], views, cache)
    places = {digest: place for place, digest in enumerate(images.digests)}
    for row in rows:
        if cases[row].digest not in places:
            raise ChangedMeanwhile(cases[row].path)

    def thumbnails(row: int) -> list[Image.Image]:
        start, end = images.starts[places[cases[row].digest] :][:2].tolist()
        return [fine_thumbnail_of(images.image(start + int(depth * (end - start)))) for depth in _DEPTHS]

    return thumbnails


def _guess_views(files: FileRecords, views_for: Callable[[np.ndarray], Views]) -> Views | None:
    """Guess the model's views before all image sizes are known. Return None if no sampled image is readable.

    If at least half of the files were surveyed before, their sizes are used. Otherwise a sample of the files is read.
    """
    rows = np.arange(len(files.paths))
    if 2 * len(files.missing()) > len(rows):
        rows = evenly_spaced(rows, _IMAGES_TO_PROBE)
        read_files([files], rows, "Inspecting images")
    sizes = [size for size, digest in map(files.header, rows.tolist()) if digest]
    return views_for(np.resize(sizes, (len(files.paths), 2))) if sizes else None
