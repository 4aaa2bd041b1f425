"""The public functions' arguments: paths, tables and shared options. No error here shows their content."""

import inspect
import textwrap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar, cast, get_args

from lookalike.config.options import AnyPath, DataOptions, OtherDataOptions, given_settings, help_of, options_in
from lookalike.errors import LookalikeError
from lookalike.io.tables import DATA, JOINED, as_text, holding, is_frame

Data = Any
"""The path of a folder or a table, or a DataFrame."""
_Function = TypeVar("_Function", bound=Callable[..., Any])


def with_options(function: _Function) -> _Function:
    """Make each key of a function's `**options: Unpack[...]` behave as a named argument.

    The options then appear in its signature and its docstring, and any other keyword raises a `TypeError`.
    """
    signature = inspect.signature(function)
    *parameters, keywords = signature.parameters.values()
    (group,) = get_args(keywords.annotation)
    lines = []
    for name, (python_type, option) in options_in(group).items():
        parameters.append(
            inspect.Parameter(name, keywords.KEYWORD_ONLY, default=option.default, annotation=python_type)
        )
        lines += textwrap.wrap(
            f"{name}: {help_of(group, name)}", 100, initial_indent=" " * 4, subsequent_indent=" " * 8
        )
    signature = signature.replace(parameters=parameters)

    @wraps(function)
    def checked(*arguments: Any, **given: Any) -> Any:
        for name in given:
            if name not in signature.parameters:
                raise TypeError(f"{function.__qualname__}() got an unexpected keyword argument {name!r}")
        return function(*arguments, **given)

    vars(checked)["__signature__"] = signature
    checked.__doc__ = (inspect.getdoc(function) or "").replace("\nReturns:", "\n".join([*lines, "", "Returns:"]))
    return cast(_Function, checked)


def as_path(path: AnyPath) -> Path:
    return Path(path).expanduser()


def optional_path(path: AnyPath | None) -> Path | None:
    return as_path(path) if path else None


@contextmanager
def data_path(data: Data, options: DataOptions) -> Iterator[Any]:
    """Yield the path of `data`. Inside this block a path stands in for a DataFrame, in `options["join"]` too.

    These paths lie in the working folder, so that a DataFrame's relative paths count from there.
    """
    held = {}
    if is_frame(data):
        held[Path.cwd() / DATA], data = as_text(data), Path.cwd() / DATA
    if is_frame(options.get("join")):
        held[Path.cwd() / JOINED], options["join"] = as_text(options["join"]), Path.cwd() / JOINED
    if not isinstance(data, str | PathLike | None):
        raise LookalikeError(f"The data must be a folder, a table's file or a DataFrame, not a {type(data).__name__}.")
    columns = set(options_in(DataOptions)) - {"grades", "tile_size", "microns_per_pixel"}
    for name, value in options.items():
        is_cells = name in columns and not isinstance(value, str | PathLike | None)
        if is_cells or hasattr(value, "iloc") or is_frame(value):
            raise LookalikeError(f"{name} cannot be a {type(value).__name__}. A column is given by its name.")
    with holding(held):
        yield data if data is None else Path(data)


def refuse_options_without(data: Path | None, options: OtherDataOptions) -> None:
    if given_settings(OtherDataOptions, options) and not data:
        raise LookalikeError("A run's own columns were fixed by its training. To name others, give the table as DATA.")


def refuse_resume_with_overwrite(resume: bool | None, overwrite: bool | None, what: str) -> None:
    if resume and overwrite:
        raise LookalikeError(f"--resume continues {what} and --overwrite replaces it. Choose one.")
