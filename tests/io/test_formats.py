import io

import imagecodecs
import numpy as np
import pytest
import tifffile
from helpers import scene
from PIL import Image, PngImagePlugin

from lookalike import LookalikeError, read_image
from lookalike.data.views import Views, ViewSettings
from lookalike.io.masks import UnusableMask, read_mask
from lookalike.io.pictures import read_picture
from lookalike.io.reader import PICTURE_SUFFIXES

RAMP, SHOWN = np.repeat([[100, 300, 900]], 8, axis=1).repeat(8, axis=0).astype("u2"), [0, 64, 255]
PIXELS = np.random.default_rng(0).integers(256, size=(32, 48, 5), dtype="u1")
SHAPE = np.pad(np.ones((16, 24), bool), 16)


def netpbm(values, top, plain=False):
    magic = (2 if values.ndim == 2 else 3) + (0 if plain else 3)
    data = " ".join(map(str, values.flat)).encode() if plain else values.astype(">u2").tobytes()
    return f"P{magic}\n# a note\n{values.shape[1]} {values.shape[0]}\n{top}\n".encode() + data


DEEP = {
    "pnm": lambda values: netpbm(values, 65535),
    "pnm of 10 bits": lambda values: netpbm(values, 1023),
    "plain pnm": lambda values: netpbm(values, 1023, plain=True),
    "jp2": lambda values: imagecodecs.jpeg2k_encode(values, reversible=True),
    "j2k": lambda values: imagecodecs.jpeg2k_encode(values, reversible=True, codecformat="j2k", bitspersample=12),
    "avif": lambda values: imagecodecs.avif_encode(values, level=100, bitspersample=10, speed=10),
}


@pytest.mark.parametrize(
    "suffix", [".pgm", ".ppm", ".pbm", ".gif", ".jp2", ".j2k", ".avif", ".tga", ".pcx", ".qoi", ".sgi", ".dds"]
)
def test_what_pillow_writes_is_read_as_an_image_and_as_a_mask(suffix, tmp_path):
    mode = {".pgm": "L", ".pbm": "1"}.get(suffix, "RGB")
    scene(0).convert(mode).save(path := tmp_path / f"a{suffix}")
    with Image.open(path) as image:
        assert np.array_equal(read_image(path), image.convert("RGB"))
    Image.fromarray(SHAPE).convert(mode).save(path)
    assert np.array_equal(read_mask(path), SHAPE)
    assert suffix in PICTURE_SUFFIXES


def test_no_program_is_started_and_no_suffix_means_something_else(tmp_path):
    assert not PICTURE_SUFFIXES & {".eps", ".ps", ".pdf", ".h5", ".mpg", ".wmf", ".grib", ".pcd", ".fit", ".bw"}
    scene(0).save(tmp_path / "a.png", "EPS")
    with pytest.raises(LookalikeError, match="unsupported format"):
        read_image(tmp_path / "a.png")


def test_a_tga_that_starts_like_an_old_dicom_file(tmp_path):
    scene(0).save(tmp_path / "a.tga", id_section=b"8 bytes.")
    assert np.array_equal(read_image(tmp_path / "a.tga"), scene(0))


@pytest.mark.parametrize("kind", DEEP)
@pytest.mark.parametrize("channels", [1, 3])
def test_deep_values_are_kept(kind, channels, tmp_path):
    (path := tmp_path / "a").write_bytes(DEEP[kind](np.dstack([RAMP] * channels).squeeze()))
    assert read_image(path)[0, ::8].tolist() == [[tone] * 3 for tone in SHOWN]
    if channels == 1:
        assert read_image(path, window=(300.5, 511))[0, ::8, 0].tolist() == [28, 128, 255]
    path.write_bytes(DEEP[kind](np.dstack([SHAPE.astype("u2")] * channels).squeeze()))
    assert np.array_equal(read_mask(path), SHAPE)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(LookalikeError, match="truncated"):
        read_image(path)


def test_floats_and_signs_are_kept_and_what_would_be_cut_is_refused(tmp_path):
    Image.fromarray(RAMP.astype("f4") / 1000).save(tmp_path / "a.pfm")
    (tmp_path / "a.jp2").write_bytes(imagecodecs.jpeg2k_encode(RAMP.astype("i2") - 500, reversible=True))
    assert [read_image(tmp_path / name)[0, ::8, 0].tolist() for name in ("a.pfm", "a.jp2")] == [SHOWN] * 2
    scene(0).save(tmp_path / "a.sgi", bpc=2)
    cards = ("SIMPLE  = T", f"BITPIX  = {16:20}", "NAXIS   = 2", "NAXIS1  = 2", "NAXIS2  = 2", "END")
    (tmp_path / "a.fits").write_text("".join(card.ljust(80) for card in cards).ljust(5760))
    for name in ("a.sgi", "a.fits"):
        with pytest.raises(LookalikeError, match=r"unsupported format: .* bits"):
            read_image(tmp_path / name)


