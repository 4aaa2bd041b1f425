"""From a table's cell, a path or an id, to the file or folder that it means."""

import os
import unicodedata
from functools import cached_property
from pathlib import Path

from lookalike.data.images.files import absolute, find_images, without_suffix
from lookalike.data.path_endings import Names, PathEndings, names_in

_INDEXED_NAMES = 4


class ImageLocator:
    def __init__(self, table_folder: Path, images_folder: Path | None) -> None:
        self.root = images_folder or table_folder
        self._table_folder = table_folder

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
        if exists(self.root / text):
            return [absolute(self.root / text)]
        index = self._folders_by_ending if folders else self._files_by_ending
        if found := _ending_with(parts, index):
            return found
        if exists(self._table_folder / text):
            return [absolute(self._table_folder / text)]
        if os.path.isdir(self.root / text.rstrip("/").rpartition("/")[0]):  # noqa: PTH112
            return []
        # A path of another machine counts from where it meets ours. Numbered files recur in every folder, so what is
        # left of it must name all folders that tell the images apart.
        for start in range(1, len(parts)):
            found = _ending_with(parts[start:], index)
            if found := [path for path in found if len(path.parts) - self._shared_depth <= len(parts) - start]:
                return found
        return []

    @cached_property
    def _shared_depth(self) -> int:
        return len(Path(os.path.commonpath(list({file.parent for file in self._images}))).parts)

    @cached_property
    def _images(self) -> list[Path]:
        return find_images(self.root)

    @cached_property
    def _files_by_ending(self) -> PathEndings[Path]:
        return _by_ending(self._images)

    @cached_property
    def _folders_by_ending(self) -> PathEndings[Path]:
        folders = {above for home in {file.parent for file in self._images} for above in (home, *home.parents)}
        return _by_ending(sorted(folders - {self.root, *self.root.parents}))


def _folded(text: str) -> str:
    """macOS spells an accented letter as two characters."""
    return unicodedata.normalize("NFC", text).casefold()


def _by_ending(paths: list[Path]) -> PathEndings[Path]:
    """By the last name and the last few, so that a name shared by thousands of files does not cost their square."""
    forms = ((path, name) for path in paths for name in {path.name, without_suffix(path.name)})
    return PathEndings((tuple(map(_folded, (*path.parts[-_INDEXED_NAMES:-1], name))), path) for path, name in forms)


def _ending_with(parts: Names, index: PathEndings[Path]) -> list[Path]:
    """Upper and lower case count as one only if no path matches exactly."""
    ending, candidates = "/" + "/".join(parts), index.ending_with(tuple(map(_folded, parts[-_INDEXED_NAMES:])))
    for fold in (str, _folded):
        forms = ((path, form) for path in candidates for form in (path.as_posix(), without_suffix(path.as_posix())))
        if found := list(dict.fromkeys(path for path, form in forms if fold(form).endswith(fold(ending)))):
            return found
    return []
