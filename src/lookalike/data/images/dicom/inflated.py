"""A deflated data set as a file that can be searched, since pydicom would inflate all of its frames in memory."""

import io
import sys
import zlib
from typing import Any, BinaryIO

from lookalike.data.images.tones import Refused

_PIECE = 2**20


class Inflated(io.RawIOBase):
    """What `packed` holds from where it stands. Only the latest piece is kept, so going back starts anew."""

    def __init__(self, packed: BinaryIO) -> None:
        self._packed, self._origin, self._at = packed, packed.tell(), 0
        self._rewind()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_END:
            self._inflate_to(sys.maxsize)
        self._at = offset + (0, self._at, self._start + len(self._piece))[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        done = 0
        while done < len(buffer):
            self._inflate_to(self._at)
            if not (part := self._piece[self._at - self._start :][: len(buffer) - done]):
                break
            buffer[done : done + len(part)] = part
            done, self._at = done + len(part), self._at + len(part)
        return done

    def _rewind(self) -> None:
        self._packed.seek(self._origin)
        self._inflater, self._start, self._piece = zlib.decompressobj(-zlib.MAX_WBITS), 0, memoryview(b"")

    def _inflate_to(self, at: int) -> None:
        if at < self._start:
            self._rewind()
        while at >= self._start + len(self._piece) and not self._inflater.eof:
            data = self._inflater.unconsumed_tail or self._packed.read(_PIECE)
            self._start += len(self._piece)
            self._piece = memoryview(self._inflater.decompress(data, _PIECE))
            if not data and not self._piece:
                raise Refused("truncated")
