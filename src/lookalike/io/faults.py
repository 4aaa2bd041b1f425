"""Why a file is refused: damage, passing faults of the machine, and the limits of size."""

import errno
import os
import re
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BufferedIOBase
from pathlib import Path
from typing import IO

from PIL import Image

from lookalike.errors import LookalikeError, Message
from lookalike.io.raster import Refused

# --- Telling a fault of a file from a passing fault of the machine.
#
# An unreadable file is skipped, and the cache remembers why. A passing fault, such as a full disk, says nothing about
# the file, so it must stop the command before any verdict is stored.

NO_PIXELS = "a DICOM file without pixels"
NOT_AN_IMAGE = "not an image: "
"""Opens the reason for a file that is sound, but holds something else, such as a segmentation."""
# These come from the path itself, or from a seek to an offset in a damaged header. Every other system error may pass.
_ERRORS_OF_THE_FILE = {errno.ENOENT, errno.EACCES, errno.EPERM, errno.EISDIR, errno.ENOTDIR, errno.ELOOP}
_ERRORS_OF_THE_FILE |= {errno.ENAMETOOLONG, errno.EINVAL, errno.EOVERFLOW}
_FREE_MEMORY, _CHECK_DISK = "Free some memory", "Check the disk"
FIXES = {
    errno.EMFILE: "Raise the limit with `ulimit -n`",
    errno.ENFILE: "Close other programs",
    errno.ENOMEM: _FREE_MEMORY,
    errno.ENOSPC: "Free some space",
    errno.EDQUOT: "Free some space",
    errno.EIO: _CHECK_DISK,
    errno.ESTALE: _CHECK_DISK,
}
# Decoders that are written in C report a failed allocation in their own words.
_NO_MEMORY = re.compile(r"out.of.memory|(insufficient|not enough) memory|Z_MEM_ERROR|can't start new thread", re.I)


class PassingFault(LookalikeError):
    """The machine could not read a file that may well be sound."""


def is_no_fault(reason: str) -> bool:
    """Whether a file that was not read for this reason is sound, and only holds something else."""
    return reason == NO_PIXELS or reason.startswith(NOT_AN_IMAGE)


def stop_if_passing(error: BaseException, path: Path) -> None:
    """Call this before `error` is taken for damage to the file. Libraries wrap errors, so its causes count too."""
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, PassingFault):
            raise cause
        if found := _cause_and_fix(cause):
            text = f"{found[0]}. {found[1]}, and try again."
            message = Message.worded(f"Cannot read {path}: {text}", f"Cannot read a file: {text}")
            raise PassingFault(message) from error
        cause = cause.__cause__


def _cause_and_fix(error: BaseException) -> tuple[str, str] | None:
    if isinstance(error, ImportError):
        return f"a package is missing or broken ({error})", "Install it"
    if isinstance(error, OSError) and error.errno and error.errno in errno.errorcode:
        is_passing = error.errno not in _ERRORS_OF_THE_FILE
        return (os.strerror(error.errno), FIXES.get(error.errno, _CHECK_DISK)) if is_passing else None
    if isinstance(error, MemoryError) or _NO_MEMORY.search(str(error)):
        return "out of memory", _FREE_MEMORY
    # OpenSlide passes on the system's text without its number.
    return next(
        ((os.strerror(code), fix) for code, fix in FIXES.items() if str(error).endswith(os.strerror(code))), None
    )


@contextmanager
def using_temporary_folder() -> Iterator[None]:
    """Whatever the system refuses in this block is a fault of the temporary folder."""
    try:
        yield
    except OSError as error:
        raise PassingFault(
            Message(
                f"Cannot write to the temporary folder: {error.strerror}. "
                "Free some space there, or set TMPDIR to another folder, and try again."
            )
        ) from error


@contextmanager
def filling_temporary_file() -> Iterator[IO[bytes]]:
    """A nameless file that outlives the block, unless the block fails. Fill it with `write_at`."""
    with using_temporary_folder():
        file = tempfile.TemporaryFile()  # noqa: SIM115 (the caller closes it)
    try:
        yield file
    except BaseException:
        with suppress(OSError):
            file.close()
        raise


def write_at(file: IO[bytes], offset: int, content: bytes) -> None:
    """Flushes the temporary file, so that a full disk shows here and not when the file is read."""
    with using_temporary_folder():
        file.seek(offset)
        file.write(content)
        file.flush()


def temporary_copy(stream: IO[bytes] | BufferedIOBase) -> IO[bytes]:
    """The rest of a stream that can only be read forwards, in a nameless file. The caller closes it."""
    with filling_temporary_file() as file:
        while piece := stream.read(2**20):
            write_at(file, file.tell(), piece)
    file.seek(0)
    return file


# --- How large an image, a clip, a volume or a slide may be, and how many large images a process decodes at once.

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
