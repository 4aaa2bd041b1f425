"""Registries that find a head, an objective, a schedule or a backbone family by name, and the import of plugins."""

import importlib
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Generic, TypeVar

from lookalike.errors import LookalikeError
from lookalike.settings import Table, parse_settings

T = TypeVar("T")


class Registry(Generic[T]):
    """The classes of one kind of part, such as all heads, by name.

    A head, an objective or a schedule declares its settings in a nested `Options` class.
    """

    def __init__(self, kind: str, base: type[T]) -> None:
        self.kind, self._base = kind, base
        self._parts: dict[str, type[T]] = {}

    def register(self, name: str) -> Callable[[type[T]], type[T]]:
        """Return a class decorator that registers the decorated class under `name`."""

        def add(part: type[T]) -> type[T]:
            self._parts[name] = self._checked(part, name)
            return part

        return add

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self._parts))

    def __getitem__(self, name: str) -> type[T]:
        if name in self._parts:
            return self._parts[name]
        # A name of the form `module:Class` may come from a stored run, which must not be able to run code. So the
        # module is used only if it is already imported.
        module, _, attribute = name.partition(":")
        if attribute and module in sys.modules:
            return self._checked(vars(sys.modules[module]).get(attribute), name)
        raise LookalikeError(
            f"Unknown {self.kind} {name!r}. Choose from: {', '.join(self)}. To use one that you wrote, name "
            "its module with --plugin, or in Python import its module first."
        )

    def options(self, table: Mapping[str, Any]) -> Any:
        """Return the validated `Options` of the part that a config table names.

        The table holds the part's `name` and the values of its options.
        """
        part: Any = self[str(table.get("name", ""))]
        return parse_settings(part.Options, {key: table[key] for key in table if key != "name"}, self.kind)

    def complete(self, table: Mapping[str, Any]) -> Table:
        """Return a part's config table with the default value of every missing option filled in."""
        return {"name": table.get("name")} | self.options(table).model_dump(mode="json")

    def _checked(self, part: Any, name: str) -> type[T]:
        if not (isinstance(part, type) and issubclass(part, self._base)):
            raise LookalikeError(f"The {self.kind} {name!r} must be a subclass of {self._base.__name__}.")
        return part


def import_plugin(name: str) -> None:
    """Import a module with a user's custom parts, given the module's name or the path of a `.py` file.

    The working folder, or the file's folder, is searched last, so that it shadows no installed package. Pass only names
    from the command line, never a name that is stored in a run.
    """
    folder, module = (Path(name).expanduser().parent, Path(name).stem) if name.endswith(".py") else (Path(), name)
    if str(folder.absolute()) not in sys.path:
        sys.path.append(str(folder.absolute()))
    try:
        imported = importlib.import_module(module)
    except (ImportError, SyntaxError, TypeError, ValueError) as error:
        raise LookalikeError(f"Cannot import {name}: {error}.") from error
    if name.endswith(".py") and Path(imported.__file__ or "").resolve() != Path(name).expanduser().resolve():
        raise LookalikeError(
            f"The plugin {name} has the same name as another Python module, {module}. Rename the file."
        )
