"""Whole slides, through OpenSlide. A tile has a path below its slide, such as `a.svs/tile_1024_512_448_224`.

Only the levels of the scan are read. The label and the macro picture, which can show a name, never are.
"""

import math
import re
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from lookalike.data.images.limits import MAX_PIXELS
from lookalike.data.images.raster import on_white
from lookalike.data.images.tones import Refused
from lookalike.errors import LookalikeError

SLIDE_SUFFIXES = (".svs", ".ndpi")
DEFAULT_TILE_SIZE, DEFAULT_MICRONS = 224, 0.5
_TIFF_SUFFIXES = (".tif", ".tiff")
_TILE = re.compile(r"tile_(\d+)_(\d+)_(\d+)_(\d+)")
_OPEN_SLIDES, _LONGEST_READ, _SHORTEST_READ, _SAMPLES_ALONG_A_TILE = 4, 2048, 256, 8
_DAMAGE = 128, 128, 128
# Glass is bright and grey. Stain has a colour, and unstained or grey tissue is darker.
_LEAST_COLOUR, _DARKEST_GLASS, _BRIGHTEST_EDGE, _LEAST_TISSUE = 18, 190, 30, 0.25
_LEAST_BYTES_OF_A_LARGE_TIFF = 1_000_000

PixelBox = tuple[int, int, int, int]
"""Left, top, right and bottom, in the slide's full-size pixels."""


@dataclass(frozen=True)
class Tiling:
    size: int = DEFAULT_TILE_SIZE
    microns: float = DEFAULT_MICRONS
    """Per pixel of a tile."""


def is_slide(path: Path, asks_for_tiles: bool = False) -> bool:
    """A tiled TIFF is one if tiles were asked for, or if it is too large to be read as one image."""
    if (suffix := path.suffix.lower()) not in _TIFF_SUFFIXES or not path.is_file():
        return suffix in SLIDE_SUFFIXES and path.is_file()
    if not asks_for_tiles and path.stat().st_size < _LEAST_BYTES_OF_A_LARGE_TIFF:
        return False
    import tifffile

    try:
        with tifffile.TiffFile(path) as file:
            page = file.pages.first
            return bool(page.is_tiled and (asks_for_tiles or page.imagewidth * page.imagelength > MAX_PIXELS))
    except (OSError, ValueError, IndexError):
        return False  # The damage is reported when it is read as an image.


def is_tile(path: Path) -> bool:
    return box_of(path) is not None and path.parent.is_file()


def box_of(tile: Path) -> PixelBox | None:
    """None for any other path. The slide need not be in reach."""
    found = _TILE.fullmatch(tile.name)
    if not found or tile.parent.suffix.lower() not in (*SLIDE_SUFFIXES, *_TIFF_SUFFIXES):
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
            with library.OpenSlide(self.path) as file:
                return file.read_region(corner, level, size)
        except library.OpenSlideError as error:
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
        file = _library().OpenSlide(path)
        facts = {name: file.properties.get(name) for name in ("openslide.mpp-x", "openslide.objective-power")}
        return file, file.dimensions, file.level_downsamples, facts
    except _library().OpenSlideError as error:
        raise Refused("damaged, or no slide that OpenSlide reads") from error


def _library() -> Any:
    try:
        import openslide
    except ImportError as error:
        raise LookalikeError("Slides need two more packages: pip install openslide-python openslide-bin") from error
    return openslide
