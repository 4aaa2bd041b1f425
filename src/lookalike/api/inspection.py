"""`lookalike.inspect`."""

from pathlib import Path
from typing import Any

from lookalike.commands import inspect as workflow
from lookalike.planning.options import InspectOptions


def inspect(data: str | Path, out: str | Path | None = None, **options: Any) -> dict[str, Any]:
    """What a folder or table holds and what is wrong with it, as `lookalike inspect --json` prints it.

    `options` are the command's, with underscores. `out` is where to write the page.
    """
    return workflow.inspect(data, out, InspectOptions(**options))
