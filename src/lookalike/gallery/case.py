"""One image of a gallery."""

import hashlib
import os
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Case:
    path: str
    label: str = ""
    group: str = ""
    digest: str = ""
    stamp: str = ""
    """The file's size and times, by which an unchanged one need not be read again."""
    sources: frozenset[str] = frozenset()
    """The folders and tables that list it."""
    columns: dict[str, str] = field(default_factory=dict)

    @property
    def id(self) -> str:
        return case_id(self.path)


def case_id(path: str | Path) -> str:
    return hashlib.sha256(os.fsencode(path)).hexdigest()[:24]


def as_unicode(name: str) -> str:
    """A file's or folder's name may hold bytes that are no text."""
    return name.encode(errors="replace").decode()
