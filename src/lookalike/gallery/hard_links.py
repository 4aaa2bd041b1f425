"""Lance commits a version by making a hard link, for every kind of local address. LanceDB offers no other way."""

import errno
import os
import tempfile
from pathlib import Path

from lookalike.errors import LookalikeError

# Linux, macOS, FUSE and Windows each say it in their own way.
_UNSUPPORTED = errno.EPERM, errno.EACCES, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS, errno.EINVAL, errno.EMLINK


class NoHardLinks(LookalikeError):
    """The disk can hold a gallery, but not change one."""


def require_hard_links(run: Path) -> None:
    """Try it in `run`, so that a command stops before it has done any work."""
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
            "Move the run to a disk that has them, such as the system's own, and fill or change the gallery there. "
            "A finished gallery can be searched and served from any disk."
        ) from error
