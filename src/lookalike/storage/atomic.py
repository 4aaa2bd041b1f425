"""Atomic writes, which either complete or leave the old content in place. Only the owner can read what is written."""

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
FULL_DISK_ADVICE = (
    "The existing files are intact. Free some space and repeat the command, adding --resume if it was a training."
)
_PRIVATE_FILE, _PRIVATE_FOLDER, _GROUP_AND_OTHERS = 0o600, 0o700, 0o077
RUN_MARKER = "lookalike-run.json"
"""The name of the manifest file, whose presence marks a folder as a run."""


def make_private(path: Path) -> None:
    """Remove all permissions of other users from this file or folder, unless another user owns it."""
    status = path.stat()
    if status.st_mode & _GROUP_AND_OTHERS and os.name == "posix" and status.st_uid == os.geteuid():
        try:
            path.chmod(stat.S_IMODE(status.st_mode) & ~_GROUP_AND_OTHERS)
        except OSError:  # Disks such as exFAT have no permissions.
            if path.is_dir() and not is_unfinished(path):
                warn(f"The disk does not let {path} be made private, so other users may be able to read it.")


def private_folder(folder: Path, is_ours: bool = False) -> None:
    """Create a folder for outputs that only its owner can open.

    An existing folder is made private if it is empty, or if `is_ours` says that lookalike manages it, as it does a run.
    Any other folder belongs to the user and keeps its permissions.
    """
    try:
        _create_folder(folder)
        if is_ours or not any(folder.iterdir()):
            make_private(folder)
    except OSError as error:
        raise LookalikeError(f"Cannot write {folder}: {error.strerror}.") from error


def _create_folder(folder: Path) -> None:
    """Create a private folder, and make any missing parents private too, since folder names can be patients' ids."""
    if not folder.is_dir():
        if folder.parent != folder and not folder.parent.exists():
            _create_folder(folder.parent)
        folder.mkdir(_PRIVATE_FOLDER, exist_ok=True)


@contextmanager
def atomic_path(target: Path) -> Iterator[Path]:
    """Yield a temporary path at which to write a file or a new folder, and rename it to `target` if the block succeeds.

    A target with a suffix is taken to be a file. That file is created empty beforehand, so that it is private even
    while it is being written.
    """
    temporary = target.with_name(_unfinished_name() + target.suffix)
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
    """Yield a temporary path for a new folder, which replaces any existing folder `target` if the block succeeds.

    If the process is killed between the two renames, the old folder survives as `<target>.replaced`.
    """
    old = target.with_name(f"{target.name}.replaced")
    with atomic_path(target) as temporary:
        # `atomic_path` has created a file if the name has a suffix, but the caller needs a folder here.
        remove(temporary)
        yield temporary
        if target.exists():
            remove(old)
            target.rename(old)
    remove(old)


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """Yield a new private folder in `parent`, and delete it afterwards. `remove_unfinished` finds it after a kill."""
    private_folder(folder := parent / _unfinished_name())
    try:
        yield folder
    finally:
        remove(folder)


def _unfinished_name() -> str:
    return f".{uuid.uuid4().hex[:12]}.partial"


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
    """Return whether the path is the temporary file or folder of an atomic write that is running or was killed."""
    return bool(_UNFINISHED.fullmatch(path.name))


def remove_unfinished(folder: Path) -> None:
    """Delete the temporary files that killed writes left in the folder. The caller must be its only writer."""
    for path in filter(is_unfinished, list(folder.iterdir())):
        remove(path)


def refuse_existing(target: Path, overwrite: bool) -> None:
    if target.is_dir():
        raise LookalikeError(f"{target} is a folder. Give -o a file name.")
    if target.exists() and not overwrite:
        raise LookalikeError(f"{target} already exists. Choose another name, or pass --overwrite.")
