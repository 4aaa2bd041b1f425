"""A case's own files, as long as they are the ones that were indexed."""

from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from lookalike.data.cases.contents import Contents, Part, contents_of
from lookalike.data.cases.stack import Stack, stamp_of
from lookalike.data.images.archives import file_of
from lookalike.data.images.pictures import digest_of
from lookalike.data.images.reader import Source, UnreadableImage
from lookalike.errors import LookalikeError, Message
from lookalike.gallery.case import Case, NoSuchCase
from lookalike.gallery.store import Gallery

# A query and a case, with room for the next. Each may hold a slab of its volume.
_OPEN_CASES = 3


class CaseFiles:
    def __init__(self, gallery: Gallery) -> None:
        self._gallery, self._opened = gallery, lru_cache(_OPEN_CASES)(_opened)

    def preview(self, stored_id: str) -> bytes:
        if (preview := self._gallery.preview(stored_id)) is None:
            raise NoSuchCase
        return preview

    def source(self, case: Case) -> tuple[Source, bool]:
        """The file of a single image, or else the preview; and whether it is the latter."""
        with suppress(UnreadableImage):
            is_there = not case.images and file_of(file := Path(case.path)).is_file()
            if is_there and (str(stamp_of(file)) == case.stamp or digest_of(file) == case.digest):
                return file, False
        return self.preview(case.id), True

    def contents(self, case: Case) -> Contents | None:
        """Of a case of many images. They stay open, so that a step to the next slice reads only that."""
        if not isinstance(stack := case.item, Stack):
            return None
        stamp = str(stack.stamp())
        return self._opened(stack, stamp, None if stamp == case.stamp else case.digest)


def part_of(contents: Contents, number: int) -> Part:
    if not 0 <= number < len(contents.parts):
        raise LookalikeError(Message(f"The case has only {len(contents.parts):,} images."))
    return contents.parts[number]


def _opened(stack: Stack, stamp: str, digest: str | None) -> Contents | None:
    """The stamp only keys the cache."""
    return contents_of(stack) if digest is None or stack.digest() == digest else None
