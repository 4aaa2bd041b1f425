"""From the arguments of a public function to what the commands take."""

from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

AnyPath = str | Path


def options_from(kind: type, arguments: Mapping[str, Any]) -> Any:
    """The options dataclass `kind`, filled by name from a function's `locals()`."""
    return kind(**{field.name: arguments[field.name] for field in fields(kind) if field.name in arguments})
