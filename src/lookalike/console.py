"""Notes, warnings and progress bars. They all go to stderr, so that stdout holds only results."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

# Markup is off, so that a label such as "[red]" stays text.
_console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
_SECONDS_BETWEEN_LOG_LINES = 30


def note(message: str) -> None:
    _console.print(message)


def warn(message: str) -> None:
    _console.print(f"Warning: {message}", style="yellow")


@contextmanager
def muted() -> Iterator[None]:
    """Suppress all notes and warnings inside the `with` block."""
    before, _console.quiet = _console.quiet, True
    try:
        yield
    finally:
        _console.quiet = before


def duration(seconds: float) -> str:
    """Format a time span for a message, as in `42 s` or `3 min 05 s`."""
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes} min {seconds:02d} s" if minutes else f"{seconds} s"


@contextmanager
def progress_bar(title: str, total: float, done: int = 0) -> Iterator[Callable[[float], None]]:
    """Show a progress bar, and yield a function that adds an amount to the work done.

    If stderr is not a terminal, an occasional line of text takes the place of the bar.
    """
    started = last_line = time.monotonic()
    reached: float = done
    columns = TextColumn(title, markup=False), BarColumn(), TaskProgressColumn(), TextColumn("{task.description}")
    bar = Progress(*columns, console=_console, transient=True, disable=not _console.is_terminal, redirect_stdout=False)
    task = bar.add_task("", total=total, completed=done)

    def advance(amount: float) -> None:
        nonlocal reached, last_line
        reached += amount
        now = time.monotonic()
        if reached == done:
            return
        time_left = f"{duration((now - started) * max(total - reached, 0) / (reached - done))} left"
        bar.update(task, completed=reached, description=time_left)
        if bar.disable and now - last_line > _SECONDS_BETWEEN_LOG_LINES:
            last_line = now
            note(f"{title}: {reached / total:.0%}, {time_left}")

    with bar:
        yield advance
