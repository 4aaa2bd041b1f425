"""Why a file cannot be read: damage, a passing fault of the machine, or a limit on its size.

A damaged file is skipped, and the cache remembers why. A passing (transient) fault, such as a full disk, says nothing
about the file, so it must stop the command before the file is recorded as damaged.
"""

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

NO_PIXELS = "a DICOM file without pixels"
NOT_AN_IMAGE = "not an image: "
"""The start of the reason for skipping an intact file that holds something else, such as a DICOM segmentation."""
# These errors come from the path itself, or from a seek to an offset in a damaged header. Any other system error may be
# temporary.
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
"""The advice to give the user for each system error number that indicates a fault of the machine."""
# Libraries that are written in C report a failed allocation in their own words.
_NO_MEMORY = re.compile(
    r"out.of.memory|(insufficient|not enough) memory|Z_MEM_ERROR|can't start new thread|bad.alloc"
    r"|(can't|cannot|failed to) allocate (memory|\d+ bytes)",
    re.I,
)

MAX_PIXELS = 80_000_000
TOO_LARGE = f"more than {MAX_PIXELS // 10**6} megapixels"
MOST_FRAMES, MOST_SLICES, MOST_TILES, MOST_ARCHIVE_ROWS = 20_000, 100_000, 250_000, 2_000_000
MOST_PIXELS_OF_A_FILE = 20 * 10**9
"""The limit on the pixels in all frames or slices of one file, and in the slide level that is searched for tissue."""
_PIXELS_OF_A_SMALL_IMAGE = 2_000_000


class PassingFault(LookalikeError):
    """A file could not be read, or a network traced, because of a temporary problem such as a full disk."""


def is_intact_non_image(reason: str) -> bool:
    """Return whether this reason for skipping a file means that the file is intact, but holds no ordinary image."""
    return reason == NO_PIXELS or reason.startswith(NOT_AN_IMAGE)


def stop_if_passing(error: BaseException, path: Path) -> None:
    """Raise `PassingFault` if `error` is a temporary problem of the machine, and otherwise do nothing.

    Call this before treating an error as damage to the file. Libraries wrap errors, so the error's causes are checked
    too.
    """
    if fault := next((cause for cause in _causes(error) if isinstance(cause, PassingFault)), None):
        raise fault
    if diagnosis := passing_fault_in(error):
        text = f"{diagnosis[0]}. {diagnosis[1]}, and try again."
        raise PassingFault(Message.worded(f"Cannot read {path}: {text}", f"Cannot read a file: {text}")) from error


def passing_fault_in(error: BaseException) -> tuple[str, str] | None:
    """Return a description and a remedy if the error, or one of its causes, is a problem of the machine."""
    return next(filter(None, map(_cause_and_fix, _causes(error))), None)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _cause_and_fix(error: BaseException) -> tuple[str, str] | None:
    """Return a description and a remedy if the error is a problem of the machine, and otherwise None."""
    if isinstance(error, ImportError):
        return f"a package is missing or broken ({error})", "Install that package"
    if isinstance(error, OSError) and error.errno and error.errno in errno.errorcode:
        is_passing = error.errno not in _ERRORS_OF_THE_FILE
        return (os.strerror(error.errno), FIXES.get(error.errno, _CHECK_DISK)) if is_passing else None
    if isinstance(error, MemoryError) or _NO_MEMORY.search(str(error)):
        return "out of memory", _FREE_MEMORY
    # OpenSlide reports the text of a system error, but not its number.
    return next(
        ((os.strerror(code), fix) for code, fix in FIXES.items() if str(error).endswith(os.strerror(code))), None
    )


@contextmanager
def using_temporary_folder() -> Iterator[None]:
    """Report any `OSError` in this block as a `PassingFault` about writing to the temporary folder."""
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
    """Yield an anonymous temporary file to fill with `write_at`. The file stays open unless the block raises."""
    with using_temporary_folder():
        file = tempfile.TemporaryFile()  # noqa: SIM115 (the caller closes it)
    try:
        yield file
    except BaseException:
        with suppress(OSError):
            file.close()
        raise


def write_at(file: IO[bytes], offset: int, content: bytes) -> None:
    """Write to a temporary file and flush it, so that a full disk is reported now and not when the file is read."""
    with using_temporary_folder():
        file.seek(offset)
        file.write(content)
        file.flush()


def temporary_copy(stream: IO[bytes] | BufferedIOBase) -> IO[bytes]:
    """Copy the remainder of a stream into a seekable temporary file, and return that file. The caller closes it."""
    with filling_temporary_file() as file:
        while piece := stream.read(2**20):
            write_at(file, file.tell(), piece)
    file.seek(0)
    return file


# glibc keeps freed blocks of up to 32 MB for the thread that used them, so each thread would retain the memory of a
# large image. Larger blocks go back to the system.
if Image.core.get_block_size() < 2**26:
    Image.core.set_block_size(2**26)


def check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise Refused(TOO_LARGE)


class PastLimit(LookalikeError):
    """A file exceeds a size limit. This error stops the command, whereas a damaged file is only skipped."""

    def __init__(self, path: Path, excess: str, fix: str) -> None:
        super().__init__(Message.worded(f"{path} {excess}. {fix}", f"The file {excess}. {fix}"))


def check_frames(path: Path, count: int, size: tuple[int, int], most: int = MOST_FRAMES, noun: str = "frames") -> None:
    """Refuse a file that has too many frames or pixels.

    Call this with the count and size from the file's header, before any pixels are read or allocated.
    """
    fix = "Split it into several files."
    if count > most:
        raise PastLimit(path, f"has more than {most:,} {noun}, which is the limit for one file", fix)
    check_size(*size)
    if count * size[0] * size[1] > MOST_PIXELS_OF_A_FILE:
        limit = f"the limit of {MOST_PIXELS_OF_A_FILE // 10**9} gigapixels for one file"
        raise PastLimit(path, f"has {count:,} {noun} of {size[0]} × {size[1]} pixels, which is past {limit}", fix)


def check_slices(path: Path, count: int, size: tuple[int, int]) -> None:
    check_frames(path, count, size, MOST_SLICES, "slices")


class _ThreadShare(threading.local):
    pixels: int | None = None
    """The number of pixels that this thread has reserved, or None outside a `PixelBudget.decoding` block."""


class PixelBudget:
    """Limits memory use: the large images that all threads are decoding may total at most `total` pixels.

    Images of up to `small` pixels are not counted.
    """

    def __init__(self, total: int, small: int) -> None:
        self._free, self._small = total, small
        self._share, self._freed, self._queue = _ThreadShare(), threading.Condition(), threading.Lock()

    @contextmanager
    def decoding(self) -> Iterator[None]:
        """Mark a block that decodes an image. Its reserved pixels are released when the outermost block ends."""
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
        """Wait until the budget has room for an image of this size. Refuse an image that is too large to read at all.

        A thread reserves at most once in a `decoding` block, so threads cannot deadlock.
        """
        check_size(width, height)
        if (pixels := width * height) > self._small and self._share.pixels == 0:
            # Threads wait in a queue, so that medium-sized images cannot keep overtaking a large image.
            with self._queue, self._freed:
                self._freed.wait_for(lambda: self._free >= pixels)
                self._free -= pixels
                self._share.pixels = pixels


budget = PixelBudget(MAX_PIXELS, _PIXELS_OF_A_SMALL_IMAGE)
