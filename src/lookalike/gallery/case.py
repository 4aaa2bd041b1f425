"""One image of a gallery, or one case of many."""

import hashlib
import os
from dataclasses import dataclass, field
from pathlib import Path

from lookalike.data.cases.stack import CaseFiles, case_input_of
from lookalike.data.images.reader import READER_VERSION
from lookalike.errors import LookalikeError, Message


class NoSuchCase(LookalikeError):
    def __init__(self) -> None:
        super().__init__(Message("The gallery has no such case."))


@dataclass(frozen=True, slots=True)
class GalleryCase:
    path: str
    label: str = ""
    group: str = ""
    digest: str = ""
    stamp: str = ""
    """The file's size and times, by which an unchanged one need not be read again."""
    sources: frozenset[str] = frozenset()
    """The folders and tables that list it."""
    columns: dict[str, str] = field(default_factory=dict)
    images: str = ""
    """For a case of many images, `CaseFiles.text`."""
    reader: int = READER_VERSION
    """The version of the image reader that its vector and preview came from; 0 for a release before 0.3."""

    @property
    def input(self) -> Path | CaseFiles:
        return case_input_of(Path(self.path), self.images)

    @property
    def id(self) -> str:
        return case_id(self.path)

    @property
    def picture(self) -> str:
        """By which the log of labels knows it."""
        return self.digest or self.id


def case_id(path: str | Path) -> str:
    return hashlib.sha256(os.fsencode(path)).hexdigest()[:24]


def as_unicode(name: str) -> str:
    """A file's or folder's name may hold bytes that are no text."""
    return name.encode(errors="replace").decode()
