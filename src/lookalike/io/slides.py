"""Reading whole-slide images in tiles, through OpenSlide.

A tile has a path below its slide, such as `a.svs/tile_1024_512_448_224`. The numbers are its left edge, its top edge
and its side in the slide's full-size pixels, and then the side to which it is resized.

Only the scan itself is read. The slide's label and macro picture can show a patient's name, and are never read.
"""

import io
import math
import os
import re
import shutil
import struct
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
from PIL import Image, ImageCms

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
from lookalike.io.raster import Refused, Unsupported, on_white
from lookalike.io.stamps import file_stamp

SLIDE_SUFFIXES = (".svs", ".ndpi", ".bif", ".scn", ".qptiff", ".mrxs", ".vms", ".vmu", ".svslide", ".czi")
DEFAULT_TILE_SIZE, DEFAULT_MICRONS = 224, 0.5
AS_SCANNED = "as scanned"
"""The key under which a tile's `info` keeps its pixels without the slide's colour profile, for older models."""
_TILE = re.compile(r"tile_(\d+)_(\d+)_(\d+)_(\d+)")
_OPEN_SLIDES, _LONGEST_READ, _SHORTEST_READ, _SAMPLES_ALONG_A_TILE = 4, 2048, 256, 8
_COLOUR_OF_DAMAGE = 128, 128, 128
_PLAUSIBLE_MICRONS = 0.01, 20
# Glass is bright and grey. Stain has a colour, and unstained or grey tissue is darker.
_LEAST_COLOUR, _DARKEST_GLASS, _BRIGHTEST_EDGE, _LEAST_TISSUE = 18, 190, 30, 0.25

PixelBox = tuple[int, int, int, int]
"""A region of a slide: its left, top, right and bottom edges, in the slide's full-size pixels."""


@dataclass(frozen=True)
class Tiling:
    """How a slide is cut into square tiles: their side in pixels, and their resolution."""

    size: int = DEFAULT_TILE_SIZE
    microns: float = DEFAULT_MICRONS
    """The resolution of a tile, in micrometres per pixel."""
    slide_microns: float | None = None
    """The resolution of a slide that states none, in micrometres per pixel at its full size."""


def is_tile(path: Path) -> bool:
    return box_of(path) is not None and path.parent.is_file()


def box_of(tile: Path) -> PixelBox | None:
    """Return the region of the slide that a tile's path names, or None if it is not a tile's path. No file is read."""
    if not (match := _TILE.fullmatch(tile.name)):
        return None
    left, top, side, _ = map(int, match.groups())
    return left, top, left + side, top + side


class TileStream(io.BytesIO):
    """A tile as the bytes of a Netpbm file. These bytes depend only on the scanned pixels, and so does their digest."""

    def __init__(self, tile: Path) -> None:
        left, top, side, size = map(int, tile.name.split("_")[1:])
        if not (0 < size <= _LONGEST_READ and 0 < side <= 64 * _LONGEST_READ):
            raise Refused("no tile can have the size that this path names")
        self._slide = Slide(tile.parent)
        self._scanned = self._slide.scanned((left, top, left + side, top + side), size)
        super().__init__(b"P6 %d %d 255\n" % (size, size) + self._scanned.tobytes())

    def image(self) -> Image.Image:
        """Return the tile in sRGB. If the slide has a colour profile, `info[AS_SCANNED]` holds the scanned pixels."""
        if (image := self._slide.in_srgb(self._scanned)) is not self._scanned:
            image.info = {AS_SCANNED: self._scanned}
        return image


@dataclass(frozen=True)
class _OpenSlide:
    """OpenSlide's handle, and what was read from it at once because a later error makes the handle unusable."""

    file: Any
    size: tuple[int, int]
    downsamples: tuple[float, ...]
    microns: float | None
    to_srgb: ImageCms.ImageCmsTransform | None
    has_16_bits: bool


