import io
import struct
from functools import partial

import imagecodecs
import numpy as np
import pydicom
import pytest
from dicom_files import dcmtk, needs_dcmtk, shown_by_dcmtk, with_frames
from helpers import write_dicom
from PIL import Image
from pydicom import uid
from pydicom.encaps import encapsulate, encapsulate_extended
from pydicom.pixels import convert_color_space, get_encoder

from lookalike import LookalikeError, read_image

Y, X = np.mgrid[:32, :48]
RGB = np.dstack([200 - X, 40 + 2 * Y, 40 + X + Y]).astype("u1")
YBR = convert_color_space(RGB, "RGB", "YBR_FULL")
NOISE = np.random.default_rng(0).integers(256, size=RGB.shape, dtype="u1")
DEEP = (X * 80 + Y).astype("u2")
END = b"\xff\xd9"


def baseline(values, jfif=False, adobe=None, ids=b"\1\2\3", **options):
    """A JPEG of exactly these components."""
    file = io.BytesIO()
    Image.frombytes("YCbCr", values.shape[1::-1], values.tobytes()).save(
        file, "JPEG", quality=100, **{"subsampling": 0} | options
    )
    content = bytearray(file.getvalue())
    frame, scan = content.index(b"\xff\xc0\0\x11"), content.index(b"\xff\xda\0\x0c")
    content[frame + 10 : frame + 19 : 3] = content[scan + 5 : scan + 11 : 2] = ids
    marker = b"" if adobe is None else b"\xff\xee\0\x0eAdobe\0\x64\0\0\0\0" + bytes([adobe])
    return bytes(content[: 20 if jfif else 2] + marker + content[20:])


def lossless(values, bits=None):
    """Without the markers and ids by which libjpeg calls its components RGB."""
    content = imagecodecs.jpeg8_encode(values, lossless=True, bitspersample=bits or 8 * values.itemsize)
    if values.ndim == 2:
        return content
    content = content.replace(b"R\x11\0G\x11\0B\x11\0", b"\1\x11\0\2\x11\0\3\x11\0", 1)
    return content[:2] + content[18:].replace(b"\3R\0G\0B\0", b"\3\1\0\2\0\3\0", 1)


def run_lengths(values):
    file = pydicom.Dataset()
    file.set_pixel_data(values, "RGB" if values.ndim == 3 else "MONOCHROME2", 8 * values.itemsize)
    return get_encoder(uid.RLELossless).encode(file, encoding_plugin="pydicom")


j2k = partial(imagecodecs.jpeg2k_encode, codecformat="j2k", reversible=True, mct=False)
LOSSLESS = {
    "jpeg": (uid.JPEGLosslessSV1, lossless),
    "ls": (uid.JPEGLSLossless, imagecodecs.jpegls_encode),
    "j2k": (uid.JPEG2000Lossless, j2k),
    "htj2k": (uid.HTJ2KLossless, partial(imagecodecs.htj2k_encode, reversible=True, rgb=False)),
    "rle": (uid.RLELossless, run_lengths),
}
CODECS = LOSSLESS | {
    "baseline": (uid.JPEGBaseline8Bit, partial(baseline, jfif=True)),
    "restarts": (uid.JPEGBaseline8Bit, partial(baseline, restart_marker_rows=1)),
    "extended": (
        uid.JPEGExtended12Bit,
        lambda values: imagecodecs.jpeg8_encode(values * np.uint16(16), bitspersample=12),
    ),
}


def distance(path, expected):
    return np.abs(read_image(path) - np.atleast_3d(expected).astype(int)).max()


@pytest.mark.parametrize("planar", [0, 1])
@pytest.mark.parametrize(
    ("values", "marks", "tag"),
    [
        (YBR, {}, "YBR_FULL"),
        (RGB, {}, "RGB"),
        *[(YBR, marks, tag) for marks in ({"jfif": True}, {"adobe": 1}) for tag in ("RGB", "YBR_FULL_422")],
        *[(RGB, marks, tag) for marks in ({"ids": b"RGB"}, {"adobe": 0}) for tag in ("RGB", "YBR_FULL_422")],
        (YBR, {"jfif": True, "adobe": 1}, "RGB"),
        (RGB, {"jfif": True, "ids": b"RGB"}, "RGB"),
        (YBR, {"subsampling": 1}, "RGB"),
        (YBR, {"subsampling": 2}, "YBR_FULL"),
        (YBR, {}, "MONOCHROME2"),
    ],
)
@pytest.mark.parametrize("syntax", [uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit], ids=["baseline", "extended"])
def test_the_codestream_names_the_colours_of_a_lossy_jpeg(syntax, values, marks, tag, planar, tmp_path):
    path = with_frames(tmp_path / "a", [baseline(values, **marks)], syntax, RGB, tag, PlanarConfiguration=planar)
    assert distance(path, RGB) <= 4


