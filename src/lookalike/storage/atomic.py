"""Writes that either happen whole or leave the old content in place. Only its owner can read what is written."""

import errno
import os
import re
import shutil
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lookalike.console import warn
from lookalike.errors import LookalikeError

_UNFINISHED = re.compile(r"\.[0-9a-f]{12}\.partial(\.\w+)?")
FULL_DISK = errno.ENOSPC, errno.EDQUOT
FULL_DISK_ADVICE = "What was there before is intact. Free some space and repeat the command, a training with --resume."
_PRIVATE_FILE, _PRIVATE_FOLDER, _GROUP_AND_OTHERS = 0o600, 0o700, 0o077
RUN_MARKER = "lookalike-run.json"
"""The file that marks a folder as a run."""


def make_private(path: Path) -> None:
    """Take all rights to this file or folder from other users. One that belongs to another user is left alone."""
    status = path.stat()
    if status.st_mode & _GROUP_AND_OTHERS and os.name == "posix" and status.st_uid == os.geteuid():
        try:
            path.chmod(stat.S_IMODE(status.st_mode) & ~_GROUP_AND_OTHERS)
        except OSError:  # Disks such as exFAT have no permissions.
            if path.is_dir() and not is_unfinished(path):
                warn(f"The disk does not let {path} be made private, so other users may be able to read it.")


def private_folder(folder: Path, is_ours: bool = False) -> None:
    """Create a private folder for outputs.

    An existing folder becomes private if it is empty or `is_ours`, as a run is. Any other folder is the user's and
    keeps its permissions.
    """
    try:
        _create_folder(folder)
        if is_ours or not any(folder.iterdir()):
            make_private(folder)
    except OSError as error:
        raise LookalikeError(f"Cannot write {folder}: {error.strerror}.") from error


def _create_folder(folder: Path) -> None:
    """Its missing parents are private too, since the names of the folders in them can be patients' ids."""
    if not folder.is_dir():
        if folder.parent != folder and not folder.parent.exists():
            _create_folder(folder.parent)
        folder.mkdir(_PRIVATE_FOLDER, exist_ok=True)


@contextmanager
def atomic_path(target: Path) -> Iterator[Path]:
    """Yield a temporary path to write a file or a new folder at; it becomes `target` if the block succeeds.

    A target with a suffix is a file. It is created empty, so that it is private while it is written too.
    """
    temporary = target.with_name(f".{uuid.uuid4().hex[:12]}.partial{target.suffix}")
    try:
        _create_folder(target.parent)
        # Older releases left runs open to other users. A run's own files lie at most one folder deep.
        for folder in target.absolute().parents[:2]:
            if (folder / RUN_MARKER).exists():
                make_private(folder)
        if target.suffix:
            temporary.touch(_PRIVATE_FILE)
        yield temporary
        make_private(temporary)
        temporary.replace(target)
    except OSError as error:
        advice = f" {FULL_DISK_ADVICE}" if error.errno in FULL_DISK else ""
        raise LookalikeError(f"Cannot write {target}: {error.strerror or error}.{advice}") from error
    finally:
        if os.path.lexists(temporary):
            remove(temporary)


@contextmanager
def replacing_folder(target: Path) -> Iterator[Path]:
    """As `atomic_path`, but the folder may exist. If we are killed between the two renames, it is in `….replaced`."""
    old = target.with_name(f"{target.name}.replaced")
    with atomic_path(target) as temporary:
        remove(temporary)  # This is a folder even if its name has a suffix.
        yield temporary
        if target.exists():
            remove(old)
            target.rename(old)
    remove(old)


def write_bytes(target: Path, content: bytes) -> None:
    with atomic_path(target) as temporary, temporary.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def write_text(target: Path, text: str) -> None:
    # A file name that is not valid Unicode must survive the round trip.
    write_bytes(target, text.encode("utf-8", "surrogateescape"))


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def is_unfinished(path: Path) -> bool:
    """Whether it is a write of ours that has not ended, or was killed."""
    return bool(_UNFINISHED.fullmatch(path.name))


def remove_unfinished(folder: Path) -> None:
    """Only for the folder's one writer."""
    for path in filter(is_unfinished, list(folder.iterdir())):
        remove(path)


def refuse_existing(target: Path, overwrite: bool) -> None:
    if target.is_dir():
        raise LookalikeError(f"{target} is a folder. Give -o a file name.")
    if target.exists() and not overwrite:
        raise LookalikeError(f"{target} already exists. Choose another name, or pass --overwrite.")
