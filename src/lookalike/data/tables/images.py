"""Finding the column of a table that names the images, and the files that its cells refer to.

A cell may be an id, a path, or a path of another machine. Only the end of such a path can be compared with the paths
here.
"""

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
from lookalike.io.files import Found, absolute, is_image, is_volume_or_slide, search, search_for_lookup, without_suffix
from lookalike.io.reader import PICTURE_SUFFIXES
from lookalike.io.sidecars import SIDECAR_FILE
from lookalike.io.tables import Cells, column_key

Item = TypeVar("Item")
Names = tuple[str, ...]
_MOST_NAMES = 64  # A long cell of free text must not cost the square of its slashes.
_RARE_SUFFIXES = PICTURE_SUFFIXES - {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".tif", ".tiff", ".bmp", ".webp"}
_ROWS_TO_TRY = 50
_CELLS_TO_PROBE, _MOST_MISSING = 2_000, 50_000
_TITLE_OF_IMAGES = re.compile(r"(image|img|file)(name|id|path|file)?|id")


def names_in(path: str) -> Names:
    """Split a path into the names of its folders and its file. Forward slashes and backslashes both separate them."""
    return tuple(name for name in path.replace("\\", "/").split("/") if name not in ("", "."))[-_MOST_NAMES:]


class PathEndings(Generic[Item]):
    """An index that looks up items by the last few names of their paths."""

    def __init__(self, entries: Iterable[tuple[Names, Item]]) -> None:
        self._items: dict[Names, list[Item]] = {}
        for names, item in entries:
            for start in range(len(names)):
                self._items.setdefault(names[start:], []).append(item)

    def ending_with(self, names: Names) -> list[Item]:
        return self._items.get(names, [])

    def matches(self, names: Names) -> Iterator[tuple[Names, list[Item]]]:
        """Yield each ending of `names` that some indexed paths share, with the items of those paths, longest first."""
        return ((names[start:], items) for start in range(len(names)) if (items := self.ending_with(names[start:])))


