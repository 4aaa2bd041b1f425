"""A mask drawn on its image."""

import numpy as np
from PIL import Image
from scipy.ndimage import minimum_filter

_COLOUR, _TINT, _PIXELS_PER_LINE_WIDTH = (0, 230, 118), 30, 200


def with_outline(image: Image.Image, mask: np.ndarray) -> Image.Image:
    """A line just inside the mask's edge, and a faint tint to tell inside from outside."""
    line = max(1, round(max(image.size) / _PIXELS_PER_LINE_WIDTH))
    inner = minimum_filter(mask, 2 * line + 1, mode="constant", cval=False)
    opacity = np.where(inner, np.uint8(_TINT), mask * np.uint8(255))
    return Image.composite(Image.new("RGB", image.size, _COLOUR), image, Image.fromarray(opacity))
