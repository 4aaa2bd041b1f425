"""An image's stored values, and how they become the 256 grey levels of a screen.

Images are processed in bands of rows, so that no second copy of a large image is made.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, BinaryIO

import numpy as np
from PIL import Image
from pydantic import AfterValidator, BeforeValidator

Curve = Callable[[np.ndarray], np.ndarray]
"""A function from pixel values to uint8 grey levels. It maps each value independently, so it can be applied by bands.
"""

NAMED_WINDOWS = {
    "brain": (40, 80),
    "subdural": (80, 200),
    "stroke": (35, 30),
    "soft-tissue": (40, 400),
    "liver": (60, 160),
    "mediastinum": (50, 350),
    "lung": (-600, 1500),
    "bone": (400, 1800),
}
"""The centre and width of each usual CT window, in Hounsfield units."""

Size = tuple[int, int]
"""The width and the height of an image, in pixels."""
Bands = Callable[[], Iterator[np.ndarray]]
"""A function that yields an image's values in bands of rows, from the top, each time it is called.

A band has the shape (rows, W, C). It has 1 or 3 colour channels, and one more channel if the image has opacity.
"""
DERIVED_CAPTURE = "DICOM, derived capture"
"""The format name for DICOM secondary captures that are marked DERIVED. They may be images, or pages of text."""
BAND_PIXELS = 500_000
MOST_HELD = 200_000_000
"""An image of more bytes than this is not held in memory, but decoded again on each pass, if its format allows that."""


class Refused(Exception):
    """Raised by a decoder for a file that it will not read. The message is the reason, without the file's name."""


class Unsupported(Refused):
    """Raised by a decoder for an intact file of a kind that lookalike cannot read."""

    def __init__(self, what: str) -> None:
        super().__init__(f"unsupported {what}")


def _parse_window(window: Any) -> Any:
    """Turn a window that is given as text or by name, such as `40,400` or `brain,bone`, into a flat list of numbers."""
    if not isinstance(window, str | list | tuple):
        return window
    parts = re.split(r"[,/ ]+", window.strip()) if isinstance(window, str) else window
    numbers = [number for part in parts for number in _numbers_of(part)]
    if len(numbers) not in (2, 4, 6):
        raise ValueError(f"give its centre and width, such as 40,400, or up to three of {', '.join(NAMED_WINDOWS)}")
    return numbers


def _numbers_of(part: Any) -> Sequence[Any]:
    """Return the numbers that one part of a window stands for. An unknown name gives seven, so that it is refused."""
    if isinstance(part, str) and re.search("[A-Za-z]{3}", part):
        return NAMED_WINDOWS.get(part.casefold().replace("_", "-"), [part] * 7)
    return part if isinstance(part, list | tuple) else [part]


def _check_widths(window: tuple[float, ...]) -> tuple[float, ...]:
    if min(window[1::2]) <= 0:
        raise ValueError("its width must be greater than 0")
    return window


Window = Annotated[tuple[float, ...], BeforeValidator(_parse_window), AfterValidator(_check_widths)]
"""A grey window as (centre, width). Two or three such pairs in a row give one window for each colour channel."""


def in_each_window(show: Callable[[Window | None], Image.Image], window: Window | None) -> Image.Image:
    """Render an image with `show`. With several windows, render it in each, and use the results as colour channels.

    If there are two windows, the second window fills both the green and the blue channel.
    """
    if not window or len(window) == 2:
        return show(window)
    shown = [show(window[start : start + 2]) for start in range(0, len(window), 2)]
    if all(image.tobytes() == shown[0].tobytes() for image in shown[1:]):
        return shown[0]  # Windows have no effect on this image, which may be in colour.
    return Image.merge("RGB", [image.convert("L") for image in [*shown, shown[-1]][:3]])


def as_floats(values: np.ndarray) -> np.ndarray:
    """Convert values to float32, or to float64 if float32 could not hold them exactly."""
    return values.astype(np.result_type(values.dtype, np.float32), copy=False)


