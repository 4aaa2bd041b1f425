"""Strict settings, and how layers of them combine."""

from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError

from lookalike.errors import LookalikeError

Table = dict[str, Any]


class Settings(BaseModel):
    """Base of every settings class. They are frozen, an unknown key is an error, and `None` is left to the plan."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, frozen=True)


class PartSettings(Settings):
    """Base of a part's `Options`. An unknown key is an error. Each part gets a copy of its own."""

    model_config = ConfigDict(frozen=False)


class _FrozenDict(dict[str, Any]):
    def _refuse(self, *arguments: Any, **keywords: Any) -> Any:
        raise TypeError("Settings are frozen. Make a changed copy with `updated`.")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[type, tuple[Table]]:
        return _FrozenDict, (dict(self),)


def _frozen(table: Table) -> Table:
    return _FrozenDict({key: _frozen(value) if isinstance(value, dict) else value for key, value in table.items()})


FrozenTable = Annotated[Table, AfterValidator(_frozen)]
S = TypeVar("S", bound=Settings)


def updated(settings: S, **changes: Any) -> S:
    """A checked copy with other values."""
    return parse_settings(type(settings), dict(settings) | changes)


def parse_settings(kind: type[S], values: Mapping[str, Any], section: str = "") -> S:
    """Validate `values`, and name the first wrong key in one sentence."""
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(str(part) for part in (section, *problem["loc"]) if part != "")
        if problem["type"] == "extra_forbidden":
            owner: Any = kind
            for part in problem["loc"][:-1]:
                owner = owner.model_fields[part].annotation
            choices = (
                f"Choose from: {', '.join(owner.model_fields)}" if owner.model_fields else f"This {section} has none"
            )
            raise LookalikeError(f"Unknown setting {key}. {choices}.") from None
        raise LookalikeError(
            f"Setting {key} cannot be {problem['input']!r}: {problem['msg'].removeprefix('Value error, ')}."
        ) from None


def merge(*layers: Mapping[str, Any]) -> Table:
    """Combine nested settings; later layers win, and `None` changes nothing.

    A table that changes `name` replaces the earlier one, whose options were meant for another part. All backbones
    have the same options, so theirs stay.
    """
    merged: Table = {}
    for layer in layers:
        for key, value in layer.items():
            if isinstance(value, Mapping):
                earlier = merged.get(key)
                if not isinstance(earlier, dict) or (key != "backbone" and _renames(earlier, value)):
                    earlier = {}
                merged[key] = merge(earlier, value)
            elif value is not None:
                merged[key] = value
    return merged


def _renames(earlier: Mapping[str, Any], later: Mapping[str, Any]) -> bool:
    return "name" in earlier and later.get("name") not in (None, earlier["name"])


def nest(dotted: Mapping[str, Any]) -> Table:
    """Turn `{"head.dim": 64}` into `{"head": {"dim": 64}}`."""
    layers = []
    for key, value in dotted.items():
        for part in reversed(key.split(".")):
            value = {part: value}
        layers.append(value)
    return merge(*layers)


def flatten(table: Mapping[str, Any], prefix: str = "") -> Table:
    """The reverse of `nest`."""
    flat: Table = {}
    for key, value in table.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {prefix + key: value}
    return flat
