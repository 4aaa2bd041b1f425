"""Telling a fault of a file from a passing fault of the machine.

An unreadable file is skipped, and the cache remembers why. A passing fault, such as a full disk, says nothing about
the file, so it must stop the command before any verdict is stored.
"""

import errno
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BufferedIOBase
from pathlib import Path
from typing import IO

from lookalike.errors import LookalikeError, Message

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
