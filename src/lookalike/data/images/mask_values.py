"""Reading a mask's file. Whatever could mean two things is refused."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from scipy.ndimage import maximum_filter, minimum_filter

from lookalike.data.images.deep import read_deep
from lookalike.data.images.reader import UnreadableImage, open_plain, read_file, reading
from lookalike.errors import LookalikeError

# Resizing and JPEG blur a mask's edge. More grey than this share of the image is not an edge.
_MOST_GREY = 0.1
_JPEG_NOISE = 0.1


class UnusableMask(LookalikeError):
    """Its message is a reason, to stand beside the image's name."""


def read_mask(file: Path) -> np.ndarray:
    """bool (H, W), upright. The background is black or transparent, and the object has one other value."""
    try:
        with reading(file):
            image = open_plain(content := read_file(file))
            if getattr(image, "n_frames", 1) > 1:
                raise UnusableMask(f"{file.name} has several pages")
            lossy, deep = image.format in ("JPEG", "WEBP"), read_deep(content)
            if deep and deep.values.shape[2] == 3:  # Pillow would keep only the high byte, and lose a 1.
                values: np.ndarray | None = deep.values.max(axis=2)
            else:
                values = _values(ImageOps.exif_transpose(image))
    except UnreadableImage as error:
        raise UnusableMask(f"{file.name}: {error.reason}") from error
    if values is None or not _has_two_levels(values, lossy):
        raise UnusableMask(f"{file.name} is not a mask of two values, such as 0 and 255")
    return values > values.max() / 2


def _values(image: Image.Image) -> np.ndarray | None:
    if image.mode.startswith(("I", "F", "L")) and not image.has_transparency_data:
        return np.asarray(image)
    pixels = np.asarray(image.convert("RGBA"))
    colours, opacity = pixels[..., :3], pixels[..., 3]
    visible = colours[opacity >= opacity.max() / 2]
    if (visible == visible[0]).all():
        if opacity.min() < opacity.max() / 2 or not opacity.any():
            return opacity
        if image.mode == "P" and not visible.any():  # A palette may leave every index black.
            return np.asarray(image)
    elif colours.max(axis=2)[opacity > 0].min() > 25 and opacity.all():
        return None  # Several colours, and none is the background's.
    return np.where(opacity >= 128, colours.max(axis=2), 0)


def _has_two_levels(values: np.ndarray, lossy: bool) -> bool:
    low, top = values.min(), values.max()
    if not 0 <= low <= top < np.inf:
        return False
    if low == top:
        return top in (0, 1) or top >= 128
    if ((values == 0) | (values == top)).all():
        return True
    if low > 0.1 * top or (top < 128 and values.dtype.kind != "f"):
        return False
    # A blurred edge slopes, and a third class is flat.
    noise = _JPEG_NOISE * top if lossy else 0
    flat = maximum_filter(values, 3) - minimum_filter(values, 3) <= noise
    third_class = (flat & (values > noise) & (values < top - noise)).any()
    return not third_class and ((values > 0.1 * top) & (values < 0.9 * top)).mean() <= _MOST_GREY
