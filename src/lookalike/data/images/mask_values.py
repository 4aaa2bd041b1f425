"""Reading a mask's file. Whatever could mean two things is refused."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from scipy.ndimage import maximum_filter, minimum_filter

from lookalike.data.images.formats import open_picture
from lookalike.data.images.limits import budget
from lookalike.data.images.raster import Raster
from lookalike.data.images.reader import UnreadableImage, opened, reading
from lookalike.data.images.tones import between, top_of
from lookalike.errors import LookalikeError

# Resizing and JPEG blur a mask's edge. More grey than this share of the image is not an edge.
_MOST_GREY = 0.1
_JPEG_NOISE = 0.1
_LOSSY_FORMATS = ("JPEG", "WEBP", "AVIF")


class UnusableMask(LookalikeError):
    """Its message is a reason, to stand beside the image's name."""


def read_mask(file: Path) -> np.ndarray:
    """bool (H, W), upright. The background is black or transparent, and the object has one other value."""
    try:
        with opened(file) as stream, reading(file):
            image = open_picture(stream)
            budget.reserve(*image.size)
            if image.has_more_pages if isinstance(image, Raster) else getattr(image, "n_frames", 1) > 1:
                raise UnusableMask(f"{file.name} has several pages")
            lossy = str(image.format).startswith(_LOSSY_FORMATS)
            values = _raster_values(image) if isinstance(image, Raster) else _values(ImageOps.exif_transpose(image))
    except UnreadableImage as error:
        raise UnusableMask(f"{file.name}: {error.reason}") from error
    if values is None or not _has_two_levels(values, lossy):
        raise UnusableMask(f"{file.name} is not a mask of two values, such as 0 and 255")
    return values > values.max() / 2


def _raster_values(raster: Raster) -> np.ndarray | None:
    values = raster.values()
    if raster.white is None and values.shape[2] % 2:
        return values.max(axis=2)
    # Deep values go by the depth that they use, since their high byte alone would lose a 1.
    count = 1 if values.shape[2] < 3 else 3
    parts = (part for part in np.dsplit(values, [count]) if part.size)
    tones = np.dstack([between(part, 0, raster.white or top_of(part)) for part in parts])
    if raster.white and raster.white_is_zero:
        tones[..., :count] = 255 - tones[..., :count]
    return _values(Image.fromarray(tones[..., 0] if tones.shape[2] == 1 else tones))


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
