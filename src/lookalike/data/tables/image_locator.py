"""From a table's cell, a path or an id, to the file or folder that it means."""

import os
import unicodedata
from collections import defaultdict
from functools import cached_property
from pathlib import Path

from lookalike.data.images.files import absolute, find_images, without_suffix
from lookalike.data.path_endings import endings_of, names_in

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
        parts = [name for name in names_in(cell) if name != ".."]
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
    def _files_by_ending(self) -> dict[str, list[Path]]:
        return _by_ending(self._images)

    @cached_property
    def _folders_by_ending(self) -> dict[str, list[Path]]:
        folders = {above for home in {file.parent for file in self._images} for above in (home, *home.parents)}
        return _by_ending(sorted(folders - {self.root, *self.root.parents}))


def _folded(text: str) -> str:
    """macOS spells an accented letter as two characters."""
    return unicodedata.normalize("NFC", text).casefold()


def _by_ending(paths: list[Path]) -> dict[str, list[Path]]:
    """By the last name and the last few, so that a name shared by thousands of files does not cost their square."""
    index = defaultdict(list)
    for path in paths:
        for name in {path.name, without_suffix(path.name)}:
            for ending in endings_of([*path.parts[-_INDEXED_NAMES:-1], name]):
                index[_folded(ending)].append(path)
    return index


def _ending_with(parts: list[str], index: dict[str, list[Path]]) -> list[Path]:
    """Upper and lower case count as one only if no path matches exactly."""
    ending, candidates = "/" + "/".join(parts), index.get(_folded("/".join(parts[-_INDEXED_NAMES:])), [])
    for fold in (str, _folded):
        found = [
            path
            for path in candidates
            if any(fold(form).endswith(fold(ending)) for form in (path.as_posix(), without_suffix(path.as_posix())))
        ]
        if found:
            return found
    return []