def top_of(values: np.ndarray) -> int:
    """Return the largest number of the bit depth that the values actually use, such as 4095 for 12 bits in uint16."""
    return 2 ** max(1, int(values.max()).bit_length()) - 1


def between(values: np.ndarray, low: float, high: float) -> np.ndarray:
    """Scale values linearly to uint8, so that `low` and below are 0 and `high` and above are 255. NaN becomes 0."""
    values = as_floats(values)
    shares = (values - low) / (high - low) if high > low else as_floats(values > low)
    return np.rint(255 * np.nan_to_num(shares).clip(0, 1)).astype(np.uint8)


def used_range(parts: Iterable[np.ndarray]) -> tuple[float, float] | None:
    """Return the lowest and the highest finite value in all the arrays, or None if no value is finite."""
    numbers = (part[np.isfinite(part)] if part.dtype.kind == "f" else part for part in parts)
    ends = [float(end) for part in numbers if part.size for end in (part.min(), part.max())]
    return (min(ends), max(ends)) if ends else None


def range_curve(used: tuple[float, float] | None) -> Curve:
    """Return the curve that stretches an image's range of values, `used`, from black to white."""
    if used is None:
        raise Refused("all of its pixel values are NaN or infinite")
    return lambda values: between(values, *used)


def window_curve(parts: Iterable[np.ndarray], window: Window, function: str = "LINEAR") -> Curve:
    """Return the curve for a grey window. `function` is LINEAR, LINEAR_EXACT or SIGMOID (DICOM PS3.3 C.11.2.1).

    `parts` are the image's values, which are only checked for being whole numbers.
    """
    centre, width = window
    if function == "SIGMOID":
        return lambda values: between(np.tanh(2 * (as_floats(values) - centre) / width), -1, 1)
    # The LINEAR function is defined for whole numbers, and its window ends one value earlier.
    whole = function == "LINEAR" and width > 1 and all(map(_is_whole, parts))
    return lambda values: between(values, centre - width / 2, centre + width / 2 - whole)


def _is_whole(values: np.ndarray) -> bool:
    return values.dtype.kind != "f" or np.array_equal(values, np.rint(values))


@dataclass(frozen=True)
class Raster:
    """An image's stored values, with what is needed to display them."""

    format: str
    size: Size
    """The width and height as stored in the file, before the image is turned upright."""
    bands: Bands
    white: int | None = None
    """The value that means white, if the values are ready for display.

    It is None for values of more than 8 bits, which are scaled by a window or by their range.
    """
    white_is_zero: bool = False
    orientation: int = 1
    """The EXIF orientation, from 1 to 8, where 1 is upright."""
    has_more_pages: bool = False
    derived: str = ""
    """For a derived object such as a DICOM segmentation, the reason why data sets skip it. Otherwise it is empty."""

    def values(self) -> np.ndarray:
        """Return the stored values, turned upright, with the shape (H, W, C)."""
        return upright(np.concatenate(list(self.bands())), self.orientation)

    def shown(self, window: Window | None) -> Image.Image:
        """Return the image as it is displayed: upright, in 8-bit grey or RGB, and with any transparency on white."""
        curve, opaque = self._curve(window), self.white or self._full_opacity()

        def show(band: np.ndarray) -> Image.Image:
            levels = 255 - curve(_colours(band)) if self.white_is_zero else curve(_colours(band))
            if band.shape[2] % 2:
                return Image.fromarray(levels[..., 0] if band.shape[2] == 1 else levels)
            image = on_white(Image.fromarray(np.dstack([levels, between(band[..., -1], 0, opaque)])))
            return image.getchannel(0) if band.shape[2] == 2 else image

        return joined(map(show, self.bands()), self.size, self.orientation)

    def _curve(self, window: Window | None) -> Curve:
        if (white := self.white) is not None:
            return lambda values: values if values.dtype == np.uint8 and white == 255 else between(values, 0, white)
        if window and next(self.bands()).shape[2] < 3:
            return window_curve(map(_colours, self.bands()), window)
        return range_curve(used_range(map(_visible, self.bands())) or used_range(map(_colours, self.bands())))

    def _full_opacity(self) -> int:
        """Return the value of the opacity channel that means fully opaque."""
        if (first := next(self.bands())).shape[2] % 2 or first.dtype.kind == "f":
            return 1
        return max(top_of(band[..., -1]) for band in self.bands())


