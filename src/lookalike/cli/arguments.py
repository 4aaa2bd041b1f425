"""Arguments that several commands take."""

import ast
import inspect
import re
import tomllib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_args

from cyclopts import Parameter

from lookalike.config.options import CompareOptions, Split, help_of, options_in
from lookalike.errors import LookalikeError
from lookalike.registry import import_plugin

Flag = Annotated[bool, Parameter(negative="")]
Texts = Annotated[list[str] | None, Parameter(negative="")]
Names = Annotated[list[str] | None, Parameter(negative="", consume_multiple=True)]
Picture = Annotated[Path, Parameter(help="An image.")]
Data = Annotated[Path, Parameter(help="A folder of images, or a table.")]
DataOrConfig = Annotated[Path | None, Parameter(help="A folder per class, or a table. --config and --resume know it.")]
Run = Annotated[Path, Parameter(help="A run's folder.")]
Out = Annotated[Path, Parameter(name=["--out", "-o"], help="Where to write.")]
On = Annotated[Split, Parameter(help="The split to score. Choose settings on val, and score test once.")]
Level = Annotated[float, Parameter(help="How often the differential holds the true class, for each class.")]
Appearance = Annotated[
    float | None, Parameter(help="The share of the similarity, 0 to 1, that is looks and not diagnosis.")
]
MoreLike = Annotated[
    list[Path] | None, Parameter(negative="", help="An image, or a folder of some, to move towards. Repeatable.")
]
LessLike = Annotated[list[Path] | None, Parameter(negative="", help="One to move away from. Repeatable.")]
Concepts = Annotated[
    list[tuple[Path, float]] | None,
    Parameter(
        name="--concept",
        negative="",
        help="A folder with a few examples of a trait, and a strength from -1 to 1, such as hair/ 0.5. Repeatable.",
    ),
]
Json = Annotated[bool, Parameter(name="--json", negative="", help="Print the result as JSON.")]
Overwrite = Annotated[bool, Parameter(negative="", help="Replace an existing output.")]
Device = Annotated[str | None, Parameter(help="cpu, cuda or mps; by default the best that is present.")]
CacheDir = Annotated[
    Path | None,
    Parameter(help="Where decoded images and features are kept; also LOOKALIKE_CACHE. A run remembers its cache."),
]
Set = Annotated[
    list[str] | None,
    Parameter(name="--set", negative="", help="Any key of config.toml, as batch.per_class=8. Repeatable."),
]
Plugins = Annotated[
    list[str] | None,
    Parameter(name="--plugin", negative="", help="A module or .py file with your own parts. Repeatable."),
]
_Command = TypeVar("_Command", bound=Callable[..., None])


def with_flags(command: _Command) -> _Command:
    """Give a command one flag for each key of its `**options: Unpack[...]`, with the option's help text."""
    signature = inspect.signature(command)
    *parameters, keywords = signature.parameters.values()
    (group,) = get_args(keywords.annotation)
    for name, (python_type, option) in options_in(group).items():
        flag_type = option.flag_type | None if option.flag_type else python_type
        annotation = Annotated[flag_type, Parameter(help=help_of(group, name))]  # type: ignore[valid-type]
        parameters.append(inspect.Parameter(name, keywords.KEYWORD_ONLY, default=option.default, annotation=annotation))
    vars(command)["__signature__"] = signature.replace(parameters=parameters)
    return command


def listed(texts: list[str] | None) -> list[str]:
    return list(dict.fromkeys(item.strip() for text in texts or [] for item in text.split(",") if item.strip()))


def refinement(more_like: MoreLike, less_like: LessLike, concepts: Concepts) -> dict[str, Any]:
    """As `Model.search` takes it. A concept has its folder's name."""
    named = {folder.resolve().name: (folder, strength) for folder, strength in concepts or []}
    if len(named) < len(concepts or []):
        raise LookalikeError("A concept is known by its folder's name, and two have the same. Rename one.")
    return {"more_like": more_like, "less_like": less_like, "concepts": named or None}


def parse_value(text: str) -> Any:
    """As TOML or Python would read it; anything else is text, so that names need no quotes."""
    with suppress(tomllib.TOMLDecodeError):
        return tomllib.loads(f"value = {text}")["value"]
    with suppress(SyntaxError, ValueError):
        if isinstance(value := ast.literal_eval(text), int | float | list):
            return value
    return text


def parse_assignments(assignments: list[str] | None) -> dict[str, Any]:
    settings = {}
    for assignment in assignments or []:
        key, equals, text = assignment.partition("=")
        if not equals:
            raise LookalikeError(f"--set needs key=value, such as batch.per_class=8, not {assignment!r}.")
        settings[key.strip()] = parse_value(text.strip())
    return settings


def import_plugins(plugins: list[str] | None, options: CompareOptions | None = None) -> list[str]:
    """Import the modules named with --plugin or as module:Class, and return their names."""
    options = options or {}
    parts = [options.get("head"), options.get("objective"), options.get("schedule")]
    # A backbone's colon may also be that of hf-hub: or of a drive.
    if re.fullmatch(r"[\w.]+:\w+", backbone := str(options.get("backbone"))):
        parts.append(backbone)
    names = [*(plugins or []), *(part.partition(":")[0] for part in parts if part and ":" in part)]
    for name in names:
        import_plugin(name)
    return names
