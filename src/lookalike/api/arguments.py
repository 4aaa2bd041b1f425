"""Conversion and checks for the arguments of the public functions: paths, DataFrames and shared options.

The errors name an argument's type but never its content, which may be patient data.
"""

import inspect
import textwrap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import wraps
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar, cast, get_args

from lookalike.config.options import AnyPath, DataOptions, OtherDataOptions, given_settings, help_of, options_in
from lookalike.data.cases import CUTTING_SETTINGS
from lookalike.errors import LookalikeError
from lookalike.io.tables import DATA, JOINED, as_text, holding, is_frame
from lookalike.storage.atomic import refuse_existing

Data = Any
"""A data set as a user gives it: the path of a folder, the path of a table, or a DataFrame."""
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


def as_names(given: Sequence[str] | str) -> list[str]:
    """Return a list of names, which the user may also give as one text with commas."""
    return [name.strip() for name in given.split(",")] if isinstance(given, str) else list(given)


def check_output_file(out: Path, suffix: str, overwrite: bool) -> None:
    if out.suffix.lower() != suffix:
        raise LookalikeError(f"The output file {out} must end in {suffix}.")
    refuse_existing(out, overwrite)


@contextmanager
def data_path(data: Data, options: DataOptions) -> Iterator[Any]:
    """Yield the path of `data`, which may be a DataFrame.

    Inside the block, a placeholder path stands for each DataFrame, also for one in `options["join"]`. The placeholders
    lie in the working folder, so that relative image paths in a DataFrame are resolved from there.
    """
    frames = {}
    if is_frame(data):
        frames[Path.cwd() / DATA], data = as_text(data), Path.cwd() / DATA
    if is_frame(options.get("join")):
        frames[Path.cwd() / JOINED], options["join"] = as_text(options["join"]), Path.cwd() / JOINED
    if not isinstance(data, str | PathLike | None):
        raise LookalikeError(
            f"The data must be the path of a folder or a table, or a DataFrame, not a {type(data).__name__}."
        )
    column_options = set(options_in(DataOptions)) - {"grades", "numbers", *CUTTING_SETTINGS}
    for name, value in options.items():
        is_column_content = name in column_options and not isinstance(value, str | PathLike | None)
        if is_column_content or hasattr(value, "iloc") or is_frame(value):
            raise LookalikeError(
                f"The argument {name} cannot be a {type(value).__name__}. Give a column by its name, not by its values."
            )
    with holding(frames):
        yield data if data is None else Path(data)


def refuse_options_without(data: Path | None, options: OtherDataOptions) -> None:
    """Raise an error if options that describe a data set were given, but no data set."""
    if given_settings(OtherDataOptions, options) and not data:
        raise LookalikeError(
            "Options such as --label and --group cannot change how a run's own data are read, since its training "
            "fixed that. Leave them out, or give the table as DATA."
        )


def refuse_resume_with_overwrite(resume: bool | None, overwrite: bool | None, what: str) -> None:
    if resume and overwrite:
        raise LookalikeError(f"--resume continues {what} and --overwrite replaces it. Choose one.")
