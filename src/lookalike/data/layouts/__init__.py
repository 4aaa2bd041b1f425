"""Recognising public data sets as they are distributed."""

from dataclasses import dataclass
from pathlib import Path

from scipy.io.matlab import MatReadError

from lookalike.data.images.files import is_hidden
from lookalike.data.layouts import medical, objects
from lookalike.data.layouts.layout import Layout
from lookalike.data.tables.cells import Cells
from lookalike.errors import LookalikeError

_LAYOUTS = [*medical.LAYOUTS, *objects.LAYOUTS]


@dataclass(frozen=True)
class Recognised:
    layout: Layout
    marks: list[Path]

    def cells(self) -> Cells:
        try:
            return self.layout.read(self.marks)
        except (OSError, ValueError, KeyError, IndexError, TypeError, StopIteration, MatReadError) as error:
            raise LookalikeError(
                f"{self.marks[0]} seems to be of {self.layout.name}, but is not as published ({error!r}). "
                "Download it again, or give a table of your own under another name."
            ) from error


def recognise(source: Path, labelled: bool = True) -> Recognised | None:
    """`source` is a data set's index file, its folder, or a folder that holds no other folder."""
    try:
        found = _in(source)
        if not found and source.is_dir():
            folders = [entry for entry in source.iterdir() if entry.is_dir() and not is_hidden(entry.name)]
            found = _in(folders[0]) if len(folders) == 1 else []
    except OSError:
        return None  # The reader that follows names the cause.
    if labelled:
        found = [one for one in found if one.layout.labelled] or found
    if len(found) > 1:
        listing = " and ".join(f"{one.layout.name} ({one.marks[0].name})" for one in found)
        raise LookalikeError(f"{source} holds {listing}. Give the one that you mean as DATA.")
    return found[0] if found else None


def _in(source: Path) -> list[Recognised]:
    found = []
    for layout in _LAYOUTS:
        if source.is_dir():
            marks = [path for pattern in layout.marks for path in sorted(source.glob(pattern))]
        else:
            marks = [source] * any(map(source.match, layout.marks))
        if marks := list(filter(layout.confirms, marks)):
            found.append(Recognised(layout, marks))
    return found
