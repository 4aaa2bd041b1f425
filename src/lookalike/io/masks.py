"""Reading the true mask in an image file, and resizing masks. An ambiguous mask is refused."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from scipy import ndimage
from scipy.ndimage import maximum_filter, minimum_filter

from lookalike.errors import LookalikeError
from lookalike.io.faults import budget
from lookalike.io.formats import open_picture
from lookalike.io.raster import Raster, between, top_of
from lookalike.io.reader import UnreadableImage, opened, reading

# Resizing and JPEG blur a mask's edge into grey. If more than this share of the image is grey, it is not just an edge.
_MOST_GREY_SHARE = 0.1
_JPEG_NOISE = 0.1
_LOSSY_FORMATS = ("JPEG", "WEBP", "AVIF")
_COLOUR = 1 << 24
"""A colour has the value of its hexadecimal code plus this number, so that no colour equals a grey level."""


class UnusableMask(LookalikeError):
    """An image's mask is missing, ambiguous or unreadable. The message is a short reason to print after the image's
    name."""


@dataclass(frozen=True)
class Regions:
    """What a true mask marks in one image."""

    shape: tuple[int, ...]
    marked: dict[str | int, np.ndarray]
    """A boolean array (H, W) for each region, under its value in a file or the name of its structure."""

    def union(self) -> np.ndarray:
        return np.any([np.zeros(self.shape, bool), *self.marked.values()], axis=0)


def value_as_text(value: int) -> str:
    """Return a mask's value as the user writes it: a number, or a colour such as `#ff0000`."""
    return f"#{value - _COLOUR:06x}" if value >= _COLOUR else str(value)


def value_from_text(text: str) -> int:
    return _COLOUR + int(text[1:], 16) if text.startswith("#") else int(text)


def read_mask(file: Path) -> np.ndarray:
    """Return the mask in a file as an upright boolean array of shape (H, W).

    The background must be black or transparent, and the object must have one other value.
    """
    if len((regions := read_regions(file)).marked) > 1:
        raise _not_two_values(file)
    return regions.union()


def read_regions(file: Path) -> Regions:
    """Return the upright region of each value or colour in a mask's file, apart from the background."""
    try:
        with opened(file) as stream, reading(file):
            image = open_picture(stream)
            budget.reserve(*image.size)
            if image.has_more_pages if isinstance(image, Raster) else getattr(image, "n_frames", 1) > 1:
                raise UnusableMask(f"{file.name} has several pages")
            lossy = str(image.format).startswith(_LOSSY_FORMATS)
            if isinstance(image, Raster):
                values, codes = _raster_values(image), _codes_of(image.values())
            else:
                upright = ImageOps.exif_transpose(image)
                values, codes = _pillow_values(upright), _pillow_codes(upright)
    except UnreadableImage as error:
        raise UnusableMask(f"{file.name}: {error.reason}") from error
    if not lossy and len(labels := _labels_in(codes)) > 1:
        return Regions(codes.shape, {label: codes == label for label in labels})
    if values is None or not _has_two_levels(values, lossy):
        raise _not_two_values(file)
    if not (mask := values > values.max() / 2).any():
        return Regions(mask.shape, {})
    found, counts = np.unique(codes[mask], return_counts=True)
    return Regions(mask.shape, {255 if lossy else int(found[counts.argmax()]) or 255: mask})


def _not_two_values(file: Path) -> UnusableMask:
    return UnusableMask(f"{file.name} is not a mask of two values, such as 0 and 255")


def _pillow_codes(image: Image.Image) -> np.ndarray:
    """Return each pixel's exact value: its grey level, its colour, or its index in a palette that starts with black."""
    is_indexed = image.mode == "P" and not any((image.getpalette() or [])[:3])
    is_plain = is_indexed or (image.mode.startswith(("I", "F", "L")) and not image.has_transparency_data)
    return _codes_of(np.atleast_3d(np.asarray(image if is_plain else image.convert("RGBA"))))


def _codes_of(pixels: np.ndarray) -> np.ndarray:
    """Turn pixels (H, W, channels) into one whole number each, which is 0 where they are black or transparent."""
    if pixels.dtype.kind == "f" and not (np.isfinite(pixels).all() and (pixels % 1 == 0).all()):
        return np.zeros(pixels.shape[:2], np.int32)
    codes = pixels[..., 0].astype(np.int32)
    if pixels.shape[2] > 2 and (pixels[..., :3] != pixels[..., :1]).any():
        red, green, blue = np.moveaxis(pixels[..., :3].astype(np.int32) >> (8 if pixels.max() > 255 else 0), 2, 0)
        codes = np.where(red | green | blue, _COLOUR + (red << 16 | green << 8 | blue), 0)
    return codes if pixels.shape[2] % 2 else codes * (pixels[..., -1] >= pixels[..., -1].max() / 2)


