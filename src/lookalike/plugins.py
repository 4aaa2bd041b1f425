"""Importing a user's own parts. Only names from the command line come here, never those in a stored run."""

import importlib
import sys
from pathlib import Path

from lookalike.errors import LookalikeError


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
