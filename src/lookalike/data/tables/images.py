"""Finding the column that names the images, and the files that its cells refer to."""

import os
import random
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Generic, TypeVar

from lookalike.console import note
from lookalike.errors import LookalikeError, some_of
from lookalike.io.archives import file_of
from lookalike.io.files import Found, absolute, holds_many, is_image, look_through, search, without_suffix
from lookalike.io.reader import PICTURE_SUFFIXES
from lookalike.io.sidecars import SIDE_FILE
from lookalike.io.tables import Cells, column_key

# --- Paths as another machine wrote them, of which only the ends can be compared with ours.

Item = TypeVar("Item")
Names = tuple[str, ...]
_MOST_NAMES = 64  # A long cell of free text must not cost the square of its slashes.


def names_in(path: str) -> Names:
    """Its folders and its file, with either kind of slash between them."""
    return tuple(name for name in path.replace("\\", "/").split("/") if name not in ("", "."))[-_MOST_NAMES:]


class PathEndings(Generic[Item]):
    def __init__(self, entries: Iterable[tuple[Names, Item]]) -> None:
        self._items: dict[Names, list[Item]] = {}
        for names, item in entries:
            for start in range(len(names)):
                self._items.setdefault(names[start:], []).append(item)

    def ending_with(self, names: Names) -> list[Item]:
        return self._items.get(names, [])

    def matches(self, names: Names) -> Iterator[tuple[Names, list[Item]]]:
        """Each ending of `names` that some paths share, the longest first, with their items."""
        return ((names[start:], found) for start in range(len(names)) if (found := self.ending_with(names[start:])))


# --- From a table's cell, a path or an id, to the file or folder that it means.

_RARE_SUFFIXES = PICTURE_SUFFIXES - {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".tif", ".tiff", ".bmp", ".webp"}


class ImageLocator:
    def __init__(self, table_folder: Path, images_folder: Path | None) -> None:
        self.root = images_folder or table_folder
        self._table_folder = table_folder
        self._whole_matches: dict[tuple[Names, bool], list[Path]] = {}

    def files(self, cell: str) -> list[Path]:
        """The file at that path or, failing that, every image whose path ends with it, with or without a suffix."""
        return self._matches(cell, folders=False)

    def folders(self, cell: str) -> list[Path]:
        return self._matches(cell, folders=True)

    def _matches(self, cell: str, folders: bool) -> list[Path]:
        text = cell.replace("\\", "/")
        parts = tuple(name for name in names_in(cell) if name != "..")
        if not parts or (not folders and text.endswith("/")):
            return []
        # Unlike Path's, these do not raise on a long cell of free text.
        exists = os.path.isdir if folders else os.path.isfile
        own, beside_table = (os.path.join(folder, text) for folder in (self.root, self._table_folder))  # noqa: PTH118
        if exists(own) or (not folders and _lies_in_a_file(own)):
            return [absolute(own)]
        if found := self._ending_with(parts, folders):
            return found
        if beside_table != own and exists(beside_table):
            return [absolute(beside_table)]
        # A path of another machine counts from where it meets ours.
        found = next(filter(None, (self._whole(parts[start:], folders) for start in range(1, len(parts)))), [])
        return [] if found and os.path.isdir(self.root / text.rstrip("/").rpartition("/")[0]) else found  # noqa: PTH112

    def _whole(self, parts: Names, folders: bool) -> list[Path]:
        """Numbered files recur in every folder, so the ending must name all folders that tell the images apart."""
        if (parts, folders) not in self._whole_matches and (found := self._ending_with(parts, folders)):
            self._whole_matches[parts, folders] = [p for p in found if len(p.parts) - self._shared_depth <= len(parts)]
        return self._whole_matches.get((parts, folders), [])

    def _ending_with(self, parts: Names, folders: bool) -> list[Path]:
        """Upper and lower case count as one only if no path matches exactly."""
        index = self._folders_by_ending if folders else self._files_by_ending
        candidates = index.ending_with(tuple(map(_folded, parts[-self._indexed_names :])))
        for fold in (str, _folded) if candidates else ():
            ending = fold("/" + "/".join(parts))
            forms = ((path, form) for path in candidates for form in (path.as_posix(), without_suffix(path.as_posix())))
            if found := list(dict.fromkeys(path for path, form in forms if fold(form).endswith(ending))):
                return _without_rare_twins([path for path in found if path not in self._found.side_files] or found)
        return []

    def _by_ending(self, paths: list[Path]) -> PathEndings[Path]:
        forms = ((path, name) for path in paths for name in {path.name, without_suffix(path.name)})
        start = -self._indexed_names
        return PathEndings((tuple(map(_folded, (*path.parts[start:-1], name))), path) for path, name in forms)

    @cached_property
    def _indexed_names(self) -> int:
        """Enough to tell all images apart, so that a name shared by thousands of files does not cost their square."""
        return max((len(file.parts) - self._shared_depth for file in self._images), default=1)

    @cached_property
    def _shared_depth(self) -> int:
        return len(Path(os.path.commonpath(list({file.parent for file in self._images}))).parts)

    @cached_property
    def _images(self) -> list[Path]:
        """A row may name `7_overlay` on purpose, but a column of masks is no column of images."""
        return self._found.images + [file for file, kind in self._found.side_files.items() if kind == SIDE_FILE]

    @cached_property
    def _found(self) -> Found:
        return look_through(self.root)

    @cached_property
    def _files_by_ending(self) -> PathEndings[Path]:
        return self._by_ending(self._images)

    @cached_property
    def _folders_by_ending(self) -> PathEndings[Path]:
        folders = {above for home in {file.parent for file in self._images} for above in (home, *home.parents)}
        return self._by_ending(sorted(folders - {self.root, *self.root.parents}))


