"""Decoding the stored values of one DICOM frame.

Where the compressed data and the file's tags disagree, the compressed data are right (PS3.5 §8.2). pydicom follows the
tags, so it decodes only uncompressed and run-length frames. The JPEG family goes to the readers of those formats.
"""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from pydicom import Dataset, uid
from pydicom.datadict import keyword_for_tag
from pydicom.encaps import encapsulate, get_frame
from pydicom.pixels import as_pixel_options, get_decoder

from lookalike.io.dicom.file import UNDEFINED_LENGTH, DicomFile
from lookalike.io.faults import budget, check_size
from lookalike.io.formats import jpeg, jpeg2000
from lookalike.io.raster import Refused, Unsupported

_GREYS = ("MONOCHROME1", "MONOCHROME2", "PALETTE COLOR")
_YCBCRS = ("YBR_FULL", "YBR_FULL_422")
# A JPEG 2000 decoder converts YBR_ICT and YBR_RCT to RGB, but decompressed files often keep those tags.
_RGBS = ("RGB", "YBR_ICT", "YBR_RCT")
_NATIVE = (uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian, uid.ExplicitVRBigEndian)
_ENCAPSULATED_NATIVE = "1.2.840.10008.1.2.1.98"
_JPEGS = {f"1.2.840.10008.1.2.4.{number}" for number in (*range(50, 67), 70, 80, 81, 90, 91, 92, 93, 201, 202, 203)}


@dataclass(frozen=True)
class Frame:
    stored: np.ndarray
    """The values before any rescaling or window, with the shape (H, W) or (H, W, 3)."""
    bits: int
    is_ycbcr: bool = False

    @property
    def is_signed(self) -> bool:
        return self.stored.dtype.kind != "u"


def read_frame(file: DicomFile, index: int) -> Frame:
    """Decode the frame at `index`, counted from 0, without reading the other frames."""
    tags, syntax = file.tags, file.syntax
    if syntax not in (*_NATIVE, _ENCAPSULATED_NATIVE, uid.RLELossless, *_JPEGS):
        kind = "video" if syntax in uid.MPEGTransferSyntaxes else "transfer syntax"
        raise Unsupported(f"{kind}: {syntax.name[:80]}")
    check_size(tags.Columns, tags.Rows)
    if tags.PhotometricInterpretation not in (*_GREYS, *_YCBCRS, *_RGBS):
        raise Unsupported(f"colours: {tags.PhotometricInterpretation}")
    options = as_pixel_options(tags, pixel_keyword=keyword_for_tag(file.pixels.tag))
    file.stream.seek(file.pixels.value_tell)
    if syntax in _NATIVE and file.pixels.length != UNDEFINED_LENGTH:
        return _uncompressed_frame(file, index, options)
    offsets = options.pop("extended_offsets", None)
    content = get_frame(file.stream, index, number_of_frames=file.frames, extended_offsets=offsets)
    options["number_of_frames"] = 1
    if syntax == _ENCAPSULATED_NATIVE:
        return _decode_with_pydicom(uid.ExplicitVRLittleEndian, content, 0, options)
    if content.startswith(b"\xff\xd8"):
        return _jpeg_frame(content, tags)
    if re.match(jpeg2000.SIGNATURE, content):
        return _jpeg2000_frame(content, tags)
    if syntax != uid.RLELossless:
        raise ValueError(f"its frame is not in {syntax.name}")
    return _rle_frame(content, options)


def _uncompressed_frame(file: DicomFile, index: int, options: dict[str, Any]) -> Frame:
    bits = file.frames * options["rows"] * options["columns"] * options["samples_per_pixel"] * options["bits_allocated"]
    if options["photometric_interpretation"] == "YBR_FULL_422":
        if 8 * file.pixels.length >= bits:  # The file was decompressed, but its tag was not updated.
            options["photometric_interpretation"] = "YBR_FULL"
        else:
            bits = bits * 2 // 3
    if 8 * file.pixels.length < bits:
        raise Refused("damaged or truncated: it has fewer pixels than its tags say")
    return _decode_with_pydicom(file.syntax, file.stream, index, options | {"pixel_vr": file.pixels.VR})


