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


def unpacked(record: bytearray) -> tuple[Size, memoryview]:
    width, height, _ = _HEADER.unpack_from(record)
    return (width, height), memoryview(record)[_HEADER.size :]


def keep_readable(dataset: Dataset, file: RecordFile) -> list[int]:
    """Give the samples their digests, move the unreadable ones to `skipped`, and return the others' records."""
    indices, readable = [], []
    for index, sample in enumerate(dataset.samples):
        width, _, digest = _HEADER.unpack(file.read(index, _HEADER.size))
        if width:
            indices.append(index)
            readable.append(replace(sample, digest=digest.hex()))
        else:
            dataset.skipped[str(sample.path)] = file.read(index)[_HEADER.size :].decode()
    dataset.samples = readable
    return indices
