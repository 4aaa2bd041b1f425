"""The command that trains on a data set again with a new split, which the inspection offers when a split leaks."""

import shlex
from pathlib import Path

from lookalike.config.options import SETTING_KEYS
from lookalike.data.settings import PATH_SETTINGS, DataSettings
from lookalike.io.raster import Window

_OF_THE_OLD_SPLIT = ("split", "split_from")


def new_split_command(settings: DataSettings, window: Window | None, hide_names: bool) -> str:
    """Return the command, with every option that these data were read with, to be run in the folder that holds them.

    A word in capitals stands for a path outside that folder, or for anything that `hide_names` keeps off the page.
    """
    source = Path(settings.source)
    given = settings.model_dump(exclude_defaults=True) | {"hide_names": hide_names or None}
    words = ["lookalike", "run", "DATA" if hide_names else source.name]
    for option, key in SETTING_KEYS.items():
        name, flag = key.removeprefix("data."), option.replace("_", "-")
        if not key.startswith("data.") or name in _OF_THE_OLD_SPLIT or (value := given.get(name)) is None:
            continue
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
            continue
        if name in PATH_SETTINGS:
            is_shown = not hide_names and Path(value).is_relative_to(source.parent)
            value = Path(value).relative_to(source.parent).as_posix() if is_shown else option.upper()
        elif hide_names and name == "group_pattern":
            value = option.upper()
        words += _flag_with(flag, ",".join(value) if isinstance(value, list | tuple) else str(value))
    if window:
        words += _flag_with("window", ",".join(f"{value:g}" for value in window))
    return shlex.join([*words, "--split", "none", "-o", "runs/new-split"])


def _flag_with(flag: str, value: str) -> list[str]:
    """Return a flag with its value. A value such as -600,1500 would be taken for a flag if it stood alone."""
    return [f"--{flag}={value}"] if value.startswith("-") else [f"--{flag}", value]