def _rle_frame(content: bytes, options: dict[str, Any]) -> Frame:
    """Decode an RLE frame. It has one segment for each byte of a pixel, which gives its true depth and samples."""
    segments = int.from_bytes(content[:4], "little")
    samples = 1 if segments % 3 else 3
    if (bits := 8 * segments // samples) != options["bits_allocated"]:
        options |= {"bits_allocated": bits, "bits_stored": bits}
    options |= {"samples_per_pixel": samples, "planar_configuration": 1}
    return _decode_with_pydicom(uid.RLELossless, encapsulate([content]), 0, options | {"decoding_plugin": "pydicom"})


def _decode_with_pydicom(syntax: uid.UID, source: Any, index: int, options: dict[str, Any]) -> Frame:
    if options["samples_per_pixel"] not in (1, 3):
        raise Unsupported(f"colours: {options['samples_per_pixel']} samples in a pixel")
    if options["bits_allocated"] not in (1, 8, 16, 32, 64):
        raise Unsupported(f"depth: {options['bits_allocated']} bits allocated")
    if options["samples_per_pixel"] == 3 and options["bits_allocated"] == 8:
        options["pixel_representation"] = 0  # Colour values are unsigned, whatever the tag says.
    budget.reserve(options["columns"], options["rows"])
    options = {"planar_configuration": 0} | {name: value for name, value in options.items() if value is not None}
    stored, _ = get_decoder(syntax).as_array(source, index=index, raw=True, **options)
    bits = options.get("bits_stored") or options["bits_allocated"]
    return Frame(stored, bits, options["photometric_interpretation"] in _YCBCRS)


def _jpeg_frame(content: bytes, tags: Dataset) -> Frame:
    header, colours = jpeg.read_header(content), tags.PhotometricInterpretation
    is_ycbcr = header.is_ycbcr(None if colours in _GREYS else colours in _YCBCRS)
    # libjpeg converts these frames, to match Pillow. Its rounding differs a little from the standard's equations.
    converted = is_ycbcr and header.is_lossy and header.adobe_transform == 1
    values = jpeg.decode(content, header, to_rgb=converted)
    bits, tagged = header.bits, tags.get("BitsStored") or header.bits
    if tagged < bits == tags.get("BitsAllocated"):
        values &= 2**tagged - 1  # The encoder included the unused high bits, which may hold anything.
    elif values.ndim == 2 and not header.is_ls and bits < tagged <= 8 * values.itemsize:
        bits = tagged  # JPEG stores no sign, so only the tags say which bit is the sign bit.
    return _with_depth_and_sign(values, bits, tags, is_ycbcr and not converted)


def _jpeg2000_frame(content: bytes, tags: Dataset) -> Frame:
    header = jpeg2000.read_header(content)
    if header.components not in (1, 3):
        raise Unsupported(f"colours: {header.components} samples in a pixel")
    is_ycbcr = tags.PhotometricInterpretation in _YCBCRS and not header.decodes_to_rgb
    return _with_depth_and_sign(jpeg2000.decode(content, header), header.bits, tags, is_ycbcr)


def _with_depth_and_sign(values: np.ndarray, precision: int, tags: Dataset, is_ycbcr: bool) -> Frame:
    """Reconcile the decoded values with the depth and the sign that the tags state.

    Encoders often round the depth up, and most codecs store a signed value as its bits, which decode as unsigned.
    """
    tagged = tags.get("BitsStored") or precision
    if values.dtype.kind == "i":
        return Frame(values, max(tagged, precision), is_ycbcr)
    bits = tagged if tagged < precision and values.max() < 2**tagged else precision
    if values.ndim == 3:
        return Frame(values, precision if is_ycbcr else bits, is_ycbcr)
    if tags.get("PixelRepresentation"):
        values, unused = values.view(f"i{values.itemsize}"), 8 * values.itemsize - bits
        values <<= unused
        values >>= unused
    return Frame(values, max(tagged, bits))