@pytest.mark.parametrize("bits", [8, 16])
@pytest.mark.parametrize("note", ["zTXt", "iTXt", "XMP", "ICC"])
def test_a_png_with_a_large_note(note, bits, tmp_path):
    notes, text, exif = PngImagePlugin.PngInfo(), "a" * 3_000_000, Image.Exif()
    exif[274] = 3
    if note == "zTXt":
        notes.add_text("Comment", text, zip=True)
    elif note != "ICC":
        notes.add_itxt("XML:com.adobe.xmp" if note == "XMP" else "Comment", text, zip=True)
    image = Image.fromarray(RAMP if bits == 16 else PIXELS[..., :3])
    image.save(tmp_path / "plain.png", exif=exif)
    image.save(tmp_path / "a.png", exif=exif, pnginfo=notes, icc_profile=text.encode() if note == "ICC" else None)
    assert np.array_equal(read_image(tmp_path / "a.png"), read_image(tmp_path / "plain.png"))


def test_an_orientation_in_a_pngs_xmp_counts(tmp_path):
    notes = PngImagePlugin.PngInfo()
    notes.add_text("Comment", "dropped")
    notes.add_itxt("XML:com.adobe.xmp", '<x tiff:Orientation="3"/>', zip=True)
    Image.fromarray(PIXELS[..., :3]).save(tmp_path / "a.png", pnginfo=notes)
    assert np.array_equal(read_image(tmp_path / "a.png"), PIXELS[::-1, ::-1, :3])


@pytest.mark.parametrize("channels", [1, 3])
def test_an_orientation_behind_the_pixels_of_a_deep_png_counts(channels, tmp_path):
    (exif := Image.Exif())[274] = 3
    content = imagecodecs.png_encode(np.dstack([RAMP] * channels).squeeze())
    PngImagePlugin.putchunk(chunk := io.BytesIO(), b"eXIf", exif.tobytes()[6:])
    (tmp_path / "a.png").write_bytes(content[:-12] + chunk.getvalue() + content[-12:])
    assert read_image(tmp_path / "a.png")[0, ::8, 0].tolist() == SHOWN[::-1]


def test_the_size_of_a_jp2_file_is_that_of_its_codestream(tmp_path):
    content = imagecodecs.jpeg2k_encode(RAMP)
    box, size = content.index(b"jp2c") - 4, content.index(b"jp2c") + 12
    thumbnail = (108).to_bytes(4) + b"free" + content[box + 8 :][:100].ljust(100)
    huge = content[box:size] + (20_000).to_bytes(4) * 2 + content[size + 8 :]
    (tmp_path / "a.jp2").write_bytes(content[:box] + thumbnail + huge)
    with pytest.raises(LookalikeError, match="80 megapixels"):
        read_image(tmp_path / "a.jp2")


@pytest.mark.parametrize("mode", ["L", "RGB", "CMYK"])
def test_a_lossless_jpeg_is_read_for_training_too(mode, tmp_path):
    image, views = scene(0).resize((400, 300)).convert(mode), Views(ViewSettings(image_size=16))
    values, space = (255 - np.array(image), mode) if mode == "CMYK" else (np.array(image), None)
    content = imagecodecs.jpeg8_encode(values, lossless=True, colorspace=space, outcolorspace=space)
    (path := tmp_path / "a.jpg").write_bytes(content)
    assert np.array_equal(read_image(path), image.convert("RGB"))
    assert np.array_equal(read_picture(path, views).reduced, views.reduce(image.convert("RGB")))


def test_a_cut_jpeg_with_an_end_marker_is_told_from_a_grey_one(tmp_path):
    Image.fromarray(PIXELS[..., :3]).save(file := io.BytesIO(), "JPEG")
    (path := tmp_path / "a.jpg").write_bytes(file.getvalue()[:-500] + b"\xff\xd9")
    with pytest.raises(LookalikeError, match="truncated"):
        read_image(path)
    for progressive in (False, True):
        Image.new("RGB", (40, 40), (128, 128, 128)).save(path, progressive=progressive)
        assert (read_image(path) == 128).all()