class ImageLocator:
    """Finds the files or folders that a table's cell refers to, whether the cell holds a path or an id."""

    def __init__(self, table_folder: Path, images_folder: Path | None) -> None:
        self.root = images_folder or table_folder
        self._table_folder = table_folder
        self._whole_matches: dict[tuple[Names, bool], list[Path]] = {}

    def files(self, cell: str) -> list[Path]:
        """Return the file at the cell's path or, if there is none, every image whose path ends with the cell.

        The cell may lack the suffix.
        """
        return self._matches(cell, folders=False)

    def folders(self, cell: str) -> list[Path]:
        return self._matches(cell, folders=True)

    def _matches(self, cell: str, folders: bool) -> list[Path]:
        text = cell.replace("\\", "/")
        parts = tuple(name for name in names_in(cell) if name != "..")
        if not parts or (not folders and text.endswith("/")):
            return []
        # Unlike the methods of Path, these functions do not raise on a long cell of free text.
        exists = os.path.isdir if folders else os.path.isfile
        below_root, beside_table = (os.path.join(folder, text) for folder in (self.root, self._table_folder))  # noqa: PTH118
        if exists(below_root) or (not folders and _lies_in_a_file(below_root)):
            return [absolute(below_root)]
        if paths := self._ending_with(parts, folders):
            return paths
        if beside_table != below_root and exists(beside_table):
            return [absolute(beside_table)]
        # For a path of another machine, leading folders are dropped until the remainder matches a path here.
        paths = next(filter(None, (self._whole(parts[start:], folders) for start in range(1, len(parts)))), [])
        return [] if paths and os.path.isdir(self.root / text.rstrip("/").rpartition("/")[0]) else paths  # noqa: PTH112

    def _whole(self, parts: Names, folders: bool) -> list[Path]:
        """Return the paths that end with `parts`, if `parts` covers every folder below the images' common folder.

        A shorter ending is not trusted, because numbered file names recur in every folder.
        """
        if (parts, folders) not in self._whole_matches and (paths := self._ending_with(parts, folders)):
            self._whole_matches[parts, folders] = [
                path for path in paths if len(path.parts) - self._shared_depth <= len(parts)
            ]
        return self._whole_matches.get((parts, folders), [])

    def _ending_with(self, parts: Names, folders: bool) -> list[Path]:
        """Return the paths that end with `parts`. Letter case is ignored only if no path matches exactly."""
        index = self._folders_by_ending if folders else self._files_by_ending
        candidates = index.ending_with(tuple(map(_folded, parts[-self._indexed_names :])))
        for fold in (str, _folded) if candidates else ():
            ending = fold("/" + "/".join(parts))
            forms = ((path, form) for path in candidates for form in (path.as_posix(), without_suffix(path.as_posix())))
            if paths := list(dict.fromkeys(path for path, form in forms if fold(form).endswith(ending))):
                return _without_rare_twins([path for path in paths if path not in self._listing.sidecar_files] or paths)
        return []

    def _by_ending(self, paths: list[Path]) -> PathEndings[Path]:
        forms = ((path, name) for path in paths for name in {path.name, without_suffix(path.name)})
        start = -self._indexed_names
        return PathEndings((tuple(map(_folded, (*path.parts[start:-1], name))), path) for path, name in forms)

    @cached_property
    def _indexed_names(self) -> int:
        """The number of trailing names of each path to index: enough to tell all images apart.

        With fewer, a file name that thousands of folders share would make the lookups take quadratic time.
        """
        return max((len(file.parts) - self._shared_depth for file in self._images), default=1)

    @cached_property
    def _shared_depth(self) -> int:
        return len(Path(os.path.commonpath(list({file.parent for file in self._images}))).parts)

    @cached_property
    def _images(self) -> list[Path]:
        """The files that a cell may name.

        Sidecar files such as `7_overlay` are included, since a row may name one on purpose. Masks are not, so that a
        column of masks is never taken for the images.
        """
        return self._listing.images + [
            file for file, kind in self._listing.sidecar_files.items() if kind == SIDECAR_FILE
        ]

    @cached_property
    def _listing(self) -> Found:
        return search_for_lookup(self.root)

    @cached_property
    def _files_by_ending(self) -> PathEndings[Path]:
        return self._by_ending(self._images)

    @cached_property
    def _folders_by_ending(self) -> PathEndings[Path]:
        folders = {above for home in {file.parent for file in self._images} for above in (home, *home.parents)}
        return self._by_ending(sorted(folders - {self.root, *self.root.parents}))


def _lies_in_a_file(path: str) -> bool:
    """Return whether the path names something inside a file, such as a slide's tile or an archive's image."""
    return os.path.isfile(os.path.dirname(path)) and file_of(Path(path)) != Path(path)  # noqa: PTH113, PTH120


def _without_rare_twins(paths: list[Path]) -> list[Path]:
    """Drop files of rare formats that lie beside a match of a common format. The id 7 means `7.jpg`, not `7.gif`."""
    folders = {path.parent for path in paths if path.suffix.lower() not in _RARE_SUFFIXES}
    return [path for path in paths if path.suffix.lower() not in _RARE_SUFFIXES or path.parent not in folders]


def _folded(text: str) -> str:
    """Return the text without case and with accents normalised, since macOS stores an accented letter as two
    characters.
    """
    return unicodedata.normalize("NFC", text).casefold()


