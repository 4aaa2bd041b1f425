"""Noticing that a file has changed, without reading it."""

from pathlib import Path


def file_stamp(file: Path) -> tuple[int, int, int]:
    """Return a file's size and time stamps, which change whenever the file does. A missing file raises `OSError`."""
    status = file.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns
