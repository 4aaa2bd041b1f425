"""An image's stored values, and how they become the 256 grey levels of a screen."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, BinaryIO

import numpy as np
from PIL import Image
from pydantic import AfterValidator, BeforeValidator

# --- From pixel values of any depth to the 256 tones of a screen, and what all decoders refuse.

Curve = Callable[[np.ndarray], np.ndarray]
"""From values to uint8, each by itself, so that an image can go through it a band at a time."""


class Refused(Exception):
    """A file that will not be shown. Its message is the reason."""


class Unsupported(Refused):
    """A sound file of a kind that is not read."""

    def __init__(self, what: str) -> None:
        super().__init__(f"unsupported {what}")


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
"""CT's usual ones, in Hounsfield units."""


def _accept_text(window: Any) -> Any:
    if not isinstance(window, str | list | tuple):
        return window
    parts = re.split(r"[,/ ]+", window.strip()) if isinstance(window, str) else window
    numbers = [number for part in parts for number in _numbers_of(part)]
    if len(numbers) not in (2, 4, 6):
        raise ValueError(f"give its centre and width, such as 40,400, or up to three of {', '.join(NAMED_WINDOWS)}")
    return numbers


def _numbers_of(part: Any) -> Sequence[Any]:
    if isinstance(part, str) and re.search("[A-Za-z]{3}", part):
        return NAMED_WINDOWS.get(part.casefold().replace("_", "-"), [part] * 7)
    return part if isinstance(part, list | tuple) else [part]


def _has_widths(window: tuple[float, ...]) -> tuple[float, ...]:
    if min(window[1::2]) <= 0:
        raise ValueError("its width must be greater than 0")
    return window


Window = Annotated[tuple[float, ...], BeforeValidator(_accept_text), AfterValidator(_has_widths)]
"""Centre and width; or those of two or three windows in turn, which become the channels."""


def in_each_window(show: Callable[[Window | None], Image.Image], window: Window | None) -> Image.Image:
    """Red, green and blue from `show` under each. Of two windows, the second also fills the third channel."""
    if not window or len(window) == 2:
        return show(window)
    shown = [show(window[start : start + 2]) for start in range(0, len(window), 2)]
    if all(one.tobytes() == shown[0].tobytes() for one in shown[1:]):
        return shown[0]  # It takes no window, and may have colours of its own.
    return Image.merge("RGB", [one.convert("L") for one in [*shown, shown[-1]][:3]])


def as_floats(values: np.ndarray) -> np.ndarray:
    """As narrow as keeps them exact."""
    return values.astype(np.result_type(values.dtype, np.float32), copy=False)


def top_of(values: np.ndarray) -> int:
    """The largest number of the depth that they use, which may be less than their file declares."""
    return 2 ** max(1, int(values.max()).bit_length()) - 1


def between(values: np.ndarray, low: float, high: float) -> np.ndarray:
    """uint8, black up to `low` and white from `high`. NaN is black."""
    values = as_floats(values)
    shares = (values - low) / (high - low) if high > low else as_floats(values > low)
    return np.rint(255 * np.nan_to_num(shares).clip(0, 1)).astype(np.uint8)


def used_range(parts: Iterable[np.ndarray]) -> tuple[float, float] | None:
    """The lowest and the highest number, if there is any."""
    numbers = (part[np.isfinite(part)] if part.dtype.kind == "f" else part for part in parts)
    ends = [float(end) for part in numbers if part.size for end in (part.min(), part.max())]
    return (min(ends), max(ends)) if ends else None


def range_curve(used: tuple[float, float] | None) -> Curve:
    if used is None:
        raise Refused("none of its values is a number")
    return lambda values: between(values, *used)


def window_curve(parts: Iterable[np.ndarray], window: Window, function: str = "LINEAR") -> Curve:
    """The three functions of DICOM PS3.3 C.11.2.1, for the image that `parts` make up."""
    centre, width = window
    if function == "SIGMOID":
        return lambda values: between(np.tanh(2 * (as_floats(values) - centre) / width), -1, 1)
    # LINEAR counts whole values, so that its window ends one earlier.
    whole = function == "LINEAR" and width > 1 and all(map(_is_whole, parts))
    return lambda values: between(values, centre - width / 2, centre + width / 2 - whole)


def _is_whole(values: np.ndarray) -> bool:
    return values.dtype.kind != "f" or np.array_equal(values, np.rint(values))


# --- An image's own values, and how they are shown. All work is done in bands of rows, so that no whole copy is made.

Size = tuple[int, int]
"""Width and height."""
Bands = Callable[[], Iterator[np.ndarray]]
"""Each call goes through the image from its top: (rows, W, 1 or 3), and the opacity as one more channel, if any."""
DERIVED_CAPTURE = "DICOM, derived capture"
"""The format of DICOM files that may be images, or pages of text."""
BAND_PIXELS = 500_000
MOST_HELD = 200_000_000
"""Values of more bytes are decoded anew for each pass, where the format allows that."""


