"""From a table's cell, a path or an id, to the file or folder that it means."""

import os
from collections import defaultdict
from functools import cached_property
from pathlib import Path, PureWindowsPath

from lookalike.data.image_files import absolute, find_images, without_suffix


class ImageLocator:
    def __init__(self, table_folder: Path, images_folder: Path | None) -> None:
        self.root = images_folder or table_folder
        self._bases = [images_folder, table_folder] if images_folder else [table_folder]

    def files(self, cell: str) -> list[Path]:
        """The file at that path or, failing that, every image whose path ends with it, with or without a suffix."""
        return self._matches(cell, folders=False)

    def folders(self, cell: str) -> list[Path]:
        return self._matches(cell, folders=True)

    def _matches(self, cell: str, folders: bool) -> list[Path]:
        text = cell.replace("\\", "/")
        parts = [part for part in text.split("/") if part not in ("", ".", "..")]
        if not parts:
            return []
        # Unlike Path's, these do not raise on a long cell of free text.
        exists = os.path.isdir if folders else os.path.isfile
        for base in self._bases:
            if exists(base / text):
                return [absolute(base / text)]
        index = self._folders_by_ending if folders else self._files_by_ending
        # A path of another machine counts from wherever it meets ours.
        foreign = PureWindowsPath(cell).anchor and not os.path.isdir(text.rstrip("/").rpartition("/")[0])  # noqa: PTH112
        for start in range(len(parts) if foreign else 1):
            found = _ending_with(parts[start:], index)
            if start and start == len(parts) - 1:
                # Numbered files recur in every folder, so a name alone must not lead into another.
                found = [path for path in found if path.parent in self._bases]
            if found:
                return found
        return []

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


def _by_ending(paths: list[Path]) -> dict[str, list[Path]]:
    """By the last name and the last few, so that a name shared by thousands of files does not cost their square."""
    index = defaultdict(list)
    for path in paths:
        for name in {path.name, without_suffix(path.name)}:
            for count in range(min(4, len(path.parts))):
                index["/".join([*path.parts[-1 - count : -1], name]).casefold()].append(path)
    return index


def _ending_with(parts: list[str], index: dict[str, list[Path]]) -> list[Path]:
    """In this very case, if any do."""
    ending, candidates = "/" + "/".join(parts), index.get("/".join(parts[-4:]).casefold(), [])
    for fold in (str, str.casefold):
        found = [
            path
            for path in candidates
            if any(fold(form).endswith(fold(ending)) for form in (path.as_posix(), without_suffix(path.as_posix())))
        ]
        if found:
            return found
    return []