class ImageColumn:
    """The column of a table that names the images, and the files that each of its cells refers to."""

    def __init__(self, cells: Cells, name: str | None, locator: ImageLocator, taken: Collection[int | None]) -> None:
        """Use the column called `name`, or else the column `path`, or else the column whose cells match images.

        The `taken` columns are never guessed.
        """
        self._cells, self._locator = cells, locator
        self._rows = cells.rows[:: max(1, len(cells.rows) // _ROWS_TO_TRY)]
        index = cells.require(name, "--image-column") if name else cells.find("path")
        self.index = self._guess(taken) if index is None else index
        cells.check_saved([self.index])
        self.searched: dict[Path, Found] = {}
        """The files that were found in each folder that a cell has named."""
        self._folders_first = self._names_folders()

    def images_of(self, cell: str, where: str) -> tuple[list[Path], Path | None]:
        """Return the image files that a cell refers to, and the folder if the cell names one.

        `where` names the table and the line, for an error message.
        """
        folders = self._locator.folders(cell) if self._folders_first else []
        files = [] if folders else self._locator.files(cell)
        if len(matches := files or folders or self._locator.folders(cell)) > 1:
            raise LookalikeError(
                f"{where}: {cell!r} matches {some_of(matches)}. Give full paths, or narrow the search with --images."
            )
        if files or not matches:
            return files, None
        self.searched[matches[0]] = search(matches[0])
        return self.searched[matches[0]].images, matches[0]

    def refuse_if_mostly_missing(self, rows: Iterable[list[str]]) -> None:
        """Raise if a random sample of a huge table's rows shows that most of its images are missing.

        This saves looking up every row of a table whose images are elsewhere.
        """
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
        """Return whether the column's cells should be looked up as folders before files.

        Study 7 is a folder even if another study has a slice 7.png. Image 1 is a file even if a class folder is called
        1.
        """
        cells = [row[self.index] for row in self._rows if without_suffix(row[self.index]) == row[self.index]]
        folders = {cell: paths[0] for cell in cells if (paths := self._locator.folders(cell))}
        files = {cell: paths[0] for cell in (cells if folders else ()) if (paths := self._locator.files(cell))}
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
        """Return the index of the column whose cells match images, or raise if no column clearly does."""
        cells, locator = self._cells, self._locator
        columns = [index for index, title in enumerate(cells.header) if title and index not in taken]
        cells.check_saved(index for index in columns if index in cells.unsaved and self._image_name_score(index))
        finders: list[Callable[[str], list[Path]]] = [
            lambda cell: [file for file in locator.files(cell) if is_image(file) and not is_volume_or_slide(file)],
            lambda cell: list(filter(is_volume_or_slide, locator.files(cell))),
            locator.folders,
        ]
        best = next((column for find in finders if (column := self._naming_column(columns, find)) is not None), None)
        if best is None:
            raise LookalikeError(
                f"No column of {cells.path} names an image under {locator.root}. "
                f"Its columns are: {', '.join(cells.header)}. Give the images' folder with --images. "
                f"{cells.unsaved_among(columns)}".rstrip()
            )
        # Row numbers match numbered files by chance, and patients match their folders.
        for other in columns:
            matches = (locator.files(row[other]) or locator.folders(row[other]) for row in self._rows)
            if self._image_name_score(other) > self._image_name_score(best) and not any(matches):
                raise LookalikeError(
                    f"In {cells.path} the column {cells.header[other]} seems to name the images, but only "
                    f"{cells.header[best]} matches any under {locator.root}. Check --images, or set --image-column."
                )
        note(f"Finding the images by the column {cells.header[best]}.")
        return best

    def _image_name_score(self, index: int) -> int:
        """Score from 0 to 2 how much a column's title and cells look like image names, without any file search."""
        values = [row[index] for row in self._rows]
        if sum(without_suffix(value) != value for value in values) > len(values) / 2:
            return 2
        title = column_key(self._cells.header[index])
        return int(bool(_TITLE_OF_IMAGES.fullmatch(title)) and (title != "id" or values[0].startswith("0")))

    def _naming_column(self, columns: list[int], matches: Callable[[str], list[Path]]) -> int | None:
        """Return the column whose cells match the most distinct files, or None if no cell matches.

        Raise if another column comes close.
        """
        matched = {index: [tuple(matches(row[index])) for row in self._rows] for index in columns}
        distinct = {index: len(set(filter(None, files))) for index, files in matched.items()}
        best = max(distinct, key=distinct.__getitem__, default=None)
        if best is None or not distinct[best]:
            return None
        others = [
            index for index in matched if distinct[index] >= 0.8 * distinct[best] and matched[index] != matched[best]
        ]
        if others:
            titles = some_of(self._cells.header[index] for index in [best, *others])
            raise LookalikeError(
                f"Several columns of {self._cells.path} name images: {titles}. Choose with --image-column."
            )
        return best
