"""The base classes of validated settings, and functions that merge nested tables of settings."""

from collections.abc import Mapping
from typing import Annotated, Any, TypeVar, get_args

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError

from lookalike.errors import LookalikeError

Table = dict[str, Any]


class Settings(BaseModel):
    """The base of every settings class.

    Settings are immutable, and an unknown key is an error. A value of `None` usually means that the value is chosen
    automatically when the training is planned.
    """

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, frozen=True)


class PartSettings(Settings):
    """The base of the `Options` class of a head, an objective or a schedule.

    An unknown key is an error. The options are mutable, because each part receives a separate copy.
    """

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
    """Return a validated copy of `settings` in which the given fields have new values."""
    return parse_settings(type(settings), dict(settings) | changes)


def parse_settings(kind: type[S], values: Mapping[str, Any], section: str = "") -> S:
    """Build settings of the class `kind` from `values`, or raise an error that names the first invalid key.

    `section` is the name of the config table that holds the values, and prefixes the key in the error.
    """
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(str(part) for part in (section, *problem["loc"]) if part != "")
        if problem["type"] == "extra_forbidden":
            owner: Any = kind
            for part in problem["loc"][:-1]:
                owner = owner if isinstance(part, int) else _settings_class_in(owner.model_fields[part].annotation)
            choices = (
                f"Choose from: {', '.join(owner.model_fields)}"
                if owner.model_fields
                else f"This {section} has no settings"
            )
            raise LookalikeError(f"Unknown setting {key}. {choices}.") from None
        raise LookalikeError(
            f"Setting {key} cannot be {problem['input']!r}: {problem['msg'].removeprefix('Value error, ')}."
        ) from None


def _settings_class_in(annotation: Any) -> Any:
    """Return the class of settings in a field's type, which may be a list of such settings, or optional."""
    return _settings_class_in(arguments[0]) if (arguments := get_args(annotation)) else annotation


def merge(*layers: Mapping[str, Any]) -> Table:
    """Merge nested tables of settings.

    A later layer overrides an earlier layer, and `None` changes nothing. A table that changes `name` replaces the
    earlier table whole, because the earlier options were meant for another part. The backbone's table is an exception,
    because all backbones have the same options.
    """
    merged: Table = {}
    for layer in layers:
        for key, value in layer.items():
            if isinstance(value, Mapping):
                earlier = merged.get(key)
                if not isinstance(earlier, dict) or (key != "backbone" and _names_another_part(earlier, value)):
                    earlier = {}
                merged[key] = merge(earlier, value)
            elif value is not None:
                merged[key] = value
    return merged


def _names_another_part(earlier: Mapping[str, Any], later: Mapping[str, Any]) -> bool:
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
    """Turn `{"head": {"dim": 64}}` into `{"head.dim": 64}`."""
    flat: Table = {}
    for key, value in table.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {prefix + key: value}
    return flat
