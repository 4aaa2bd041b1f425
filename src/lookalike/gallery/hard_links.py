"""Checking that a run's disk has hard links, without which its gallery cannot be written."""

import errno
import os
import tempfile
from pathlib import Path

from lookalike.errors import LookalikeError

# The error codes with which Linux, macOS, FUSE and Windows report that a disk has no hard links.
_UNSUPPORTED = errno.EPERM, errno.EACCES, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS, errno.EINVAL, errno.EMLINK


class NoHardLinks(LookalikeError):
    """Raised if a disk has no hard links, so that a gallery on it can be read but not written."""


def require_hard_links(run: Path) -> None:
    """Raise `NoHardLinks` unless a hard link can be made in the run's folder.

    Lance commits each version with a hard link, and LanceDB offers no other way on a local disk. Checking first stops a
    command before it has done any work.
    """
    try:
        with tempfile.TemporaryDirectory(prefix=".link-", dir=run) as folder:
            (file := Path(folder, "file")).touch()
            _link(file, run)
    except OSError as error:
        raise LookalikeError(f"Cannot write {run}: {error.strerror}.") from error


def _link(file: Path, run: Path) -> None:
    try:
        os.link(file, file.with_name("link"))
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        raise NoHardLinks(
            f"A gallery cannot be written in {run}: its disk has no hard links, like exFAT and some network disks. "
            "Move the run to a disk that has them, such as the system disk, and fill or change the gallery there. "
            "A finished gallery can be searched and served from any disk."
        ) from error