@pytest.mark.parametrize("codec", LOSSLESS)
@pytest.mark.parametrize("planar", [0, 1])
@pytest.mark.parametrize(("values", "tag", "tolerance"), [(RGB, "RGB", 0), (YBR, "YBR_FULL", 1)])
def test_lossless_colour(codec, planar, values, tag, tolerance, tmp_path):
    syntax, encode = LOSSLESS[codec]
    path = with_frames(tmp_path / "a", [encode(values)], syntax, RGB, tag, PlanarConfiguration=planar)
    assert distance(path, RGB) <= tolerance


def test_a_jfif_marker_does_not_make_lossless_rgb_ycbcr(tmp_path):
    content = baseline(RGB, jfif=True)[:20] + lossless(RGB)[2:]
    assert distance(with_frames(tmp_path / "a", [content], uid.JPEGLosslessSV1, RGB), RGB) == 0


@pytest.mark.parametrize("tag", ["RGB", "YBR_RCT", "YBR_ICT", "YBR_FULL", "YBR_FULL_422"])
@pytest.mark.parametrize("form", ["j2k", "jp2", "lossy", "htj2k", "sycc"])
def test_jpeg_2000_undoes_its_own_transform_once(form, tag, tmp_path):
    Image.frombytes("YCbCr", (48, 32), YBR.tobytes()).save(sycc := io.BytesIO(), "JPEG2000")
    content = {
        "j2k": j2k(RGB, mct=True),
        "jp2": j2k(RGB, mct=True, codecformat="jp2"),
        "lossy": j2k(RGB, mct=True, reversible=False),
        "htj2k": imagecodecs.htj2k_encode(RGB, reversible=True, rgb=True),
        "sycc": sycc.getvalue(),
    }[form]
    assert distance(with_frames(tmp_path / "a", [content], uid.JPEG2000, RGB, tag), RGB) <= 3


@pytest.mark.parametrize("tag", ["RGB", "YBR_FULL_422"])
def test_subsampled_jpeg_2000_is_converted_once(tag, tmp_path):
    # By opj_compress: 8 × 8 pixels of Y 88, Cb 101 and Cr 208, with half as many columns of the latter two.
    content = bytes.fromhex(
        "ff4fff51002f000000000008000000080000000000000000000000080000000800000000000000000003070101070201070201"
        "ff52000c00000001000004040001ff5c00044040ff640005000178ff90000a0000000000360001ff93c7d418115054a27db690"
        "000309097fc3e712115052ac7a00030908cfb42814005cad8d1c0309097fffd9"
    )
    assert distance(with_frames(tmp_path / "a", [content], uid.JPEG2000, RGB[:8, :8], tag), [[[200, 40, 40]]]) <= 1


def test_colour_of_twelve_bits(tmp_path):
    values = np.dstack([X * 5, Y * 8, 255 - X]).astype("u2")
    content = imagecodecs.jpeg8_encode(values * 16, level=100, bitspersample=12, subsampling="444")
    path = with_frames(tmp_path / "a", [content], uid.JPEGExtended12Bit, values, "YBR_FULL", BitsStored=12)
    assert distance(path, values) <= 1


@pytest.mark.parametrize("codec", LOSSLESS)
@pytest.mark.parametrize(
    ("values", "like"),
    [(RGB, RGB.astype("u2")), (DEEP, DEEP.astype("u1")), (RGB, RGB[..., 0]), (RGB[..., 0].copy(), RGB)],
    ids=["shallower", "deeper", "colour", "grey"],
)
def test_depth_and_samples_are_the_codestreams(codec, values, like, tmp_path):
    syntax, encode = LOSSLESS[codec]
    expected = read_image(write_dicom(tmp_path / "plain", values, "RGB" if values.ndim == 3 else "MONOCHROME2"))
    path = with_frames(tmp_path / "a", [encode(values)], syntax, like, "RGB" if like.ndim == 3 else "MONOCHROME2")
    assert distance(path, expected) == 0


