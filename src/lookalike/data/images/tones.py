"""From pixel values of any depth to the 256 tones of a screen, and what all decoders refuse."""

import re
from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator, Field

MAX_PIXELS = 80_000_000


class Refused(Exception):
    """A file that will not be shown. Its message is the reason."""


def _accept_text(window: Any) -> Any:
    if isinstance(window, str) and len(window := re.split(r"[,/ ]+", window.strip())) != 2:
        raise ValueError("give its centre and width, such as 40,400")
    return window


Window = Annotated[tuple[float, Annotated[float, Field(gt=0)]], BeforeValidator(_accept_text)]
"""Centre and width."""


def check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise Refused(f"more than {MAX_PIXELS // 10**6} megapixels")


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


def in_used_range(values: np.ndarray, counted: np.ndarray | None = None) -> np.ndarray:
    """`counted` marks the pixels that set the range."""
    finite = np.isfinite(values)
    if not finite.any():
        raise Refused("none of its values is a number")
    used = values[finite & counted if counted is not None and (finite & counted).any() else finite]
    return between(values, float(used.min()), float(used.max()))


def in_window(values: np.ndarray, window: Window, function: str = "LINEAR") -> np.ndarray:
    """The three functions of DICOM PS3.3 C.11.2.1."""
    centre, width = window
    if function == "SIGMOID":
        return between(np.tanh(2 * (as_floats(values) - centre) / width), -1, 1)
    # LINEAR counts whole values, so that its window ends one earlier.
    whole = function == "LINEAR" and width > 1 and np.array_equal(values, np.rint(values))
    return between(values, centre - width / 2, centre + width / 2 - whole)
