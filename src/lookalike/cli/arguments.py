"""The arguments that several commands share, and the functions that parse them."""

import ast
import inspect
import re
import shlex
import tomllib
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_args

from cyclopts import Parameter, UnusedCliTokensError

from lookalike.config.options import CompareOptions, Split, help_of, options_in
from lookalike.errors import LookalikeError, some_of
from lookalike.registry import import_plugin

Flag = Annotated[bool, Parameter(negative="")]
Texts = Annotated[list[str] | None, Parameter(negative="")]
Names = Annotated[list[str] | None, Parameter(negative="", consume_multiple=True)]
Picture = Annotated[Path, Parameter(help="An image file, or a case of several images such as a volume.")]
Data = Annotated[Path, Parameter(help="A folder of images, or a table that lists images.")]
DataOrConfig = Annotated[
    Path | None,
    Parameter(
        help="A folder with a subfolder for each class, or a table that lists images. It may be left out with "
        "--config or --resume."
    ),
]
Run = Annotated[Path, Parameter(help="The folder of a run, as written by `run` or `train`.")]
Out = Annotated[Path, Parameter(name=["--out", "-o"], help="The path to write the output to.")]
OtherData = Annotated[Path | None, Parameter(help="Another data set to score in place of the run's own.")]
OnOrAll = Annotated[
    Split | None,
    Parameter(help="The split to score. The default is test for the run's own data, and every image for DATA."),
]
On = Annotated[
    Split, Parameter(help="The split to score. Use val while you choose settings, and score test only once at the end.")
]
Level = Annotated[
    float,
    Parameter(
        help="The share of each class's cases for which the differential (the classes that cannot be ruled out) "
        "should contain that class."
    ),
]
Appearance = Annotated[
    float | None,
    Parameter(help="How much of the similarity, from 0 to 1, comes from appearance rather than diagnosis."),
]
MoreLike = Annotated[
    list[Path] | None,
    Parameter(
        negative="",
        help="An image, or a folder of images, that the matches should resemble more. Repeat the flag to give several.",
    ),
]
LessLike = Annotated[
    list[Path] | None,
    Parameter(
        negative="",
        help="An image, or a folder of images, that the matches should resemble less. Repeat the flag to give several.",
    ),
]
Concepts = Annotated[
    list[tuple[Path, float]] | None,
    Parameter(
        name="--concept",
        negative="",
        help="A folder with a few examples of a visual trait, followed by a strength from -1 (avoid) to 1 (prefer), "
        "such as hair/ 0.5. Repeat the flag to give several.",
    ),
]
Json = Annotated[bool, Parameter(name="--json", negative="", help="Print the result as JSON.")]
Overwrite = Annotated[bool, Parameter(negative="", help="Replace an existing output.")]
Device = Annotated[
    str | None, Parameter(help="Where to compute: cpu, cuda or mps. By default the fastest available device is used.")
]
CacheDir = Annotated[
    Path | None,
    Parameter(
        help="The folder for cached images and features, which LOOKALIKE_CACHE can also set. Later commands on a run "
        "use the cache that it was trained with."
    ),
]
Set = Annotated[
    list[str] | None,
    Parameter(
        name="--set",
        negative="",
        help="Set any key of config.toml, such as batch.per_class=8. Repeat the flag to set several.",
    ),
]
Plugins = Annotated[
    list[str] | None,
    Parameter(
        name="--plugin",
        negative="",
        help="A module or .py file that defines your own heads, objectives, schedules or backbones. Repeat the flag "
        "to give several.",
    ),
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


def explain_extra_arguments(error: UnusedCliTokensError, given: Sequence[str]) -> str:
    """Return a message that says which words of the command line `given` were left over, and how to pass them."""
    assert error.app and error.unused_tokens
    arguments, extra = error.app.assemble_argument_collection(), error.unused_tokens
    problem = f"The command did not expect {some_of(map(repr, extra), 3)}."
    words = [part for word in given for part in (word.split("=", 1) if word.startswith("--") else [word])]
    flags = {name: argument for argument in arguments for name in argument.names if name.startswith("-")}
    for place, flag in enumerate(words):
        if flag not in flags:
            continue
        count, is_repeatable = flags[flag].token_count()
        surplus = list(takewhile(extra.__contains__, words[place + 1 + count :]))
        if not (count and surplus):
            continue
        if is_repeatable and count == 1:
            example = shlex.join([flag, words[place + 1], flag, surplus[0]])
            return f"{problem} Repeat {flag} for each value, as in `{example}`."
        if is_repeatable:
            return f"{problem} Repeat {flag} for each set of {count} values."
        return f"{problem} {flag} takes one value. Write a list with commas and no spaces, and quote text with spaces."
    positional = [argument.name for argument in arguments if argument.is_positional_only()]
    command = " ".join(["lookalike", *(error.command_chain or ())])
    takes = f"only {' '.join(positional)}" if positional else "no arguments"
    several = " To give several images, put them in one folder or list them in a table." if "DATA" in positional else ""
    return f"{problem} Apart from flags, `{command}` takes {takes}.{several} Quote a path that has spaces."


def listed(texts: list[str] | None) -> list[str]:
    """Split the values of a flag at commas, and return the items in their order without repeats."""
    return list(dict.fromkeys(item.strip() for text in texts or [] for item in text.split(",") if item.strip()))


def refinement(more_like: MoreLike, less_like: LessLike, concepts: Concepts) -> dict[str, Any]:
    """Convert --more-like, --less-like and --concept into the keyword arguments of `Model.search`.

    Each concept is named after its folder.
    """
    named = {folder.resolve().name: (folder, strength) for folder, strength in concepts or []}
    if len(named) < len(concepts or []):
        raise LookalikeError(
            "Two --concept folders have the same name, but each concept is named after its folder. Rename one of the "
            "folders."
        )
    return {"more_like": more_like, "less_like": less_like, "concepts": named or None}


def parse_value(text: str) -> Any:
    """Parse a setting's value as TOML or a Python literal. Anything else stays text, so names need no quotes."""
    with suppress(tomllib.TOMLDecodeError):
        return tomllib.loads(f"value = {text}")["value"]
    with suppress(SyntaxError, ValueError):
        if isinstance(value := ast.literal_eval(text), int | float | list):
            return value
    return text


def parse_assignments(assignments: list[str] | None) -> dict[str, Any]:
    """Parse the `key=value` texts of --set into a dictionary."""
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
    # A colon in a backbone's name may also belong to `hf-hub:` or to a Windows drive, so the form is checked.
    if re.fullmatch(r"[\w.]+:\w+", backbone := str(options.get("backbone"))):
        parts.append(backbone)
    names = [*(plugins or []), *(part.partition(":")[0] for part in parts if part and ":" in part)]
    for name in names:
        import_plugin(name)
    return names


def parse_numbers(text: str, flag: str) -> list[float]:
    try:
        return [float(item) for item in text.split(",")]
    except ValueError:
        raise LookalikeError(f"{flag} needs numbers separated by commas, not {text!r}.") from None
