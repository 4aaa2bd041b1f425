"""Which column of a table names the images, and which files each of its cells means."""

import random
import re
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

from lookalike.console import note
from lookalike.data.images.files import Found, holds_many, is_image, search, without_suffix
from lookalike.data.path_endings import names_in
from lookalike.data.tables.cells import Cells, column_key
from lookalike.data.tables.image_locator import ImageLocator
from lookalike.errors import LookalikeError, some_of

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
