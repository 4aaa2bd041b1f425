"""Which code made a cell. One made by other code cannot share a table with new ones."""

import hashlib
from functools import cache
from importlib.metadata import version
from pathlib import Path

_LIBRARIES = ("torch", "timm", "pytorch-metric-learning")


@cache
def code_digest() -> bytes:
    """Of our own source, since a version number outlasts many changes, and of the libraries that train."""
    files = sorted(Path(__file__).parents[2].rglob("*.py"))
    return hashlib.sha256(repr([*map(version, _LIBRARIES), *map(Path.read_bytes, files)]).encode()).digest()
