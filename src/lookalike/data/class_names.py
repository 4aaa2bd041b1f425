"""Full names for classes, which pages and plots show in place of the labels."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from lookalike.console import warn
from lookalike.data.labels.text import folded
from lookalike.errors import LookalikeError, some_of
from lookalike.io.files import absolute
from lookalike.io.tables import TABLE_SUFFIXES, Cells, read_cells
from lookalike.storage.run_folder import CLASS_NAMES
from lookalike.storage.versions import read_json, write_json

_COMMA_BEFORE_A_PAIR = re.compile(r",(?=[^,=]*=)")
_LABEL_TITLES, _NAME_TITLES = ("label", "class", "code"), ("name", "full name", "description")


class ClassNames:
    """A mapping from labels to full names. Calling it gives a label's full name, or the label if it has none."""

    def __init__(self, pairs: Iterable[tuple[str, str]] = ()) -> None:
        self._names: dict[str, str] = {}
        for label, name in ((label, " ".join(name.split())) for label, name in pairs):
            if self._names.setdefault(folded(label), name) != name:
                raise LookalikeError(f"--class-names gives the class {label!r} two names. Keep one of them.")
        if shared := [name for name, count in Counter(self._names.values()).items() if count > 1]:
            raise LookalikeError(f"--class-names gives several classes the name {shared[0]!r}. Use distinct names.")

    def __call__(self, label: str) -> str:
        return self._names.get(folded(label), label)

    def __bool__(self) -> bool:
        return bool(self._names)

    def of(self, labels: Iterable[str]) -> dict[str, str]:
        """Return the full name of each of these labels that has one, by label."""
        return {label: self(label) for label in labels if folded(label) in self._names}

    def warn_of_misfits(self, labels: Sequence[str]) -> None:
        """Warn if a name belongs to none of these labels, or if two labels would be shown under one name."""
        if unused := sorted(set(self._names) - set(map(folded, labels))):
            warn(f"--class-names has names for {some_of(unused)}, but the classes are {some_of(labels)}.")
        if shared := [name for name, count in Counter(map(self, labels)).items() if count > 1]:
            warn(f"With --class-names, several classes are called {some_of(shared)}. Give each its own name.")

    def write(self, model: Path) -> None:
        write_json(model / CLASS_NAMES, "model", {"names": self._names})

    @classmethod
    def read(cls, model: Path) -> "ClassNames":
        """Read the class names that are stored in a `model/` folder. The result is empty if it has none."""
        file = model / CLASS_NAMES
        return cls(read_json(file, "model").get("names", {}).items() if file.exists() else ())

    @classmethod
    def given(cls, names: Mapping[str, str] | str | Path | None) -> "ClassNames":
        """Parse the user's class names: a mapping, a text such as `mel=Melanoma,nv=Naevus`, or a table's path."""
        if not isinstance(names, str | Path):
            return cls((str(label), str(name)) for label, name in dict(names or {}).items())
        if Path(names).suffix.lower() in TABLE_SUFFIXES:
            if not absolute(names).is_file():
                raise LookalikeError(f"{names} does not exist. Check --class-names.")
            return cls(_pairs_in(read_cells(absolute(names), [*_LABEL_TITLES, *_NAME_TITLES])))
        parts = [text.partition("=") for text in _COMMA_BEFORE_A_PAIR.split(str(names).rstrip(", "))]
        if not all(label.strip() and name.strip() for label, _, name in parts):
            raise LookalikeError(
                f"--class-names needs a table, or pairs such as mel=Melanoma,nv=Naevus, not {names!r}."
            )
        return cls((label, name) for label, _, name in parts)


def _pairs_in(cells: Cells) -> list[tuple[str, str]]:
    label, name = (
        next((index for index in map(cells.find, titles) if index is not None), None)
        for titles in (_LABEL_TITLES, _NAME_TITLES)
    )
    if label is None or name is None:
        raise LookalikeError(
            f"{cells.path} needs the columns label and name, for --class-names. It has: {', '.join(cells.header)}."
        )
    cells.check_saved([label, name])
    for text, names in cells.doubts:
        warn(f"{text} {some_of(names)}")
    return [(row[label], row[name]) for row in cells.rows if row[label] and row[name]]
