"""Paths as another machine wrote them, of which only the ends can be compared with ours."""

from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

Item = TypeVar("Item")
Names = tuple[str, ...]
_MOST_NAMES = 64  # A long cell of free text must not cost the square of its slashes.


def names_in(path: str) -> Names:
    """Its folders and its file, with either kind of slash between them."""
    return tuple(name for name in path.replace("\\", "/").split("/") if name not in ("", "."))[-_MOST_NAMES:]


class PathEndings(Generic[Item]):
    def __init__(self, entries: Iterable[tuple[Names, Item]]) -> None:
        self._items: dict[Names, list[Item]] = {}
        for names, item in entries:
            for start in range(len(names)):
                self._items.setdefault(names[start:], []).append(item)

    def ending_with(self, names: Names) -> list[Item]:
        return self._items.get(names, [])

    def matches(self, names: Names) -> Iterator[tuple[Names, list[Item]]]:
        """Each ending of `names` that some paths share, the longest first, with their items."""
        return ((names[start:], found) for start in range(len(names)) if (found := self.ending_with(names[start:])))
