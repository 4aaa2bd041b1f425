"""Values that are computed from a gallery, and cached until it changes."""

import threading
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

T = TypeVar("T")


class Memo:
    """One value for each name. Threads that ask for the same one wait for a single computation."""

    def __init__(self) -> None:
        self._values: dict[str, tuple[Hashable, Any]] = {}
        self._locks: dict[str, threading.Lock] = defaultdict(threading.Lock)

    def get(self, name: str, key: Hashable, make: Callable[[], T]) -> T:
        """`make` runs again when the `key` differs from the last, such as a gallery's `state` or `version`."""
        with self._locks[name]:
            if name not in self._values or self._values[name][0] != key:
                self._values.pop(name, None)  # So that two large values are not held at once.
                self._values[name] = key, make()
            return self._values[name][1]