def _labels_in(codes: np.ndarray) -> list[int]:
    """Return the values that mark structures, or none if the pixels are no map of labels on a background of 0."""
    low, top = codes.min(), codes.max()
    if low != 0 or ((codes == 0) | (codes == top)).all():
        return []
    # The values of a blurred edge fill no area. Small numbers cannot be such an edge, so a single pixel counts.
    flat = maximum_filter(codes, 3) == minimum_filter(codes, 3)
    labels = np.unique(codes if top < 128 and flat.mean() > 0.5 else codes[flat])
    return labels[labels > 0].tolist() if 1 - np.isin(codes, labels).mean() <= _MOST_GREY_SHARE else []


def _raster_values(raster: Raster) -> np.ndarray | None:
    """Return one value for each pixel of a mask that Pillow did not decode, or None if it has no background colour."""
    values = raster.values()
    if raster.white is None and values.shape[2] % 2:
        return values.max(axis=2)
    # Values of more than 8 bits are scaled by the depth that they use. Keeping only the high byte would turn a 1 into
    # 0.
    colour_count = 1 if values.shape[2] < 3 else 3
    parts = (part for part in np.dsplit(values, [colour_count]) if part.size)
    grey_levels = np.dstack([between(part, 0, raster.white or top_of(part)) for part in parts])
    if raster.white and raster.white_is_zero:
        grey_levels[..., :colour_count] = 255 - grey_levels[..., :colour_count]
    return _pillow_values(Image.fromarray(grey_levels[..., 0] if grey_levels.shape[2] == 1 else grey_levels))


def _pillow_values(image: Image.Image) -> np.ndarray | None:
    """Return one value for each pixel of a mask, from its colours or its opacity, or None if it has no background
    colour."""
    if image.mode.startswith(("I", "F", "L")) and not image.has_transparency_data:
        return np.asarray(image)
    pixels = np.asarray(image.convert("RGBA"))
    colours, opacity = pixels[..., :3], pixels[..., 3]
    visible = colours[opacity >= opacity.max() / 2]
    if (visible == visible[0]).all():
        if opacity.min() < opacity.max() / 2 or not opacity.any():
            return opacity
        if image.mode == "P" and not visible.any():  # A palette may map every index to black.
            return np.asarray(image)
    elif colours.max(axis=2)[opacity > 0].min() > 25 and opacity.all():
        return None  # The image has several colours, and no black or transparent background.
    return np.where(opacity >= 128, colours.max(axis=2), 0)


def _has_two_levels(values: np.ndarray, lossy: bool) -> bool:
    """Return whether the values form a binary mask, allowing for blurred edges and for compression noise if `lossy`."""
    low, top = values.min(), values.max()
    if not 0 <= low <= top < np.inf:
        return False
    if low == top:
        return top in (0, 1) or top >= 128
    if ((values == 0) | (values == top)).all():
        return True
    if low > 0.1 * top or (top < 128 and values.dtype.kind != "f"):
        return False
    # Grey values at a blurred edge form a gradient. A flat grey area is a third class.
    noise = _JPEG_NOISE * top if lossy else 0
    flat = maximum_filter(values, 3) - minimum_filter(values, 3) <= noise
    third_class = (flat & (values > noise) & (values < top - noise)).any()
    return not third_class and ((values > 0.1 * top) & (values < 0.9 * top)).mean() <= _MOST_GREY_SHARE


def at_size(values: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """Resize one map or mask bilinearly to this height and width, and return it as float32."""
    picture = Image.fromarray(values.astype(np.float32))
    return np.asarray(picture.resize((size[1], size[0]), Image.Resampling.BILINEAR))


def mask_at_size(mask: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """Resize a boolean mask to this height and width, without losing its small or thin pieces.

    A piece that covers no pixel by half is cut at half of its own peak.
    """
    cover = at_size(mask, size)
    pieces, count = ndimage.label(cover > 0)
    peaks = np.zeros(count + 1, np.float32)
    np.maximum.at(peaks, pieces[pieces > 0], cover[pieces > 0])
    return np.asarray(cover > np.where(peaks > 0.5, 0.5, peaks / 2)[pieces])
