"""The `lookalike` command. It parses flags, calls `lookalike.api` and prints. Each command imports its work late."""

import atexit
import gc
import os
import sys
from collections.abc import Sequence

from cyclopts import App, CycloptsError

from lookalike.cli import gallery, scoring, search, segment, training, upkeep
from lookalike.console import note
from lookalike.errors import LookalikeError
from lookalike.io.faults import FIXES
from lookalike.storage.atomic import FULL_DISK, FULL_DISK_ADVICE

app = App(
    name="lookalike",
    help="Interpretable image similarity. A research tool, not a medical device.",
    result_action="return_none",
    suppress_keyboard_interrupt=False,
)

for _command in (
    *(training.demo, training.inspect, training.run, training.train, training.compare),
    *(scoring.evaluate, scoring.score, scoring.audit, scoring.predict),
    *(gallery.index, gallery.embed, gallery.cluster, gallery.labels),
    *(search.search, search.explain, search.serve, segment.app),
    *(upkeep.remove, upkeep.relocate, upkeep.export, upkeep.fetch, upkeep.cache),
):
    app.command(_command)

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
        advice = ""
        if given[:1] in (["run"], ["train"]) or given[:2] == ["segment", "train"]:
            advice = " To go on, repeat the command with --resume and without --overwrite."
        elif given[:1] == ["compare"] or given[:2] == ["segment", "compare"]:
            advice = " To go on, repeat the command without --overwrite."
        note(f"Stopped.{advice}")
        sys.exit(130)