@pytest.mark.parametrize("codec", ["jpeg", "ls", "j2k", "htj2k"])
@pytest.mark.parametrize("size", [(48, 32), (16, 16), (64, 64)])
def test_the_size_is_the_codestreams(codec, size, tmp_path):
    syntax, encode = LOSSLESS[codec]
    assert distance(with_frames(tmp_path / "a", [encode(RGB)], syntax, RGB, Rows=size[0], Columns=size[1]), RGB) == 0


@pytest.mark.parametrize("codec", LOSSLESS)
@pytest.mark.parametrize("unused", [0xFFFF, 0x0FFF])
def test_twelve_signed_bits_with_or_without_their_sign_above_them(codec, unused, tmp_path):
    (syntax, encode), values = LOSSLESS[codec], DEEP.astype("i2") - 2000
    expected = read_image(write_dicom(tmp_path / "plain", values), window=(0, 3000))
    path = with_frames(
        tmp_path / "a", [encode(values.view("u2") & unused)], syntax, values, "MONOCHROME2", BitsStored=12
    )
    assert np.array_equal(read_image(path, window=(0, 3000)), expected)


@pytest.mark.parametrize("tagged", [0, 1])
def test_a_signed_codestream_is_signed(tagged, tmp_path):
    values = DEEP.astype("i2") - 2000
    path = with_frames(tmp_path / "a", [j2k(values)], uid.JPEG2000, values, "MONOCHROME2", PixelRepresentation=tagged)
    assert distance(path, read_image(write_dicom(tmp_path / "plain", values))) == 0


@needs_dcmtk
@pytest.mark.parametrize("colours", ["RGB", "YBR_FULL", "MONOCHROME2"])
@pytest.mark.parametrize(
    "command",
    [
        *[f"dcmcjpeg {options}" for options in ("+e1", "+el +sv 6", "+eb", "+eb +cr", "+eb +s4", "+ee", "+ep")],
        *[f"dcmcjpls {options}" for options in ("+in", "+il", "+is", "+en")],
        "dcmcrle",
        "dcmconv +tb",
        "dcmconv +td",
    ],
)
def test_what_dcmtk_writes_is_shown_as_dcmtk_shows_it(command, colours, tmp_path):
    values = {"RGB": RGB, "YBR_FULL": YBR, "MONOCHROME2": DEEP | (X % 2 << 15).astype("u2")}[colours]
    tags = {"BitsStored": 12, "HighBit": 11, "WindowCenter": 2000, "WindowWidth": 3000} if values.ndim == 2 else {}
    plain, packed = write_dicom(tmp_path / "plain", values, colours, **tags), tmp_path / "packed"
    dcmtk(*command.split(), plain, packed)
    if "jpls" in command:
        dcmtk("dcmdjpls", packed, plain)
    window = ["+Wi", 1] if "WindowWidth" in pydicom.dcmread(packed) else ["+Wm"] * bool(tags)
    assert distance(packed, shown_by_dcmtk(plain if "jpls" in command else packed, *window)) <= 3


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("share", [0.02, 0.5, 0.98])
@pytest.mark.parametrize("ending", ["nothing", "marker", "zeros"])
def test_a_frame_that_is_cut_short_is_refused(codec, share, ending, tmp_path):
    syntax, encode = CODECS[codec]
    whole = encode(NOISE)
    cut = whole[: int(share * len(whole))]
    cut += {"nothing": b"", "marker": END, "zeros": bytes(len(whole) - len(cut))}[ending]
    assert read_image(with_frames(tmp_path / "a", [cut, whole, cut], syntax, RGB)).shape == RGB.shape
    with pytest.raises(LookalikeError, match="truncated"):
        read_image(with_frames(tmp_path / "a", [whole, cut, whole], syntax, RGB))


def test_a_frame_that_is_cut_between_its_parts_is_refused(tmp_path):
    Image.fromarray(NOISE).save(file := io.BytesIO(), "JPEG2000", no_jp2=True, tile_size=(32, 32))
    for syntax, whole, mark in (
        (uid.JPEG2000, file.getvalue(), b"\xff\x90\0\x0a"),
        (uid.JPEGBaseline8Bit, baseline(NOISE, restart_marker_rows=1), b"\xff\xd2"),
    ):
        with pytest.raises(LookalikeError, match="end before the image"):
            read_image(with_frames(tmp_path / "a", [whole[: whole.rindex(mark)] + END], syntax, RGB))