@dataclass(frozen=True)
class Raster:
    format: str
    size: Size
    """As stored, before it is turned upright."""
    bands: Bands
    white: int | None = None
    """The value of white, if the values are tones already. Deep values have none, and take a window."""
    white_is_zero: bool = False
    orientation: int = 1
    has_more_pages: bool = False
    derived: str = ""

    def values(self) -> np.ndarray:
        """Upright, (H, W, C)."""
        return upright(np.concatenate(list(self.bands())), self.orientation)

    def shown(self, window: Window | None) -> Image.Image:
        """Upright, and grey or RGB."""
        curve, opaque = self._curve(window), self.white or self._opaque()

        def show(band: np.ndarray) -> Image.Image:
            tones = 255 - curve(_colours(band)) if self.white_is_zero else curve(_colours(band))
            if band.shape[2] % 2:
                return Image.fromarray(tones[..., 0] if band.shape[2] == 1 else tones)
            image = on_white(Image.fromarray(np.dstack([tones, between(band[..., -1], 0, opaque)])))
            return image.getchannel(0) if band.shape[2] == 2 else image

        return joined(map(show, self.bands()), self.size, self.orientation)

    def _curve(self, window: Window | None) -> Curve:
        if (white := self.white) is not None:
            return lambda values: values if values.dtype == np.uint8 and white == 255 else between(values, 0, white)
        if window and next(self.bands()).shape[2] < 3:
            return window_curve(map(_colours, self.bands()), window)
        return range_curve(used_range(map(_visible, self.bands())) or used_range(map(_colours, self.bands())))

    def _opaque(self) -> int:
        if (first := next(self.bands())).shape[2] % 2 or first.dtype.kind == "f":
            return 1
        return max(top_of(band[..., -1]) for band in self.bands())


def bands_of(values: np.ndarray) -> Bands:
    return partial(split, np.atleast_3d(values))


def raw_bands(stream: BinaryIO, offset: int, shape: tuple[int, int, int], dtype: np.dtype) -> Iterator[np.ndarray]:
    """Of values that lie in the file as they would in an array of this shape, (H, W, C)."""
    height, width, channels = shape
    rows, row_bytes = rows_in_a_band(width), width * channels * dtype.itemsize
    for top in range(0, height, rows):
        stream.seek(offset + top * row_bytes)
        count = min(rows, height - top)
        yield np.frombuffer(stream.read(count * row_bytes), dtype).reshape(count, width, channels)


def split(values: np.ndarray) -> Iterator[np.ndarray]:
    rows = rows_in_a_band(values.shape[1])
    return (values[top : top + rows] for top in range(0, len(values), rows))


def rows_in_a_band(width: int) -> int:
    return max(1, BAND_PIXELS // width)


def size_of(values: np.ndarray) -> Size:
    return values.shape[1], values.shape[0]


def joined(bands: Iterable[Image.Image], size: Size, orientation: int = 1) -> Image.Image:
    """The upright image, from the bands of one that is stored with that EXIF orientation."""
    whole, top, sideways = None, 0, orientation in (5, 6, 7, 8)
    for band in bands:
        whole = whole or Image.new(band.mode, size[::-1] if sideways else size)
        at = size[1] - top - band.height if orientation in (3, 4, 6, 7) else top
        turned = band if orientation == 1 else Image.fromarray(upright(np.asarray(band), orientation))
        whole.paste(turned, (at, 0) if sideways else (0, at))
        top += band.height
    if whole is None or top != size[1]:
        raise ValueError(f"{top} of {size[1]} rows")
    return whole


def upright(values: np.ndarray, orientation: int) -> np.ndarray:
    values = values.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else values
    return np.flip(values, {2: (1,), 3: (0, 1), 4: (0,), 6: (1,), 7: (0, 1), 8: (0,)}.get(orientation, ()))


def ycbcr_to_rgb(values: np.ndarray, bits: int) -> None:
    """In place: (H, W, 3) in the full range of `bits`, by the inverse of the equations in PS3.3 C.7.6.3.1.2."""
    matrix = np.array([[1, 1, 1], [0, -0.114 * 1.772 / 0.587, 1.772], [1.402, -0.299 * 1.402 / 0.587, 0]], np.float32)
    for band in split(values):
        centred = band.astype(np.float32) - np.array([0, 1, 1], np.float32) * 2 ** (bits - 1)
        band[:] = np.floor(centred @ matrix + 0.5).clip(0, 2**bits - 1)


def on_white(image: Image.Image) -> Image.Image:
    """RGB."""
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _colours(band: np.ndarray) -> np.ndarray:
    return band[..., : 1 if band.shape[2] < 3 else 3]


def _visible(band: np.ndarray) -> np.ndarray:
    return band if band.shape[2] % 2 else _colours(band)[band[..., -1] > 0]
