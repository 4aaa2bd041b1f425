"""Byte strings in one file, each of which can be read alone."""

import os
import struct
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from lookalike.errors import LookalikeError
from lookalike.storage.atomic import atomic_path

_COUNT = struct.Struct("<q")


class RecordFile:
    """Byte strings, then their offsets, then their count. Read without mapping, so that memory stays flat."""

    def __init__(self, path: Path, lease: object = None) -> None:
        """`lease` is whatever must live for the file to stay."""
        self.path, self._lease = path, lease
        try:
            with path.open("rb") as file:
                file.seek(-_COUNT.size, os.SEEK_END)
                (count,) = _COUNT.unpack(file.read())
                index_start = file.seek(-_COUNT.size - 8 * (count + 1), os.SEEK_END)
                self._offsets = np.frombuffer(file.read(8 * (count + 1)), "<i8")
            if self._offsets[-1] != index_start:
                raise ValueError("the index does not match the size")
        except (OSError, ValueError, IndexError, OverflowError) as error:
            raise LookalikeError(f"The cache file {path} is damaged. Delete it, and it will be rebuilt.") from error

    def read(self, index: int, limit: int | None = None) -> bytearray:
        start, end = self._offsets[index : index + 2]
        record = bytearray(min(end - start, limit or end))
        with self.path.open("rb", buffering=0) as file:
            file.seek(start)
            file.readinto(record)
        return record


def write_records(path: Path, records: Iterable[bytes]) -> None:
    with atomic_path(path) as temporary, temporary.open("wb") as file:
        offsets = np.cumsum([0, *map(file.write, records)], dtype="<i8")
        file.write(offsets.tobytes() + _COUNT.pack(len(offsets) - 1))
        file.flush()
        os.fsync(file.fileno())
