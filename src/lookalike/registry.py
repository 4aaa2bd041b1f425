"""Parts by name."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, Generic, TypeVar

from lookalike.errors import LookalikeError
from lookalike.settings import parse_settings

T = TypeVar("T")


class Registry(Generic[T]):
    """The known heads, objectives or schedules. Each is a class with a nested `Options` settings class."""

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self._parts: dict[str, type[T]] = {}

    def register(self, name: str) -> Callable[[type[T]], type[T]]:
        def add(part: type[T]) -> type[T]:
            self._parts[name] = part
            return part

        return add

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self._parts))

    def __getitem__(self, name: str) -> type[T]:
        if name not in self._parts:
            raise LookalikeError(f"Unknown {self.kind} {name!r}. Choose from: {', '.join(self)}.")
        return self._parts[name]

    def options(self, table: Mapping[str, Any]) -> Any:
        """Validate a config table, `name` and options, against the part that it names."""
        part: Any = self[table.get("name", "")]
        return parse_settings(part.Options, {key: table[key] for key in table if key != "name"}, self.kind)
