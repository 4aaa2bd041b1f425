"""Whole slides, through OpenSlide. A tile has a path below its slide, such as `a.svs/tile_1024_512_448_224`.

Only the levels of the scan are read. The label and the macro picture, which can show a name, never are.
"""

import math
import os
import re
import shutil
import tempfile
import weakref
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from lookalike.errors import Message
from lookalike.io.faults import (
    MOST_PIXELS_OF_A_FILE,
    MOST_TILES,
    PassingFault,
    PastLimit,
    stop_if_passing,
    using_temporary_folder,
)
from lookalike.io.formats import tiff
from lookalike.io.raster import Refused, on_white

SLIDE_SUFFIXES = (".svs", ".ndpi", ".bif", ".scn", ".qptiff", ".mrxs", ".vms", ".vmu", ".svslide", ".czi")
DEFAULT_TILE_SIZE, DEFAULT_MICRONS = 224, 0.5
_TILE = re.compile(r"tile_(\d+)_(\d+)_(\d+)_(\d+)")
_OPEN_SLIDES, _LONGEST_READ, _SHORTEST_READ, _SAMPLES_ALONG_A_TILE = 4, 2048, 256, 8
_DAMAGE = 128, 128, 128
# Glass is bright and grey. Stain has a colour, and unstained or grey tissue is darker.
_LEAST_COLOUR, _DARKEST_GLASS, _BRIGHTEST_EDGE, _LEAST_TISSUE = 18, 190, 30, 0.25

PixelBox = tuple[int, int, int, int]
"""Left, top, right and bottom, in the slide's full-size pixels."""


@dataclass(frozen=True)
class Tiling:
    size: int = DEFAULT_TILE_SIZE
    microns: float = DEFAULT_MICRONS
    """Per pixel of a tile."""


def is_tile(path: Path) -> bool:
    return box_of(path) is not None and path.parent.is_file()


def box_of(tile: Path) -> PixelBox | None:
    """None for any other path. The slide need not be in reach."""
    if not (found := _TILE.fullmatch(tile.name)):
        return None
    left, top, side, _ = map(int, found.groups())
    return left, top, left + side, top + side


def tile_content(tile: Path) -> bytes:
    """As a Netpbm file, whose bytes depend on the pixels alone."""
    left, top, side, size = map(int, tile.name.split("_")[1:])
    if not (0 < size <= _LONGEST_READ and 0 < side <= 64 * _LONGEST_READ):
        raise Refused("no tile has that size")
    return (
        b"P6 %d %d 255\n" % (size, size)
        + Slide(tile.parent).region((left, top, left + side, top + side), size).tobytes()
    )


