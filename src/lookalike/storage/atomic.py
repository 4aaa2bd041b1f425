"""Writes that either happen whole or leave the old content in place."""

import errno
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lookalike.errors import LookalikeError

_UNFINISHED = re.compile(r"\.[0-9a-f]{12}\.partial(\.\w+)?")
FULL_DISK = errno.ENOSPC, errno.EDQUOT
FULL_DISK_ADVICE = "What was there before is intact. Free some space and repeat the command, a training with --resume."


@contextmanager
def atomic_path(target: Path) -> Iterator[Path]:
    """Yield a temporary path to write a file or a new folder at; it becomes `target` if the block succeeds."""
    temporary = target.with_name(f".{uuid.uuid4().hex[:12]}.partial{target.suffix}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        yield temporary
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
