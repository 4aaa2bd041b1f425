"""The `lookalike` command, which parses flags, calls `lookalike.api` and prints the results.

Each command imports the code that does its work only when it runs, so that `--help` stays fast.
"""

import os
import sys
from collections.abc import Sequence

from cyclopts import App, CycloptsError, UnusedCliTokensError

from lookalike.cli import gallery, scoring, search, segment, training, upkeep
from lookalike.cli.arguments import explain_extra_arguments
from lookalike.cli.startup import prepare_process
from lookalike.console import note
from lookalike.errors import LookalikeError, not_installed
from lookalike.storage.atomic import FULL_DISK, FULL_DISK_ADVICE

app = App(
    name="lookalike",
    help="Interpretable image similarity. A research tool, not a medical device.",
    result_action="return_none",
    suppress_keyboard_interrupt=False,
)

for _command in (
    *(training.demo, training.inspect, training.run, training.train, training.compare),
    *(scoring.evaluate, scoring.score, scoring.audit, scoring.predict, scoring.recalibrate),
    *(gallery.index, gallery.embed, gallery.cluster, gallery.labels),
    *(search.search, search.explain, search.serve, segment.app),
    *(upkeep.remove, upkeep.relocate, upkeep.share, upkeep.export, upkeep.fetch, upkeep.cache),
):
    app.command(_command)

_CLOSED_PIPE = 141
"""The exit status that a shell gives to a command whose output was cut off."""


def _with_windows_attached(arguments: Sequence[str]) -> list[str]:
    """Rewrite `--window VALUE` as `--window=VALUE`, since a lung window such as -600,1500 would be read as a flag."""
    attached: list[str] = []
    for argument in arguments:
        attached.append(f"{attached.pop()}={argument}" if attached[-1:] == ["--window"] else argument)
    return attached


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command, and turn each error that the user can fix into a message and the exit status 2."""
    if arguments is None:
        prepare_process(sys.argv[1:])
    given = _with_windows_attached(sys.argv[1:] if arguments is None else arguments)
    try:
        try:
            app(given, exit_on_error=False, print_error=False)
        finally:
            sys.stdout.flush()  # A closed pipe must raise its error here, and not while Python exits.
    except UnusedCliTokensError as error:
        note(f"Error: {explain_extra_arguments(error, given)}")
        sys.exit(2)
    except (CycloptsError, LookalikeError) as error:
        note(f"Error: {error}")
        sys.exit(2)
    except ModuleNotFoundError as error:
        note(f"Error: {not_installed(error)}")
        sys.exit(2)
    except BrokenPipeError:
        # A reader such as `head` has closed the pipe. Discard the remaining output, or Python would report an error
        # when it flushes stdout at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(_CLOSED_PIPE)
    except MemoryError:
        note("Error: Out of memory. Close other programs, or use fewer or smaller images.")
        sys.exit(2)
    except OSError as error:
        from lookalike.io.faults import FIXES  # This is imported late, since `--help` should not load NumPy.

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
            advice = " To continue, repeat the command with --resume and without --overwrite."
        elif given[:1] == ["compare"] or given[:2] == ["segment", "compare"]:
            advice = " To continue, repeat the command without --overwrite."
        note(f"Stopped.{advice}")
        sys.exit(130)
