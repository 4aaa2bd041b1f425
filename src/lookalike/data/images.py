"""The one image reader."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from lookalike.errors import LookalikeError

IMAGE_SUFFIXES = frozenset({".jpg", ".jpeg", ".png", ".tif", ".tiff", ".bmp", ".webp"})
MAX_PIXELS = 80_000_000
_FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "WEBP")
_WHITE_IS_ZERO = 0

# Our own limit is lower than Pillow's, and gives an error in place of this warning.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning, module="PIL")


class UnreadableImage(LookalikeError):
    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f"Cannot read the image {path}: {reason}.")
        self.reason = reason


def read_image(path: str | Path) -> np.ndarray:
    """Return the image as a viewer would show it: uint8, shape (H, W, 3)."""
    path = Path(path)
    return np.array(decode(read_file(path), path))


def read_file(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise UnreadableImage(path, str(error.strerror).lower()) from error


def decode(content: bytes, path: Path) -> Image.Image:
    """Decode a file's bytes to an upright RGB image."""
    with opened(content, path) as image:
        return _to_rgb(image)


@contextmanager
def opened(content: bytes, path: Path) -> Iterator[Image.Image]:
    """The upright image in its own mode. Damage may show only as it is used, and so is caught for the whole block."""
    try:
        image = Image.open(io.BytesIO(content), formats=_FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        ImageOps.exif_transpose(image, in_place=True)
        yield image
    except Image.DecompressionBombError as error:
        raise UnreadableImage(path, f"more than {MAX_PIXELS // 10**6} megapixels") from error
    except UnidentifiedImageError as error:
        raise UnreadableImage(path, "not a JPEG, PNG, TIFF, BMP or WebP image") from error
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise UnreadableImage(path, f"damaged: {error}") from error


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        inverted = image.getexif().get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO
        # Pillow would clip deep grey images at 255, and it inverts white-is-zero only for 8 bits.
        values = np.asarray(image, dtype=np.float32)
        image = Image.fromarray(_scale_to_used_range(-values if inverted else values))
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _scale_to_used_range(values: np.ndarray) -> np.ndarray:
    finite = values[np.isfinite(values)]
    low, high = float(finite.min()), float(finite.max())
    values = np.nan_to_num(values, nan=low, neginf=low, posinf=high)
    return np.rint((values - low) * (255 / ((high - low) or 1))).astype(np.uint8)