@pytest.mark.parametrize("dtype", ["u1", "u2"])
@pytest.mark.parametrize(
    ("shape", "options", "cause"),
    [
        ((3, 32, 32), {"ome": True, "metadata": {"axes": "CYX"}}, "3 channels lie"),
        ((4, 2, 32, 32), {"ome": True, "metadata": {"axes": "ZCYX"}}, "2 channels lie"),
        ((4, 2, 32, 32), {"imagej": True, "metadata": {"axes": "TCYX"}}, "2 channels lie"),
        ((5, 32, 32), {"metadata": {"axes": "CYX"}}, "5 channels lie"),
        ((32, 32, 5), {"metadata": {"axes": "YXC"}}, "5 channels"),
        ((32, 32, 5), {}, "5 channels are stored as columns"),
        ((32, 32, 2), {}, "2 channels are stored as columns"),
        ((32, 32, 3), {"planarconfig": "contig"}, "has 3 channels"),
        ((2, 32, 32), {"planarconfig": "separate"}, "has 2 channels"),
        ((32, 32, 6), {"photometric": "rgb", "planarconfig": "contig"}, "has 6 channels"),
    ],
)
def test_channels_in_a_tiff_are_refused(shape, options, cause, dtype, tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.zeros(shape, dtype), **{"photometric": "minisblack"} | options)
    with pytest.raises(LookalikeError, match=cause):
        read_image(tmp_path / "a.tif")


@pytest.mark.parametrize("options", [{}, {"ome": True, "metadata": {"axes": "ZYX"}}, {"metadata": None}])
@pytest.mark.parametrize("colour", [False, True])
def test_of_a_stack_the_first_page_is_shown(options, colour, tmp_path):
    page = PIXELS[..., :3] if colour else PIXELS[..., 0]
    options = options | {"metadata": {"axes": "ZYXS"}} if colour and "ome" in options else options
    tifffile.imwrite(tmp_path / "a.tif", np.stack([page, *[page // 2] * 59]), **options)
    assert (read_image(tmp_path / "a.tif") == np.atleast_3d(page)).all()
    with pytest.raises(UnusableMask, match="several pages"):
        read_mask(tmp_path / "a.tif")


@pytest.mark.parametrize(
    "storage",
    [
        {"bigtiff": True, "byteorder": ">"},
        {"compression": "jpeg2000", "compressionargs": {"reversible": True}},
        {"compression": "png", "tile": (16, 16)},
        {"compression": "webp", "compressionargs": {"lossless": True}},
    ],
    ids=["big-endian", "jpeg2000", "png", "webp"],
)
def test_eight_bits_that_only_tifffile_reads_look_as_they_do_through_pillow(storage, tmp_path):
    kinds = [(PIXELS[..., :3] // 2, {}), (PIXELS[..., :4] | 1, {})]
    if storage.get("compression") != "webp":
        kinds += [(PIXELS[..., 0] // 2, {"photometric": name}) for name in ("minisblack", "miniswhite")]
        kinds += [(PIXELS[..., 0], {"colormap": np.resize(PIXELS, (3, 256)).astype("u2") * 257})]
    if "bigtiff" in storage:
        kinds += [(PIXELS[..., :4], {"photometric": "separated"}), (PIXELS[..., 0] > 99, {})]
        kinds += [(PIXELS[..., :2], {"photometric": "minisblack", "extrasamples": [2]})]
    for values, colours in kinds:
        for name, options in (("plain.tif", {}), ("a.tif", storage)):
            tifffile.imwrite(tmp_path / name, values, extratags=[(274, "H", 1, 6)], **colours, **options)
        assert np.array_equal(read_image(tmp_path / "a.tif"), read_image(tmp_path / "plain.tif")), colours
    tifffile.imwrite(tmp_path / "mask.tif", np.dstack([SHAPE * np.uint8(255)] * 3), **storage)
    assert np.array_equal(read_mask(tmp_path / "mask.tif"), SHAPE)


def test_an_unknown_tiff_compression_is_unsupported(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", PIXELS[..., 0])
    with tifffile.TiffFile(tmp_path / "a.tif", mode="r+") as file:
        file.pages[0].tags["Compression"].overwrite(34661)
    with pytest.raises(LookalikeError, match=": unsupported TIFF compression: JBIG"):
        read_image(tmp_path / "a.tif")
