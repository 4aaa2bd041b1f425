"""From pixel values of any depth to the 256 tones of a screen, and what all decoders refuse."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Any

import numpy as np
from PIL import Image
from pydantic import AfterValidator, BeforeValidator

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
