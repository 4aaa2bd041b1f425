"""A pydicom plugin for lossless and 12-bit JPEG, whose usual decoder is under the GPL."""

from pydicom import uid
from pydicom.pixels import get_decoder
from pydicom.pixels.decoders.base import DecodeRunner

_SYNTAXES = (uid.JPEGExtended12Bit, uid.JPEGLossless, uid.JPEGLosslessSV1)


def register() -> None:
    for syntax in _SYNTAXES:
        get_decoder(syntax).add_plugin("lookalike", (__name__, "decode_frame"))


def is_available(syntax: str) -> bool:
    return syntax in _SYNTAXES


def decode_frame(source: bytes, runner: DecodeRunner) -> bytes:
    from imagecodecs import jpeg8_decode

    # The same space on both sides converts nothing: pydicom does that, by the file's own tags.
    space = "RGB" if runner.samples_per_pixel == 3 else None
    values = jpeg8_decode(source, colorspace=space, outcolorspace=space)
    runner.set_option("bits_allocated", 8 * values.itemsize)
    runner.set_option("planar_configuration", 0)
    return values.tobytes()
