"""Files of records that are computed once, named by a hash of all that went into them."""

import hashlib
import json
import os
import shutil
import struct
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from platformdirs import user_cache_path

from lookalike.errors import LookalikeError
from lookalike.storage.atomic import atomic_path

# Part of every name: raise it when the same inputs would give other records.
_CACHE_VERSION = 1
_SPARE_BYTES = 500_000_000
_COUNT = struct.Struct("<q")


class RecordFile:
    """Byte strings, then their offsets, then their count. Read without mapping, so that memory stays flat."""

    def __init__(self, path: Path) -> None:
        self.path = path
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


class Cache:
    def __init__(self, folder: str | Path | None = None) -> None:
        self.folder = Path(folder or os.environ.get("LOOKALIKE_CACHE") or user_cache_path("lookalike")).expanduser()
        try:
            # Private, since it holds copies of the images.
            self.folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        except OSError as error:
            raise LookalikeError(f"Cannot use the cache {self.folder}: {error.strerror}. Set --cache-dir.") from error

    def path(self, kind: str, *inputs: object) -> Path:
        key = hashlib.sha256(json.dumps([_CACHE_VERSION, *inputs], sort_keys=True).encode()).hexdigest()
        return self.folder / f"{kind}-{key[:32]}"

    def free_bytes(self) -> int:
        return shutil.disk_usage(self.folder).free - _SPARE_BYTES

    def fill(self, path: Path, records: Iterable[bytes]) -> RecordFile:
        """Open `path`. Only if it is missing is `records` consumed, so pass a generator."""
        if not path.exists():
            with atomic_path(path) as temporary, temporary.open("wb") as file:
                offsets = np.cumsum([0, *map(file.write, records)], dtype="<i8")
                file.write(offsets.tobytes() + _COUNT.pack(len(offsets) - 1))
        return RecordFile(path)
