"""From a table's cell, a path or an id, to the file that it means."""

import os
from collections import defaultdict
from functools import cached_property
from pathlib import Path

from lookalike.data.image_files import absolute, find_images


class ImageLocator:
    def __init__(self, table_folder: Path, images_folder: Path | None) -> None:
        self.root = images_folder or table_folder
        self._bases = [images_folder, table_folder] if images_folder else [table_folder]

    def matches(self, cell: str) -> list[Path]:
        """The file at that path or, failing that, every image whose path ends with it, with or without a suffix."""
        text = cell.replace("\\", "/")
        if not text:
            return []
        for base in self._bases:
            if os.path.isfile(base / text):  # noqa: PTH113 (Path.is_file raises on a long free-text cell)
                return [absolute(base / text)]
        ending = "/" + text.removeprefix("./").lstrip("/")
        candidates = self._by_name.get(ending.rpartition("/")[2].casefold(), [])
        for fold in (str, str.casefold):
            found = [
                file
                for file in candidates
                if any(fold(form.as_posix()).endswith(fold(ending)) for form in (file, file.with_suffix("")))
            ]
            if found:
                return found
        return []

    @cached_property
    def _by_name(self) -> dict[str, list[Path]]:
        index = defaultdict(list)
        for file in find_images(self.root):
            index[file.name.casefold()].append(file)
            index[file.stem.casefold()].append(file)
        return index
