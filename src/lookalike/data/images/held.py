"""Images that a program holds in memory: a file's bytes, a PIL image, or an array."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from lookalike.data.images.raster import Raster, bands_of, on_white, size_of
from lookalike.data.images.reader import decode, read_whole, reading, upright_rgb
from lookalike.data.images.tones import Refused, Window, in_each_window

ANIMATIONS = ("GIF", "PNG", "WEBP", "AVIF")
"""Pillow's formats whose further pictures are frames. Those of MPO, ICO and PSD are views, sizes and layers."""
_DEEP_MODES = ("I", "F")
# Resampling can take a tone beyond black or white. Grey values beyond that may be measurements, but colours are not.
_GREY_TONES, _COLOUR_TONES, _DARKEST_WHITE = (-0.02, 1.02), (-0.1, 1.3), 8


@dataclass(frozen=True, repr=False)
class HeldImage:
    name: str
    content: bytes | Image.Image | np.ndarray
    """An array is (H, W, C)."""

    def __repr__(self) -> str:
        return self.name


AnyImage = Path | HeldImage


def held_image(name: str, image: Image.Image) -> HeldImage:
    """A TIFF of several pages is held as its file, since only the tags tell frames from a pyramid or a label."""
    with reading(Path(name)):
        if image.format == "TIFF" and getattr(image, "is_animated", False) and not image.tell():
            file = image.fp or image._fp  # type: ignore[attr-defined]
            file.seek(0)
            return HeldImage(name, file.read())
        image.load()  # Here, since threads must not share its file.
    return HeldImage(name, image)


def whole_image(image: AnyImage, window: Window | None) -> Image.Image:
    """Upright and RGB."""
    if isinstance(image, Path):
        return read_whole(image, window)
    content, path = image.content, Path(image.name)
    if isinstance(content, bytes):
        return decode(content, path, window).image
    with reading(path):
        if isinstance(content, Image.Image) and not content.mode.startswith(_DEEP_MODES):
            return upright_rgb(content)
        values = np.atleast_3d(np.asarray(content))
        values = values.astype(np.uint8) * 255 if values.dtype == bool else values
        white = None if isinstance(content, Image.Image) else _white_of(values)
        return on_white(in_each_window(Raster("array", size_of(values), bands_of(values), white).shown, window))


def _white_of(values: np.ndarray) -> int | None:
    """None for deep values, which are shown as those of a 16-bit file are."""
    if values.dtype == np.uint8:
        return 255
    if not np.isfinite(values).all():
        raise Refused("it holds NaN or infinite values")
    low, high, is_colour, is_float = values.min(), values.max(), values.shape[2] > 2, values.dtype.kind == "f"
    darkest, brightest = _COLOUR_TONES if is_colour else _GREY_TONES
    if is_float and low >= darkest and high <= brightest:
        return 1
    if is_colour and (low < 0 or (is_float and high < _DARKEST_WHITE and (values % 1).any())):
        raise Refused(
            f"its colours run from {low:.2f} to {high:.2f}, as if normalised. Give values from 0 to 1, or from 0 to 255"
        )
    has_deep_type = not is_float and values.dtype.itemsize == 2
    return 255 if low >= 0 and high <= 255 and not has_deep_type and (is_colour or not (values % 1).any()) else None
