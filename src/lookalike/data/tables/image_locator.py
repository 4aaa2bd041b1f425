"""From a table's cell, a path or an id, to the file or folder that it means."""

import os
import unicodedata
from functools import cached_property
from pathlib import Path

from lookalike.data.images.archives import file_of
from lookalike.data.images.files import Found, absolute, look_through, without_suffix
from lookalike.data.images.reader import PICTURE_SUFFIXES
from lookalike.data.images.side_files import SIDE_FILE
from lookalike.data.path_endings import Names, PathEndings, names_in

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
