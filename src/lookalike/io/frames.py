"""Telling single images from multi-frame files and slides, and reading frames.

Each frame of a DICOM loop, an animation or a TIFF stack is read as if it were a separate image file. A video's
frames are sampled by their time, and `video.py` reads them.
"""

import io
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image

from lookalike.console import warn
from lookalike.errors import Message
from lookalike.io.faults import MAX_PIXELS, MOST_FRAMES, budget, check_frames, stop_if_passing
from lookalike.io.formats import DICOM_MARK_ENDS, tiff
from lookalike.io.formats.pillow import open_header
from lookalike.io.raster import Refused, Size, Unsupported, Window, in_each_window, on_white
from lookalike.io.reader import (
    ANIMATIONS,
    AnyImage,
    HeldImage,
    Source,
    is_dicom,
    opened,
    read_whole,
    reading,
    whole_image,
)
from lookalike.io.slides import SLIDE_SUFFIXES
from lookalike.io.video import Video, container_of
from lookalike.settings import Settings, parse_settings

ONE_IMAGE, FRAMES, VIDEO, SLIDE = "one image", "frames", "video", "slide"
HUGE_TIFF = "huge TIFF"
"""The layout of a tiled TIFF that comes from no known scanner, but is so large that it must be read as a slide."""
_HEAD_BYTES, _PNG_DEPTH_AT = 2**16, 24
_MAY_BE_ANIMATED = re.compile(rb"GIF8|\x89PNG|RIFF....WEBPVP8X|....ftyp", re.DOTALL)
# These patterns match the DICOM element Rows, and NumberOfFrames with any value but 1, in explicit or implicit little
# endian.
_ROWS = re.compile(rb"\x28\0\x10\0(US\x02\0|\x02\0\0\0)")
_SEVERAL_FRAMES = re.compile(rb"\x28\0\x08\0(IS.\0|.\0\0\0|UN)(?!1[ \0])", re.DOTALL)
_SLIDE_CLASS = b"1.2.840.10008.5.1.4.1.1.77.1.6"


def layout_of(image: AnyImage, asks_for_tiles: bool = False) -> str:
    """Return how a file is laid out: `ONE_IMAGE`, `FRAMES`, `VIDEO`, `SLIDE` or `HUGE_TIFF`. Only its header is read.

    A damaged file counts as one image. With `asks_for_tiles`, every tiled TIFF counts as a slide.
    """
    if isinstance(image, Path):
        if image.suffix.lower() in SLIDE_SUFFIXES and image.is_file():
            return SLIDE
    elif isinstance(image.content, Image.Image):
        return FRAMES if _is_whole_animation(image.content) else ONE_IMAGE
    source = image if isinstance(image, Path) else image.content
    # Opening a pipe would use up its content.
    if not (isinstance(source, bytes) or (isinstance(source, Path) and source.is_file())):
        return ONE_IMAGE
    try:
        with opened(source) as stream:
            return _layout_in(stream, asks_for_tiles)
    except Exception as error:
        stop_if_passing(error, Path(str(image)))
        return ONE_IMAGE  # The damage is reported when the pixels are read.


def is_slide(path: Path, asks_for_tiles: bool = False) -> bool:
    return layout_of(path, asks_for_tiles) in (SLIDE, HUGE_TIFF)


class _Arguments(Settings):
    window: Window | None


def read_image(path: str | Path, *, window: Sequence[float] | str | None = None) -> np.ndarray:
    """Read an image as a viewer would show it.

    Args:
        path: A DICOM file, or a picture such as a JPEG, PNG or TIFF.
        window: A centre and a width, such as `(40, 400)`, or up to three names such as `"brain,bone"`. They
            replace the window that a grey DICOM file states, or the value range of a grey image of more than 8 bits.

    Returns:
        The upright RGB pixels, as a uint8 array of shape (H, W, 3). If the file has several frames, this is the middle
        frame of a DICOM file or a video, and the first frame of any other file.
    """
    image = read_whole(Path(path), parse_settings(_Arguments, {"window": window}).window)
    warn_if_more_frames(Path(path))
    return np.array(image)


def warn_if_more_frames(path: Path) -> None:
    """Warn if the file has several frames. Functions that use only one frame of a file call this."""
    if layout_of(path) in (FRAMES, VIDEO):
        warn(Message("This file has several frames, and the result is for only one of them.", [path]))


def _is_whole_animation(image: Image.Image) -> bool:
    """Return whether a PIL image is an animation at its first frame. After a `seek`, it stands for one frame only."""
    return image.format in ANIMATIONS and getattr(image, "is_animated", False) and not image.tell()


