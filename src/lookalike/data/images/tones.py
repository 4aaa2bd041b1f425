"""From pixel values of any depth to the 256 tones of a screen, and what all decoders refuse."""

import re
from collections.abc import Callable, Iterable
from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator, Field

Curve = Callable[[np.ndarray], np.ndarray]
"""From values to uint8, each by itself, so that an image can go through it a band at a time."""


class Refused(Exception):
    """A file that will not be shown. Its message is the reason."""


class Unsupported(Refused):
    """A sound file of a kind that is not read."""

    def __init__(self, what: str) -> None:
        super().__init__(f"unsupported {what}")


def _accept_text(window: Any) -> Any:
    if isinstance(window, str) and len(window := re.split(r"[,/ ]+", window.strip())) != 2:
        raise ValueError("give its centre and width, such as 40,400")
    return window


Window = Annotated[tuple[float, Annotated[float, Field(gt=0)]], BeforeValidator(_accept_text)]
"""Centre and width."""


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
