"""The version of each stored format, and JSON files that carry one."""

import json
from pathlib import Path
from typing import Any

from lookalike.errors import LookalikeError
from lookalike.storage.atomic import write_text
from lookalike.storage.migrations import upgraded

FORMAT_VERSIONS = {
    "run": 3,
    "graph": 1,
    "config": 4,
    "model": 4,
    "checkpoint": 3,
    "metrics": 2,
    "comparison": 3,
    "gallery": 3,
    "segmenter": 3,
    "mask metrics": 3,
    "mask comparison": 2,
    "export": 2,
    "backbone": 1,
    "label edits": 1,
    "mask edits": 1,
}


def check_version(kind: str, version: object, path: Path) -> None:
    if not isinstance(version, int) or version < 1:
        raise LookalikeError(f"{path} is damaged: it has no valid format version. Restore it from a copy.")
    if version > FORMAT_VERSIONS[kind]:
        raise LookalikeError(
            f"{path} has {kind} format {version}, but this lookalike reads up to {FORMAT_VERSIONS[kind]}. "
            "Upgrade lookalike."
        )


def write_json(path: Path, kind: str, content: dict[str, Any]) -> None:
    write_text(path, json.dumps({"format_version": FORMAT_VERSIONS[kind], **content}, indent=1, allow_nan=False))


def read_json(path: Path, kind: str) -> dict[str, Any]:
    """Read a versioned JSON file, and return its content upgraded to today's format."""
    try:
        content = dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise LookalikeError(f"{path} is missing or damaged ({error}). Restore it from a copy.") from error
    version = content.pop("format_version", None)
    check_version(kind, version, path)
    try:
        return upgraded(kind, version, content)
    except (KeyError, TypeError, AttributeError) as error:
        raise LookalikeError(f"{path} is damaged ({error!r}). Restore it from a copy.") from error
