"""Reading an image and shrinking it for a model. All callers do so here, so an image always gives the same pixels."""

import hashlib
import io
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, groupby
from pathlib import Path
from typing import BinaryIO, Protocol, TypeVar

import numpy as np
from PIL import Image

from lookalike.io.archives import file_of
from lookalike.io.faults import budget, stop_if_passing
from lookalike.io.frames import FRAMES, Frames, layout_of
from lookalike.io.raster import Window
from lookalike.io.reader import AnyImage, HeldImage, Size, Source, UnreadableImage, decode_stream, opened, whole_image
from lookalike.io.stamps import file_stamp
from lookalike.io.video import seconds_of

S = TypeVar("S")
T = TypeVar("T")
_FILES_IN_A_TASK, _PREVIEW_SIDE, _BYTES_IN_A_READ = 8, 320, 2**18


class Reducer(Protocol):
    """The part of a model's `Views` that reading needs: the grey window, and how far to shrink an image."""

    window: Window | None

    def scale(self, size: Size) -> float: ...

    def reduce(self, image: Image.Image, whole: Size | None = None) -> Image.Image: ...


@dataclass(frozen=True)
class Picture:
    """An image that has been shrunk for a model, with the digest and the original size of its file."""

    path: Path
    digest: str
    size: Size
    """The width and height of the image before it was shrunk."""
    reduced: Image.Image
    derived: str = ""
    """For a derived object such as a DICOM segmentation, the reason why data sets skip it. Otherwise it is empty."""


def read_picture(image: AnyImage, views: Reducer) -> Picture:
    """Read an image from a file or from memory, and shrink it for a model. An array or PIL image gets no digest."""
    if isinstance(image, Path):
        return picture_of(image, image, views)
    if isinstance(image.content, bytes):
        return picture_of(image.content, Path(image.name), views)
    whole = whole_image(image, views.window)
    return Picture(Path(image.name), "", whole.size, views.reduce(whole))


def picture_of(source: Source, path: Path, views: Reducer) -> Picture:
    """Decode a file or its bytes, and shrink the image for a model. `path` names the image in the result and errors."""
    with opened(source) as stream:
        with budget.decoding():
            decoded = decode_stream(stream, path, views.window, views.scale)
            size, reduced, derived = decoded.size, views.reduce(decoded.image, decoded.size), decoded.derived
            del decoded  # Free the full-size image before the pixel budget admits another.
        return Picture(path, _digest(stream), size, reduced, derived)


def as_jpeg(image: Image.Image, side: int = _PREVIEW_SIDE) -> bytes:
    """Encode an image as a JPEG of at most `side` pixels a side, without any metadata of the original file."""
    small = image.copy()
    small.thumbnail((side, side))
    small.info = {}
    content = io.BytesIO()
    small.save(content, "JPEG", quality=90)
    return content.getvalue()


def digest_of(source: Source) -> str:
    """Return the digest of a file's content: the first 32 hexadecimal digits of its SHA-256 hash."""
    with opened(source) as stream:
        return _digest(stream)


def held_digest(image: HeldImage) -> str:
    """Return the digest of an image in memory.

    Bytes get the same digest as the file that they came from. An array or PIL image gets a hash of the pixel values of
    all its frames.
    """
    content = image.content
    if isinstance(content, bytes):
        return digest_of(content)
    digest = hashlib.sha256()
    if isinstance(content, np.ndarray):
        digest.update(repr((content.shape, content.dtype.str)).encode() + content.tobytes())
        return digest.hexdigest()[:32]
    frames = Frames(image) if layout_of(image) == FRAMES else None
    for index in range(frames.count if frames else 1):
        with suppress(UnreadableImage):
            frame = frames.read(index, None) if frames else content
            digest.update(repr((frame.size, frame.mode, frame.getpalette())).encode() + frame.tobytes())
    return digest.hexdigest()[:32]


def _digest(stream: BinaryIO) -> str:
    stream.seek(0)
    digest = hashlib.sha256()
    while piece := stream.read(_BYTES_IN_A_READ):
        digest.update(piece)
    return digest.hexdigest()[:32]


def in_parallel(read: Callable[[S], T], paths: Sequence[S]) -> Iterator[T]:
    """Yield `read(path)` for each path in order, using threads. Paths are taken in chunks, which bounds memory use."""
    threads = min(8, os.cpu_count() or 1)
    with ThreadPoolExecutor(threads) as pool:
        for start in range(0, len(paths), chunk := 4 * threads * _FILES_IN_A_TASK):
            tasks = _tasks(paths[start : start + chunk])
            yield from chain.from_iterable(pool.map(lambda task: list(map(read, task)), tasks))


def _tasks(paths: Sequence[S]) -> Iterator[list[S]]:
    """Divide paths among threads. Consecutive frames of a video stay together, since they are decoded in order."""

    def task_of(place: int) -> Path | int:
        path = paths[place]
        return path.parent if isinstance(path, Path) and seconds_of(path) is not None else place // _FILES_IN_A_TASK

    return ([paths[place] for place in places] for _, places in groupby(range(len(paths)), task_of))


def stamp(path: Path) -> list[int]:
    """Return the `file_stamp` of the file that holds an image, or `[]` if that file is missing."""
    try:
        return list(file_stamp(file_of(path)))
    except OSError as error:
        stop_if_passing(error, path)
        return []
