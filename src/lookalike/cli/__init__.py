"""The `lookalike` command. Each command imports its work only when it runs."""

import atexit
import gc
import os
import sys
from collections.abc import Sequence

from cyclopts import CycloptsError

from lookalike.cli.commands import app
from lookalike.console import note
from lookalike.data.images.faults import FIXES
from lookalike.errors import LookalikeError
from lookalike.storage.atomic import FULL_DISK, FULL_DISK_ADVICE

_CLOSED_PIPE = 141
"""The exit status that a shell gives to a command whose output was cut off."""


def _with_windows_attached(arguments: Sequence[str]) -> list[str]:
    """A lung window, -600,1500, would be taken for a flag."""
    attached: list[str] = []
    for argument in arguments:
        attached.append(f"{attached.pop()}={argument}" if attached[-1:] == ["--window"] else argument)
    return attached


def _spare_full_collections() -> None:
    """Each walks through all that PyTorch and LanceDB define, which costs seconds while they load, and at the exit."""
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    atexit.register(gc.freeze)


def main(arguments: Sequence[str] | None = None) -> None:
    if arguments is None:
        _spare_full_collections()
    given = _with_windows_attached(sys.argv[1:] if arguments is None else arguments)
    try:
        try:
            app(given, exit_on_error=False)
        finally:
            sys.stdout.flush()  # A closed pipe must show here, and not while Python exits.
    except CycloptsError:
        sys.exit(2)
    except LookalikeError as error:
        note(f"Error: {error}")
        sys.exit(2)
    except BrokenPipeError:
        # The reader has all it wants, as `head` does. Python would flush the rest at its exit, and complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(_CLOSED_PIPE)
    except MemoryError:
        note("Error: Out of memory. Close other programs, or use fewer or smaller images.")
        sys.exit(2)
    except OSError as error:
        if error.errno in FIXES and error.errno not in FULL_DISK:
            note(f"Error: {error}. {FIXES[error.errno]}, and repeat the command.")
            sys.exit(2)
        if error.errno not in FULL_DISK:
            raise
        note(f"Error: Cannot write {error.filename or 'a file'}: {error.strerror}. {FULL_DISK_ADVICE}")
        sys.exit(2)
    except KeyboardInterrupt:
        advice = " To go on, repeat the command with --resume and without --overwrite."
        resumable = given[:1] in (["run"], ["train"], ["compare"]) or given[:2] == ["segment", "train"]
        note(f"Stopped.{advice if resumable else ''}")
        sys.exit(130)
