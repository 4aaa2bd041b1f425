"""Finding parts by name, and importing the modules that hold a user's own parts."""

import importlib
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Generic, TypeVar

from lookalike.errors import LookalikeError
from lookalike.settings import Table, parse_settings

# --- Parts by name.

T = TypeVar("T")


class Registry(Generic[T]):
    """The known parts of one kind. Each is a class; a head, objective or schedule has a nested `Options` class."""

    def __init__(self, kind: str, base: type[T]) -> None:
        self.kind, self._base = kind, base
        self._parts: dict[str, type[T]] = {}

    def register(self, name: str) -> Callable[[type[T]], type[T]]:
        """A class decorator that makes the part known under `name`."""

        def add(part: type[T]) -> type[T]:
            self._parts[name] = self._checked(part, name)
            return part

        return add

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self._parts))

    def __getitem__(self, name: str) -> type[T]:
        if name in self._parts:
            return self._parts[name]
        # The name may come from a stored run, so the module is looked up but never imported.
        module, _, attribute = name.partition(":")
        if attribute and module in sys.modules:
            return self._checked(vars(sys.modules[module]).get(attribute), name)
        raise LookalikeError(
            f"Unknown {self.kind} {name!r}. Choose from: {', '.join(self)}. "
            "If it is your own, import its module first, or name the module with --plugin."
        )

    def options(self, table: Mapping[str, Any]) -> Any:
        """Validate a config table, `name` and options, against the part that it names."""
        part: Any = self[str(table.get("name", ""))]
        return parse_settings(part.Options, {key: table[key] for key in table if key != "name"}, self.kind)

    def complete(self, table: Mapping[str, Any]) -> Table:
        """The table with every default written out."""
        return {"name": table.get("name")} | self.options(table).model_dump(mode="json")

    def _checked(self, part: Any, name: str) -> type[T]:
        if not (isinstance(part, type) and issubclass(part, self._base)):
            raise LookalikeError(f"The {self.kind} {name!r} must be a subclass of {self._base.__name__}.")
        return part


# --- Importing a user's own parts. Only names from the command line come here, never those in a stored run.


def import_plugin(name: str) -> None:
    """A module's name or a `.py` file. The working folder is searched last, so that it shadows no package."""
    folder, module = (Path(name).expanduser().parent, Path(name).stem) if name.endswith(".py") else (Path(), name)
    if str(folder.absolute()) not in sys.path:
        sys.path.append(str(folder.absolute()))
    try:
        imported = importlib.import_module(module)
    except (ImportError, SyntaxError, TypeError, ValueError) as error:
        raise LookalikeError(f"Cannot import {name}: {error}.") from error
    if name.endswith(".py") and Path(imported.__file__ or "").resolve() != Path(name).expanduser().resolve():
        raise LookalikeError(f"{name} has the name of another module, {module}. Rename the file.")
