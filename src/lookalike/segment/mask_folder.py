"""The folder that predicted masks are written to, which must never lie among the user's images or true masks."""

import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from lookalike.console import warn
from lookalike.errors import LookalikeError, some_of
from lookalike.io.files import MASK_ENDING, is_image, without_suffix
from lookalike.io.slides import is_tile
from lookalike.storage.atomic import private_folder
from lookalike.storage.spreadsheet import read_csv, write_csv

SIZES_FILE = "mask-sizes.csv"
_FIRST_COLUMNS = "path", "mask"

Row = dict[str, str | float]


class MaskFolder:
    """Names the mask files of the images at `paths` in `data`, with the same subfolders under `out`."""

    def __init__(self, out: Path, data: Path, paths: Sequence[Path], overwrite: bool) -> None:
        self._out, self._data, self._overwrite = out, data, overwrite
        folders = [path.parent.parent if is_tile(path) and path != data else path.parent for path in paths]
        self._root = data if data.is_dir() else Path(os.path.commonpath(folders))

    def file(self, path: Path, ending: str) -> Path:
        folder = path if path == self._root else path.parent
        inner = folder.relative_to(self._root) if folder.is_relative_to(self._root) else Path(folder.name)
        return self._out / inner / f"{without_suffix(path.name)}{ending}"

    def write_sizes(self, rows: Sequence[Row]) -> None:
        """Write the table of the masks' sizes, and keep the rows of any other masks that an earlier command wrote."""
        earlier = read_csv(file) if (file := self._out / SIZES_FILE).exists() else []
        if earlier and tuple(earlier[0])[:2] != _FIRST_COLUMNS:
            warn(f"{file} is another table, so the sizes of the masks are not written.")
            return
        written = {row["mask"] for row in rows}
        write_csv(file, [*(row for row in earlier if row["mask"] not in written), *rows], _FIRST_COLUMNS)

    def check(self, targets: list[tuple[Path, Path]]) -> None:
        """Raise an error if writing the masks could overwrite images, true masks, each other or earlier results.

        Each of `targets` pairs an image with a file that would be written for it.
        """
        out, data, overwrite = self._out, self._data, self._overwrite
        if out.is_file():
            raise LookalikeError(f"{out} is a file. Give -o a folder.")
        # A mask has the name of its image. Among the images it would replace that image, or be read as an image later.
        folders = {folder.resolve() for folder in {path.parent for path, _ in targets}}
        trees = {data.resolve()} if is_image(data) else {data.resolve(), *folders}
        originals, homes = {path.resolve() for path, _ in targets}, {target.parent for _, target in targets}
        if (
            trees & {out.resolve(), *out.resolve().parents}
            or folders & {home.resolve() for home in homes}
            or any(target.resolve() in originals for _, target in targets)
        ):
            raise LookalikeError(f"Masks in {out} would lie among the images. Give -o a folder outside of the data.")
        stems = {(target.parent, without_suffix(path.name)) for path, target in targets}
        for file in (file for home in homes if home.is_dir() for file in home.iterdir()):
            if (file.parent, stem := without_suffix(file.name)) not in stems and (
                file.parent,
                MASK_ENDING.sub("", stem),
            ) in stems:
                raise LookalikeError(
                    f"{out} holds true masks, such as {file.name}. Give -o a separate folder for the predicted masks."
                )
        owners = defaultdict(list)
        for path, target in targets:
            owners[str(target).casefold()].append(path)
        if clash := next((paths for paths in owners.values() if len(paths) > 1), None):
            raise LookalikeError(
                f"{clash[0]} and {clash[1]} would get the same mask file. Rename one of the two images."
            )
        if not overwrite and (existing := [target.name for _, target in targets if target.exists()]):
            raise LookalikeError(f"{out} already holds {some_of(existing, 3)}. Choose another -o, or pass --overwrite.")
        private_folder(out)