def bands_of(values: np.ndarray) -> Bands:
    return partial(split, np.atleast_3d(values))


def raw_bands(stream: BinaryIO, offset: int, shape: tuple[int, int, int], dtype: np.dtype) -> Iterator[np.ndarray]:
    """Yield bands of rows from uncompressed values that start at `offset` in the file, with the shape (H, W, C)."""
    height, width, channels = shape
    rows, row_bytes = rows_in_a_band(width), width * channels * dtype.itemsize
    for top in range(0, height, rows):
        stream.seek(offset + top * row_bytes)
        count = min(rows, height - top)
        yield np.frombuffer(stream.read(count * row_bytes), dtype).reshape(count, width, channels)


def split(values: np.ndarray) -> Iterator[np.ndarray]:
    """Yield an array in bands of rows, each of about `BAND_PIXELS` pixels."""
    rows = rows_in_a_band(values.shape[1])
    return (values[top : top + rows] for top in range(0, len(values), rows))


def rows_in_a_band(width: int) -> int:
    return max(1, BAND_PIXELS // width)


def size_of(values: np.ndarray) -> Size:
    return values.shape[1], values.shape[0]


def joined(bands: Iterable[Image.Image], size: Size, orientation: int = 1) -> Image.Image:
    """Assemble bands of rows into one upright image. `size` and the EXIF `orientation` describe the stored image."""
    whole, top, sideways = None, 0, orientation in (5, 6, 7, 8)
    for band in bands:
        whole = whole or Image.new(band.mode, size[::-1] if sideways else size)
        offset = size[1] - top - band.height if orientation in (3, 4, 6, 7) else top
        turned = band if orientation == 1 else Image.fromarray(upright(np.asarray(band), orientation))
        whole.paste(turned, (offset, 0) if sideways else (0, offset))
        top += band.height
    if whole is None or top != size[1]:
        raise ValueError(f"it has {top} rows of pixels, but its header states {size[1]}")
    return whole


def upright(values: np.ndarray, orientation: int) -> np.ndarray:
    """Turn and flip an array with this EXIF orientation, so that it is upright."""
    values = values.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else values
    return np.flip(values, {2: (1,), 3: (0, 1), 4: (0,), 6: (1,), 7: (0, 1), 8: (0,)}.get(orientation, ()))


def ycbcr_to_rgb(values: np.ndarray, bits: int) -> None:
    """Convert full-range YCbCr values of shape (H, W, 3) to RGB in place, following DICOM PS3.3 C.7.6.3.1.2."""
    matrix = np.array([[1, 1, 1], [0, -0.114 * 1.772 / 0.587, 1.772], [1.402, -0.299 * 1.402 / 0.587, 0]], np.float32)
    for band in split(values):
        centred = band.astype(np.float32) - np.array([0, 1, 1], np.float32) * 2 ** (bits - 1)
        band[:] = np.floor(centred @ matrix + 0.5).clip(0, 2**bits - 1)


def on_white(image: Image.Image) -> Image.Image:
    """Return the image in RGB, with any transparent parts drawn on a white background."""
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _colours(band: np.ndarray) -> np.ndarray:
    return band[..., : 1 if band.shape[2] < 3 else 3]


def _visible(band: np.ndarray) -> np.ndarray:
    """Return the colour values of the pixels that are not fully transparent."""
    return band if band.shape[2] % 2 else _colours(band)[band[..., -1] > 0]