def test_a_jpeg_with_a_scan_for_each_component_needs_them_all(tmp_path):
    head, scan = lossless(RGB[..., 0].copy()).removesuffix(END).split(b"\xff\xda\0\x08\1\1")
    frame = struct.pack(">BHH", 8, 32, 48)
    head = head.replace(b"\x0b" + frame + b"\1\1\x11\0", b"\x11" + frame + b"\3\1\x11\0\2\x11\0\3\x11\0")
    scans = [b"\xff\xda\0\x08\1" + bytes([component]) + scan for component in (1, 2, 3)]
    path = with_frames(tmp_path / "a", [b"".join([head, *scans, END])], uid.JPEGLosslessSV1, RGB)
    assert distance(path, RGB[..., 0]) == 0
    with pytest.raises(LookalikeError, match="truncated"):
        read_image(with_frames(path, [b"".join([head, *scans[:2], END])], uid.JPEGLosslessSV1, RGB))


@pytest.mark.parametrize("codec", [name for name in CODECS if name != "rle"])
def test_a_frame_that_lacks_only_its_end_marker_is_read(codec, tmp_path):
    syntax, encode = CODECS[codec]
    expected = read_image(with_frames(tmp_path / "a", [whole := encode(NOISE)], syntax, RGB))
    assert distance(with_frames(tmp_path / "a", [whole.removesuffix(END)], syntax, RGB), expected) == 0


@pytest.mark.parametrize("table", ["basic", "none", "extended"])
def test_the_middle_frame_is_found_among_fragments(table, tmp_path):
    frames = [lossless(values) for values in (NOISE, NOISE, RGB, NOISE)]
    file = pydicom.dcmread(path := with_frames(tmp_path / "a", frames, uid.JPEGLosslessSV1, RGB))
    if table == "extended":
        file.PixelData, file.ExtendedOffsetTable, file.ExtendedOffsetTableLengths = encapsulate_extended(frames)
    else:
        file.PixelData = encapsulate(frames, fragments_per_frame=3, has_bot=table == "basic")
    file.save_as(path)
    assert distance(path, RGB) == 0


def test_uncompressed_frames_under_the_tags_of_compressed_ones(tmp_path):
    assert distance(write_dicom(tmp_path / "a", YBR, "RGB", PhotometricInterpretation="YBR_FULL_422"), RGB) <= 1
    assert distance(write_dicom(tmp_path / "a", RGB, "RGB", PhotometricInterpretation="YBR_RCT"), RGB) == 0
    assert distance(with_frames(tmp_path / "a", [RGB.tobytes()], "1.2.840.10008.1.2.1.98", RGB), RGB) == 0


def test_too_few_native_pixels_are_not_made_up_from_the_tags_behind_them(tmp_path):
    with pytest.raises(LookalikeError, match="fewer pixels"):
        read_image(write_dicom(tmp_path / "a", DEEP, Rows=33, DataSetTrailingPadding=bytes(500)))


def test_a_huge_codestream_is_refused_whatever_the_tags_say(tmp_path):
    content = baseline(RGB).replace(struct.pack(">BHH", 8, 32, 48), struct.pack(">BHH", 8, 20_000, 20_000), 1)
    with pytest.raises(LookalikeError, match="80 megapixels"):
        read_image(with_frames(tmp_path / "a", [content], uid.JPEGBaseline8Bit, RGB))


@pytest.mark.parametrize(
    ("syntax", "content", "colours", "cause"),
    [
        (uid.MPEG4HP41, b"\0\0\0\1", "YBR_PARTIAL_420", "video: MPEG-4"),
        ("1.2.840.10008.1.2.4.110", b"\xff\x0a", "RGB", "transfer syntax"),
        ("1.2.3.4", baseline(RGB), "RGB", "transfer syntax: 1.2.3.4"),
        ("1.2.840.10008.1.2.4.59", baseline(RGB).replace(b"\xff\xc0", b"\xff\xc5", 1), "RGB", "compression"),
        (uid.RLELossless, run_lengths(RGB), "HSV", "colours: HSV"),
    ],
    ids=["video", "jpeg-xl", "private", "hierarchical", "hsv"],
)
def test_what_is_unsupported_is_not_called_damaged(syntax, content, colours, cause, tmp_path):
    with pytest.raises(LookalikeError, match=f": unsupported {cause}"):
        read_image(with_frames(tmp_path / "a", [content], syntax, RGB, colours))
