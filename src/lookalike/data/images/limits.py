"""How large an image may be, and how many large ones a process decodes at once."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from PIL import Image

from lookalike.data.images.tones import Refused

MAX_PIXELS = 80_000_000
TOO_LARGE = f"more than {MAX_PIXELS // 10**6} megapixels"
_SMALL = 2_000_000

# glibc keeps freed blocks of up to 32 MB for the thread that used them: a large image for each thread.
if Image.core.get_block_size() < 2**26:
    Image.core.set_block_size(2**26)


def check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise Refused(TOO_LARGE)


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