def _lies_in_a_file(path: str) -> bool:
    """As a slide's tile or an archive's image does."""
    return os.path.isfile(os.path.dirname(path)) and file_of(Path(path)) != Path(path)  # noqa: PTH113, PTH120


def _without_rare_twins(found: list[Path]) -> list[Path]:
    """An id means `7.jpg`, and not the `7.gif` or `7.psd` beside it."""
    homes = {path.parent for path in found if path.suffix.lower() not in _RARE_SUFFIXES}
    return [path for path in found if path.suffix.lower() not in _RARE_SUFFIXES or path.parent not in homes]


def _folded(text: str) -> str:
    """macOS spells an accented letter as two characters."""
    return unicodedata.normalize("NFC", text).casefold()


# --- Which column of a table names the images, and which files each of its cells means.

_ROWS_TO_TRY = 50
_CELLS_TO_PROBE, _MOST_MISSING = 2_000, 50_000
_TITLE_OF_IMAGES = re.compile(r"(image|img|file)(name|id|path|file)?|id")


class ImageColumn:
    def __init__(self, cells: Cells, name: str | None, locator: ImageLocator, taken: Collection[int | None]) -> None:
        """The column that was named, or `path`, or else the one whose cells name images. It is none of `taken`."""
        self._cells, self._locator = cells, locator
        self._rows = cells.rows[:: max(1, len(cells.rows) // _ROWS_TO_TRY)]
        index = cells.require(name, "--image-column") if name else cells.find("path")
        self.index = self._guess(taken) if index is None else index
        cells.check_saved([self.index])
        self.searched: dict[Path, Found] = {}
        """What lies in each folder that a cell has named."""
        self._folders_first = self._names_folders()

    def images_of(self, cell: str, where: str) -> tuple[list[Path], Path | None]:
        """The files that a cell means, and the folder if it names one."""
        folders = self._locator.folders(cell) if self._folders_first else []
        files = [] if folders else self._locator.files(cell)
        if len(found := files or folders or self._locator.folders(cell)) > 1:
            raise LookalikeError(
                f"{where}: {cell!r} matches {some_of(found)}. Give full paths, or narrow the search with --images."
            )
        if files or not found:
            return files, None
        self.searched[found[0]] = search(found[0])
        return self.searched[found[0]].images, found[0]

    def refuse_if_mostly_missing(self, rows: Iterable[list[str]]) -> None:
        """From a sample, so that a huge table for images that are elsewhere is not looked up row by row."""
        cells = list(dict.fromkeys(row[self.index] for row in rows))
        if len(cells) <= _MOST_MISSING:
            return
        probed = [cells[index] for index in sorted(random.Random(0).sample(range(len(cells)), _CELLS_TO_PROBE))]
        counts = [len(self.images_of(cell, str(self._cells.path))[0]) for cell in probed]
        missing, found = (round(count * len(cells) / len(probed)) for count in (counts.count(0), sum(counts)))
        if missing > max(found, _MOST_MISSING):
            # The first rows are those that the user will look at.
            first = [cell for cell in cells[:10] if not self.images_of(cell, str(self._cells.path))[0]]
            examples = first or [cell for cell, count in zip(probed, counts, strict=True) if not count][:10]
            raise LookalikeError(
                f"About {missing} of {missing + found} images could not be read, too many to go on: "
                f"{', '.join(f'{cell} (not found)' for cell in examples)} and more. "
                "Repair or remove them, or check --images."
            )

    def _names_folders(self) -> bool:
        """Study 7 is a folder even if another has a slice 7.png, and image 1 a file even if a class is called 1."""
        cells = [row[self.index] for row in self._rows if without_suffix(row[self.index]) == row[self.index]]
        folders = {cell: found[0] for cell in cells if (found := self._locator.folders(cell))}
        files = {cell: found[0] for cell in (cells if folders else ()) if (found := self._locator.files(cell))}
        if not folders or len(files) > len(folders):
            return False
        names = {name for row in self._cells.rows for name in names_in(row[self.index])[-1:]}
        for cell in files.keys() & folders.keys():
            if not names & {above.name for above in files[cell].parents}:
                raise LookalikeError(
                    f"{self._cells.path}: {cell!r} matches {files[cell]} and the folder {folders[cell]}. "
                    "Give full paths, or narrow the search with --images."
                )
        return True

    def _guess(self, taken: Collection[int | None]) -> int:
        cells, locator = self._cells, self._locator
        columns = [index for index, title in enumerate(cells.header) if title and index not in taken]
        cells.check_saved(index for index in columns if index in cells.unsaved and self._promise(index))
        finders: list[Callable[[str], list[Path]]] = [
            lambda cell: [file for file in locator.files(cell) if is_image(file) and not holds_many(file)],
            lambda cell: list(filter(holds_many, locator.files(cell))),
            locator.folders,
        ]
        best = next((found for find in finders if (found := self._naming_column(columns, find)) is not None), None)
        if best is None:
            raise LookalikeError(
                f"No column of {cells.path} names an image under {locator.root}. "
                f"Its columns are: {', '.join(cells.header)}. Give the images' folder with --images. "
                f"{cells.unsaved_among(columns)}".rstrip()
            )
        # Row numbers match numbered files by chance, and patients match their folders.
        for other in columns:
            matches = (locator.files(row[other]) or locator.folders(row[other]) for row in self._rows)
            if self._promise(other) > self._promise(best) and not any(matches):
                raise LookalikeError(
                    f"In {cells.path} the column {cells.header[other]} seems to name the images, but only "
                    f"{cells.header[best]} matches any under {locator.root}. Check --images, or set --image-column."
                )
        note(f"Finding the images by the column {cells.header[best]}.")
        return best

    def _promise(self, index: int) -> int:
        """How much a column looks like one of images, whether or not they are found."""
        values = [row[index] for row in self._rows]
        if sum(without_suffix(value) != value for value in values) > len(values) / 2:
            return 2
        title = column_key(self._cells.header[index])
        return int(bool(_TITLE_OF_IMAGES.fullmatch(title)) and (title != "id" or values[0].startswith("0")))

    def _naming_column(self, columns: list[int], matches: Callable[[str], list[Path]]) -> int | None:
        found = {index: [tuple(matches(row[index])) for row in self._rows] for index in columns}
        distinct = {index: len(set(filter(None, files))) for index, files in found.items()}
        best = max(distinct, key=distinct.__getitem__, default=None)
        if best is None or not distinct[best]:
            return None
        others = [index for index in found if distinct[index] >= 0.8 * distinct[best] and found[index] != found[best]]
        if others:
            titles = some_of(self._cells.header[index] for index in [best, *others])
            raise LookalikeError(
                f"Several columns of {self._cells.path} name images: {titles}. Choose with --image-column."
            )
        return best