class Slide:
    """A whole-slide image. `size` is its width and height at full resolution."""

    def __init__(self, path: Path) -> None:
        self.path, self._stamp = path, file_stamp(path)
        self._opened = _cached_slide(path, self._stamp)
        self.size, self._downsamples = self._opened.size, self._opened.downsamples
        self.microns = self._opened.microns
        """The micrometres per pixel at full resolution, or None if the file does not state a plausible value."""

    def tiles(self, tiling: Tiling) -> list[Path]:
        """Return the paths of the tiles that show tissue, row by row.

        A slide that states no resolution is taken to have `tiling.slide_microns`, or else the tiles' resolution.
        """
        side = max(1, round(tiling.size * tiling.microns / (self.microns or tiling.slide_microns or tiling.microns)))
        columns, rows = (length // side for length in self.size)
        if not columns * rows:
            raise Refused(f"it is smaller than one tile of {side} pixels")
        if columns * rows > MOST_TILES:
            excess = f"would have {columns * rows:,} tiles, and the limit for one slide is {MOST_TILES:,}"
            raise PastLimit(self.path, excess, "Raise --tile-size or --microns-per-pixel.")
        overview = self.scanned((0, 0, columns * side, rows * side), columns * _SAMPLES_ALONG_A_TILE, marks_damage=True)
        # OpenSlide keeps the highest 8 of 16 bits, so the values of a camera with 12 or 14 bits come out nearly black.
        if self._opened.has_16_bits and np.asarray(overview).max() < _DARKEST_GLASS // 2:
            raise Unsupported("slide: it uses only the low range of its 16 bits. Export it as RGB with 8 bits")
        tissue_shares = np.asarray(
            Image.fromarray(_is_tissue(np.asarray(overview)) * np.uint8(255)).resize(
                (columns, rows), Image.Resampling.BOX
            )
        )
        with_tissue = zip(*np.nonzero(tissue_shares >= 255 * _LEAST_TISSUE), strict=True)
        return [self.path / f"tile_{column * side}_{row * side}_{side}_{tiling.size}" for row, column in with_tissue]

    def thumbnail(self, side: int) -> Image.Image:
        return self.region((0, 0, *self.size), max(1, round(side * self.size[0] / max(self.size))), marks_damage=True)

    def region(self, box: PixelBox, width: int, marks_damage: bool = False) -> Image.Image:
        """Return a region as `scanned` does, but in sRGB."""
        return self.in_srgb(self.scanned(box, width, marks_damage))

    def in_srgb(self, scanned: Image.Image) -> Image.Image:
        """Apply the slide's colour profile to scanned pixels. Without a profile, return the same image."""
        return scanned if self._opened.to_srgb is None else self._opened.to_srgb.apply(scanned)

    def scanned(self, box: PixelBox, width: int, marks_damage: bool = False) -> Image.Image:
        """Return a region of the slide in the scanner's colours, resized to `width` pixels.

        It is read in blocks from the smallest pyramid level that has enough detail, so a larger region needs no more
        memory. With `marks_damage`, unreadable parts are filled with grey instead of raising an error. Grey counts as
        tissue, so the tiles there are later read, and reported as damaged.
        """
        scale = width / (box[2] - box[0])
        level = max(0, bisect_right(self._downsamples, 1.01 / scale) - 1)
        downsample = self._downsamples[level]
        if (pixels := (box[2] - box[0]) * (box[3] - box[1]) / downsample**2) > MOST_PIXELS_OF_A_FILE:
            excess = (
                f"has no level small enough for an overview. Making an overview would read {pixels / 1e9:,.0f} "
                f"gigapixels, and the limit is {MOST_PIXELS_OF_A_FILE // 10**9}"
            )
            raise PastLimit(self.path, excess, "Save it as a pyramid, with levels of lower resolution.")
        whole = Image.new("RGB", (width, max(1, round(scale * (box[3] - box[1])))), _COLOUR_OF_DAMAGE)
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
        library = _openslide()
        with suppress(library.OpenSlideError):
            return _cached_slide(self.path, self._stamp).file.read_region(corner, level, size)
        # After an error, OpenSlide refuses every call on that handle. Another thread may have caused the error, so try
        # again with a new handle.
        _cached_slide.cache_clear()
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
def _cached_slide(path: Path, stamp: tuple[int, ...]) -> _OpenSlide:
    """Open a slide. `stamp` is only part of the cache key, so that a changed file is opened again."""
    try:
        file = _open(path)
        in_header, has_16_bits = None, False
        if file.properties.get("openslide.vendor") == "generic-tiff":
            with path.open("rb") as stream:
                tiff.check_is_plain_slide(pages := tiff.open_tiff(stream))
                in_header, has_16_bits = tiff.stated_microns(pages), pages.pages.first.bitspersample == 16
        microns = _microns_of(file.properties, in_header)
        return _OpenSlide(file, file.dimensions, file.level_downsamples, microns, _to_srgb(file), has_16_bits)
    except _openslide().OpenSlideError as error:
        stop_if_passing(error, path)
        _refuse_unsupported_tiff(path)
        raise Refused("damaged, or not in a slide format that OpenSlide reads") from error


def _refuse_unsupported_tiff(path: Path) -> None:
    """Name the cause if OpenSlide failed on an intact TIFF file, such as one of floating-point values."""
    with path.open("rb") as stream, suppress(ValueError, IndexError, struct.error):
        if re.match(tiff.SIGNATURE, stream.read(4)) and not tiff.is_from_scanner(pages := tiff.open_tiff(stream)):
            tiff.check_is_plain_slide(pages)


def _microns_of(properties: Any, in_header: float | None) -> float | None:
    """Return the first plausible resolution that a slide states. A TIFF's default of 72 dots per inch is not one."""
    power = float(properties.get("openslide.objective-power") or 0) or math.inf
    stated = in_header or 0, float(properties.get("openslide.mpp-x") or 0), 10 / power
    return next((microns for microns in stated if _PLAUSIBLE_MICRONS[0] < microns < _PLAUSIBLE_MICRONS[1]), None)


def _to_srgb(file: Any) -> ImageCms.ImageCmsTransform | None:
    """Return the transform from the scanner's colours to sRGB, or None if the slide has no usable colour profile."""
    with suppress(ImageCms.PyCMSError):
        if (profile := file.color_profile) is None:
            return None
        intent = ImageCms.Intent(ImageCms.getDefaultIntent(profile))
        # Without its cache of the last pixel, a transform can be shared by threads.
        return ImageCms.buildTransform(
            profile, ImageCms.createProfile("sRGB"), "RGB", "RGB", intent, ImageCms.Flags.NOCACHE
        )
    return None


def _open(path: Path) -> Any:
    library = _openslide()
    # OpenSlide reports every failure to open a file as an unsupported format. Opening the file here first reveals the
    # true cause.
    with path.open("rb") as stream:
        is_tiff = re.match(tiff.SIGNATURE, stream.read(4))
        try:
            file = library.OpenSlide(path)
        except library.OpenSlideError:
            os.close(os.dup(stream.fileno()))  # This fails if no more files can be opened.
            if is_tiff or (file := _open_levels_alone(path)) is None:
                raise
    return file


def _open_levels_alone(path: Path) -> Any:
    """Open a DICOM slide from links to only its scan's files. Return None if the file is not part of a DICOM slide.

    This is needed because OpenSlide refuses the whole slide if the file with the slide's label has a flaw.
    """
    from lookalike.io.dicom.file import levels_of

    if not (levels := levels_of(path)):
        return None
    with using_temporary_folder():
        folder = Path(tempfile.mkdtemp(prefix="lookalike-"))
    try:
        with using_temporary_folder():
            for number, level in enumerate(levels):
                (folder / f"{number}.dcm").symlink_to(level.absolute())
        file = _openslide().OpenSlide(folder / "0.dcm")
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    weakref.finalize(file, shutil.rmtree, folder, ignore_errors=True)
    return file


def _openslide() -> Any:
    try:
        import openslide
    except ImportError as error:
        raise PassingFault(
            Message("Slides need two more packages: pip install openslide-python openslide-bin")
        ) from error
    return openslide
