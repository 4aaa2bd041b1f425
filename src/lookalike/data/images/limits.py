"""How large an image, a clip, a volume or a slide may be, and how many large images a process decodes at once."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from PIL import Image

from lookalike.data.images.tones import Refused
from lookalike.errors import LookalikeError, Message

MAX_PIXELS = 80_000_000
TOO_LARGE = f"more than {MAX_PIXELS // 10**6} megapixels"
MOST_FRAMES, MOST_SLICES, MOST_TILES, MOST_ARCHIVE_ROWS = 20_000, 100_000, 250_000, 2_000_000
MOST_PIXELS_OF_A_FILE = 20 * 10**9
"""In all frames or slices of a file together, or in the level of a slide that is searched for tissue."""
_SMALL = 2_000_000

# glibc keeps freed blocks of up to 32 MB for the thread that used them: a large image for each thread.
if Image.core.get_block_size() < 2**26:
    Image.core.set_block_size(2**26)


def check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise Refused(TOO_LARGE)


class PastLimit(LookalikeError):
    """A file is too large to work with. This stops the command, whereas a damaged file is skipped."""

    def __init__(self, path: Path, excess: str, fix: str) -> None:
        super().__init__(Message.worded(f"{path} {excess}. {fix}", f"The file {excess}. {fix}"))


def check_frames(path: Path, count: int, size: tuple[int, int], most: int = MOST_FRAMES, noun: str = "frames") -> None:
    """Call this with what the header claims, before anything is read or allocated."""
    fix = "Split it into several files."
    if count > most:
        raise PastLimit(path, f"has more than {most:,} {noun}, which is the limit for one file", fix)
    check_size(*size)
    if count * size[0] * size[1] > MOST_PIXELS_OF_A_FILE:
        limit = f"the limit of {MOST_PIXELS_OF_A_FILE // 10**9} gigapixels for one file"
        raise PastLimit(path, f"has {count:,} {noun} of {size[0]} × {size[1]} pixels, which is past {limit}", fix)


def check_slices(path: Path, count: int, size: tuple[int, int]) -> None:
    check_frames(path, count, size, MOST_SLICES, "slices")


class _Share(threading.local):
    pixels: int | None = None
    """None outside `PixelBudget.decoding`."""


class PixelBudget:
    """The large images that all threads decode at one time have no more than `total` pixels together."""

    def __init__(self, total: int, small: int) -> None:
        self._free, self._small = total, small
        self._share, self._freed, self._queue = _Share(), threading.Condition(), threading.Lock()

    @contextmanager
    def decoding(self) -> Iterator[None]:
        """What `reserve` takes is given back when the outermost of these blocks ends."""
        if self._share.pixels is not None:
            yield
            return
        self._share.pixels = 0
        try:
            yield
        finally:
            pixels, self._share.pixels = self._share.pixels, None
            if pixels:
                with self._freed:
                    self._free += pixels
                    self._freed.notify_all()

    def reserve(self, width: int, height: int) -> None:
        """Refuse an image that is too large, or wait for room. A block waits only once, so it cannot deadlock."""
        check_size(width, height)
        if (pixels := width * height) > self._small and self._share.pixels == 0:
            # The queue keeps middling images from overtaking a large one for ever.
            with self._queue, self._freed:
                self._freed.wait_for(lambda: self._free >= pixels)
                self._free -= pixels
                self._share.pixels = pixels


budget = PixelBudget(MAX_PIXELS, _SMALL)
