"""A cached record for each file of a data set: what was made of it, or why it cannot be read."""

import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from lookalike.console import progress_bar
from lookalike.data.dataset import Dataset
from lookalike.data.images.pictures import in_parallel, stamp
from lookalike.data.images.reader import Size, UnreadableImage
from lookalike.storage.record_file import RecordFile

# Width, height and the file's digest; then the content or, if the width is 0, why there is none.
_HEADER = struct.Struct("<II16s")

Describe = Callable[[Path], tuple[Size, str, bytes]]
"""From a file to a size, its digest and the content to keep."""


def stamps_of(paths: Sequence[Path]) -> list[list[object]]:
    return [[str(path), *stamp(path)] for path in paths]


def record_of(path: Path, describe: Describe) -> bytes:
    try:
        size, digest, content = describe(path)
    except UnreadableImage as error:
        return _HEADER.pack(0, 0, b"") + error.reason.encode()
    return _HEADER.pack(*size, bytes.fromhex(digest)) + content


def records_of(paths: Sequence[Path], describe: Describe, title: str) -> Iterator[bytes]:
    with progress_bar(title, len(paths)) as advance:
        for record in in_parallel(lambda path: record_of(path, describe), paths):
            yield record
            advance(1)


class FileRecords:
    """The records of the readable files among `paths`, by row."""

    def __init__(self, paths: Sequence[Path], file: RecordFile) -> None:
        self.digests: list[str] = []
        self.unreadable: dict[str, str] = {}
        """Path → reason."""
        self._file, self._indices = file, []
        for index, path in enumerate(paths):
            width, _, digest = _HEADER.unpack(file.read(index, _HEADER.size))
            if width:
                self._indices.append(index)
                self.digests.append(digest.hex())
            else:
                self.unreadable[str(path)] = file.read(index)[_HEADER.size :].decode()

    def read(self, row: int) -> tuple[Size, memoryview]:
        record = self._file.read(self._indices[row])
        return _HEADER.unpack_from(record)[:2], memoryview(record)[_HEADER.size :]

    def keep_readable(self, dataset: Dataset) -> None:
        """Give the samples their digests, and move the unreadable ones to `skipped`, so that its rows are ours."""
        readable = (sample for sample in dataset.samples if str(sample.path) not in self.unreadable)
        dataset.samples = [replace(one, digest=digest) for one, digest in zip(readable, self.digests, strict=True)]
        dataset.skipped |= self.unreadable
