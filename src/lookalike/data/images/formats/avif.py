"""AVIF. imagecodecs decodes files of 10 or 12 bits, which Pillow would cut to 8."""

from typing import BinaryIO

from PIL import Image

from lookalike.data.images.formats.pillow import open_header, orientation_in
from lookalike.data.images.limits import budget
from lookalike.data.images.raster import Raster, bands_of, size_of

# Flags in the AV1 configuration box, av1C.
_HIGH_DEPTH, _TWELVE_BITS = 0x40, 0x20


def read(stream: BinaryIO) -> Raster | Image.Image:
    content = stream.read()
    image = open_header(stream, "AVIF")
    flags = content[content.index(b"av1C") + 6]
    if not flags & _HIGH_DEPTH:
        return image
    from imagecodecs import avif_decode

    budget.reserve(*image.size)
    values = avif_decode(content, index=0)
    return Raster(
        f"AVIF, {12 if flags & _TWELVE_BITS else 10} bits",
        size_of(values),
        bands_of(values),
        orientation=orientation_in(image.info.get("exif", b"")),
        has_more_pages=getattr(image, "is_animated", False),
    )