class Slide:
    def __init__(self, path: Path) -> None:
        status = path.stat()
        self.path, self._stamp = path, (status.st_size, status.st_mtime_ns)
        _, self.size, self._downsamples, self._facts = _opened(path, self._stamp)

    @property
    def microns(self) -> float | None:
        """Per full-size pixel, if the file says. A TIFF's 72 or 300 dots per inch are no such statement."""
        facts = self._facts
        stated = float(facts.get("openslide.mpp-x") or 0) or 10 / float(
            facts.get("openslide.objective-power") or math.inf
        )
        return stated if 0.01 < stated < 20 else None

    def tiles(self, tiling: Tiling) -> list[Path]:
        """Those with tissue, row by row. Without a stated resolution, the slide is taken to have the tiling's."""
        side = max(1, round(tiling.size * tiling.microns / (self.microns or tiling.microns)))
        columns, rows = (length // side for length in self.size)
        if not columns * rows:
            raise Refused(f"it is smaller than one tile of {side} pixels")
        if columns * rows > MOST_TILES:
            excess = f"would have {columns * rows:,} tiles, and the limit for one slide is {MOST_TILES:,}"
            raise PastLimit(self.path, excess, "Raise --tile-size or --microns-per-pixel.")
        small = self.region((0, 0, columns * side, rows * side), columns * _SAMPLES_ALONG_A_TILE, marks_damage=True)
        shares = np.asarray(
            Image.fromarray(_is_tissue(np.asarray(small)) * np.uint8(255)).resize((columns, rows), Image.Resampling.BOX)
        )
        found = zip(*np.nonzero(shares >= 255 * _LEAST_TISSUE), strict=True)
        return [self.path / f"tile_{column * side}_{row * side}_{side}_{tiling.size}" for row, column in found]

    def thumbnail(self, side: int) -> Image.Image:
        return self.region((0, 0, *self.size), max(1, round(side * self.size[0] / max(self.size))), marks_damage=True)

    def region(self, box: PixelBox, width: int, marks_damage: bool = False) -> Image.Image:
        """From the smallest level that is fine enough, a block at a time, so that memory does not grow with the box.

        With `marks_damage`, what cannot be read is grey. That counts as tissue, so its tiles are tried, and listed.
        """
        scale = width / (box[2] - box[0])
        level = max(0, bisect_right(self._downsamples, 1.01 / scale) - 1)
        downsample = self._downsamples[level]
        if (pixels := (box[2] - box[0]) * (box[3] - box[1]) / downsample**2) > MOST_PIXELS_OF_A_FILE:
            excess = (
                f"has no level small enough for an overview, which would read {pixels / 1e9:,.0f} gigapixels. "
                f"The limit is {MOST_PIXELS_OF_A_FILE // 10**9}"
            )
            raise PastLimit(self.path, excess, "Save it as a pyramid.")
        whole = Image.new("RGB", (width, max(1, round(scale * (box[3] - box[1])))), _DAMAGE)
        steps = [max(1, int(side * downsample * scale)) for side in (_LONGEST_READ, _SHORTEST_READ)]

        def paste(left: int, top: int, right: int, bottom: int) -> None:
            size = [max(1, round(length / scale / downsample)) for length in (right - left, bottom - top)]
            block = self._read((box[0] + round(left / scale), box[1] + round(top / scale)), level, size)
            whole.paste(on_white(block).resize((right - left, bottom - top), reducing_gap=2), (left, top))

        for block in _blocks((0, 0, *whole.size), steps[0]):
            try:
                paste(*block)
            except Refused:
                if not marks_damage:
                    raise
                for piece in _blocks(block, steps[1]):
                    with suppress(Refused):
                        paste(*piece)
        return whole

    def _read(self, corner: tuple[int, int], level: int, size: list[int]) -> Image.Image:
        library = _library()
        with suppress(library.OpenSlideError):
            return _opened(self.path, self._stamp)[0].read_region(corner, level, size)
        # After one error OpenSlide refuses every call on that handle, and it may have been another thread's.
        _opened.cache_clear()
        try:
            with _open(self.path) as file:
                return file.read_region(corner, level, size)
        except library.OpenSlideError as error:
            stop_if_passing(error, self.path)
            raise Refused(f"damaged or truncated: {error}") from error


def _blocks(box: PixelBox, step: int) -> Iterator[PixelBox]:
    for top in range(box[1], box[3], step):
        for left in range(box[0], box[2], step):
            yield left, top, min(left + step, box[2]), min(top + step, box[3])


def _is_tissue(pixels: np.ndarray) -> np.ndarray:
    brightest, darkest = pixels.max(axis=2), pixels.min(axis=2)
    return ((brightest - darkest >= _LEAST_COLOUR) | (brightest < _DARKEST_GLASS)) & (brightest > _BRIGHTEST_EDGE)


@lru_cache(_OPEN_SLIDES)
def _opened(path: Path, stamp: tuple[int, int]) -> tuple[Any, tuple[int, int], tuple[float, ...], dict[str, str]]:
    """The handle, and what is asked of it before an error can spoil it: size, levels and resolution."""
    try:
        file = _open(path)
        facts = {name: file.properties.get(name) for name in ("openslide.mpp-x", "openslide.objective-power")}
        return file, file.dimensions, file.level_downsamples, facts
    except _library().OpenSlideError as error:
        stop_if_passing(error, path)
        raise Refused("damaged, or no slide that OpenSlide reads") from error


def _open(path: Path) -> Any:
    library = _library()
    # OpenSlide calls a file unsupported whatever kept it from opening the file, so the true cause must show here.
    with path.open("rb") as stream:
        is_tiff = re.match(tiff.SIGNATURE, stream.read(4))
        try:
            file = library.OpenSlide(path)
        except library.OpenSlideError:
            os.close(os.dup(stream.fileno()))  # This fails if no more files can be opened.
            if is_tiff or (file := _open_levels_alone(path)) is None:
                raise
        is_generic = file.properties.get("openslide.vendor") == "generic-tiff"
        if is_generic and tiff.starts_with_side_picture(tiff.open_tiff(stream)):
            raise Refused("its first page is not the scan, and OpenSlide does not know its format")
    return file


def _open_levels_alone(path: Path) -> Any:
    """OpenSlide refuses a whole DICOM slide for a flaw in its label's file. It gets links to the levels instead."""
    from lookalike.io.dicom.file import levels_of

    if not (levels := levels_of(path)):
        return None
    with using_temporary_folder():
        folder = Path(tempfile.mkdtemp(prefix="lookalike-"))
    try:
        with using_temporary_folder():
            for number, level in enumerate(levels):
                (folder / f"{number}.dcm").symlink_to(level.absolute())
        file = _library().OpenSlide(folder / "0.dcm")
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    weakref.finalize(file, shutil.rmtree, folder, ignore_errors=True)
    return file


def _library() -> Any:
    try:
        import openslide
    except ImportError as error:
        raise PassingFault(
            Message("Slides need two more packages: pip install openslide-python openslide-bin")
        ) from error
    return openslide