def _layout_in(stream: BinaryIO, asks_for_tiles: bool) -> str:
    """Return the layout of an open file.

    The first bytes decide for most files, because parsing every header in a large folder would take minutes.
    """
    start = stream.read(DICOM_MARK_ENDS)
    if container_of(start):
        return VIDEO
    if is_dicom(start):
        head = start + stream.read(_HEAD_BYTES)
        if _ROWS.search(head) and not _SEVERAL_FRAMES.search(head) and _SLIDE_CLASS not in head:
            return ONE_IMAGE
        from lookalike.io.dicom.file import read_tags

        file = read_tags(stream)
        return SLIDE if file.is_slide else FRAMES if file.frames > 1 and not file.derived else ONE_IMAGE
    if re.match(tiff.SIGNATURE, start):
        pages = tiff.open_tiff(stream)
        first = pages.pages.first
        if tiff.is_from_scanner(pages) or (first.is_tiled and asks_for_tiles):
            return SLIDE
        if first.is_tiled and first.imagewidth * first.imagelength > MAX_PIXELS:
            return HUGE_TIFF
        tiff.check_is_one_image(pages, first)
        has_frames = first.imagedepth > 1 or len(list(islice(tiff.frame_pages(pages), 2))) > 1
        return FRAMES if has_frames else ONE_IMAGE
    if not _MAY_BE_ANIMATED.match(start) or (start.startswith(b"\x89PNG") and not _has_animation_chunk(stream)):
        return ONE_IMAGE
    stream.seek(0)
    return (
        FRAMES if start.startswith(b"\x89PNG") or _is_whole_animation(open_header(stream, *ANIMATIONS)) else ONE_IMAGE
    )


def _has_animation_chunk(stream: BinaryIO) -> bool:
    """Return whether a PNG file declares several frames, in an `acTL` chunk before its pixel data."""
    stream.seek(8)
    while (head := stream.read(12))[4:8] not in (b"IDAT", b"acTL", b""):
        stream.seek(int.from_bytes(head[:4]), 1)
    return head[4:8] == b"acTL" and int.from_bytes(head[8:]) > 1


def open_video(image: AnyImage) -> Video:
    """Open a file or bytes whose layout is `VIDEO`."""
    if isinstance(image, Path):
        return Video(image)
    assert isinstance(image.content, bytes)
    return Video(io.BytesIO(image.content))


@dataclass(frozen=True)
class _FrameReader:
    """An open multi-frame file: its number of frames, their size, and a function that reads a frame by index."""

    count: int
    size: Size
    read: Callable[[int, Window | None], Image.Image]


class Frames:
    """Reads the frames of a multi-frame file. Read them in order, since going back decodes an animation again."""

    def __init__(self, image: AnyImage) -> None:
        self.path, self._image = image if isinstance(image, Path) else Path(image.name), image
        self._lock, self._closing = threading.Lock(), ExitStack()
        self._open: _FrameReader | None = None
        with reading(self.path), _opened_frames(image) as frames:
            check_frames(self.path, frames.count, frames.size)
            self.count = frames.count

    def read(self, index: int, window: Window | None) -> Image.Image:
        """Return the frame at `index` as an upright RGB image.

        The file stays open until its last frame is read, so that its header is parsed only once.
        """
        with self._lock, reading(self.path):
            self._open = self._open or self._closing.enter_context(_opened_frames(self._image))
            try:
                return in_each_window(partial(self._open.read, index), window)
            finally:
                if index == self.count - 1:
                    self.close()

    def close(self) -> None:
        self._open = None
        self._closing.close()

    __del__ = close


@contextmanager
def _opened_frames(image: AnyImage) -> Iterator[_FrameReader]:
    source = image if isinstance(image, Path) else image.content
    if isinstance(source, Image.Image):
        try:
            yield _animation(source)
        finally:
            source.seek(0)  # Leave the caller's image at its first frame, as it was given.
        return
    assert isinstance(source, Source)
    with opened(source) as stream:
        start = stream.read(DICOM_MARK_ENDS)
        stream.seek(0)
        if is_dicom(start):
            yield _dicom_frames(stream)
        elif re.match(tiff.SIGNATURE, start):
            yield _tiff_stack(stream)
        else:
            animation = open_header(stream, *ANIMATIONS)
            if animation.format == "PNG" and start[_PNG_DEPTH_AT] == 16 and not animation.mode.startswith("I"):
                raise Unsupported("format: an animated PNG with colours of 16 bits")
            yield _animation(animation)


def _dicom_frames(stream: BinaryIO) -> _FrameReader:
    from lookalike.io.dicom import frame_raster
    from lookalike.io.dicom.file import read_tags

    file = read_tags(stream).indexed()
    size = file.tags.Columns, file.tags.Rows
    return _FrameReader(
        file.frames, size, lambda index, window: on_white(frame_raster(file, index, window).shown(window))
    )


def _tiff_stack(stream: BinaryIO) -> _FrameReader:
    file = tiff.open_tiff(stream)
    if (first := file.pages.first).imagedepth > 1:
        raise Unsupported("TIFF: a volume in a single page. Save it with a page for each slice")
    pages = list(islice(tiff.frame_pages(file), MOST_FRAMES + 1))
    if len(pages) <= MOST_FRAMES and tiff.has_lost_pages(file):
        raise Refused(f"truncated after {len(pages):,} frames")

    def read(index: int, window: Window | None) -> Image.Image:
        return on_white(tiff.read_page(file, pages[index], stream).shown(window))

    return _FrameReader(len(pages), (first.imagewidth, first.imagelength), read)


def _animation(image: Image.Image) -> _FrameReader:
    # Each frame is drawn over the previous frame, so all frames after a damaged frame are unreliable.
    first_damaged = count = getattr(image, "n_frames", 1)

    def read(index: int, window: Window | None) -> Image.Image:
        nonlocal first_damaged
        if index >= first_damaged:
            raise Refused("damaged or truncated: an earlier frame cannot be read")
        budget.reserve(*image.size)
        try:
            image.seek(index)
            image.load()
        except Exception as error:
            stop_if_passing(error, Path())
            first_damaged = index
            raise
        return whole_image(HeldImage("frame", image), window)

    return _FrameReader(count, image.size, read)
