import struct
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
from helpers import scene
from PIL import Image, ImageOps, JpegImagePlugin

from lookalike import LookalikeError, read_image
from lookalike.data.views import Views, ViewSettings
from lookalike.io.pictures import read_picture

RAMP, SHOWN = np.array([[100, 1100, 4100]]), [0, 64, 255]


def exif_with(orientation):
    exif = Image.Exif()
    exif[274] = orientation
    return exif


@pytest.mark.parametrize("suffix", ["PNG", "tif", "Bmp", "webp", "JPG"])
@pytest.mark.parametrize("mode", ["L", "P", "RGB", "CMYK", "1"])
def test_ordinary_files(suffix, mode, tmp_path):
    image = scene(0).convert(mode)
    if (mode == "CMYK" and suffix not in ("tif", "JPG")) or (mode, suffix) == ("P", "JPG"):
        image = image.convert("RGB")
    image.save(
        path := tmp_path / f"a.{suffix}",
        lossless=True,
        **({"quality": 100, "subsampling": 0} if suffix == "JPG" else {}),
    )
    assert np.abs(read_image(path) - np.array(image.convert("RGB"), int)).mean() <= (4 if suffix == "JPG" else 0)


@pytest.mark.parametrize("dtype", ["u1", "u2"])
def test_what_is_transparent_is_white(dtype, tmp_path):
    top = np.iinfo(dtype).max
    pixels = np.array([[[0, 0, 0, top], [top, 0, 0, top], [0, 0, 0, 0]]], dtype)
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(pixels))
    assert read_image(tmp_path / "a.png").tolist() == [[[0, 0, 0], [255, 0, 0], [255, 255, 255]]]


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("kind", ["png", "<u2", ">u2", "i2", "u4", "f2", "f4", "f8", "lzw", "planes"])
def test_a_deep_image_is_scaled_to_the_range_that_it_uses(kind, channels, tmp_path):
    values, path = np.dstack([RAMP] * 3) if channels == 3 else RAMP, tmp_path / "a"
    colours = {"photometric": "rgb" if channels == 3 else "minisblack"}
    if kind == "png":
        path.write_bytes(imagecodecs.png_encode(values.astype("u2")))
    elif kind == "lzw":
        tifffile.imwrite(path, values.astype("u2"), compression="lzw", predictor=True, **colours)
    elif kind == "planes":
        tifffile.imwrite(
            path,
            np.moveaxis(np.atleast_3d(values), 2, 0).astype("u2"),
            planarconfig="separate" if channels == 3 else None,
            **colours,
        )
    else:
        tifffile.imwrite(path, (values / 8192 if kind[0] == "f" else values).astype(kind), **colours)
    assert read_image(path).tolist() == [[[tone] * 3 for tone in SHOWN]]


def test_packed_twelve_bits(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.frombuffer(bytes.fromhex("0003e8fa0000"), "u1").reshape(1, 6))
    with tifffile.TiffFile(tmp_path / "a.tif", mode="r+") as file:
        file.pages[0].tags["BitsPerSample"].overwrite(12)
        file.pages[0].tags["ImageWidth"].overwrite(4)
    assert read_image(tmp_path / "a.tif")[0, :, 0].tolist() == [0, 64, 255, 0]


def test_white_is_zero_gaps_and_a_window(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", RAMP.astype("u2"), photometric="miniswhite")
    assert read_image(tmp_path / "a.tif")[0, :, 0].tolist() == [255, 191, 0]
    tifffile.imwrite(tmp_path / "a.tif", np.array([[np.nan, 1, 2, 5, np.inf]], "f4"))
    assert read_image(tmp_path / "a.tif")[0, :, 0].tolist() == [0, 0, 64, 255, 255]
    tifffile.imwrite(tmp_path / "a.tif", RAMP.astype("u2"))
    assert read_image(tmp_path / "a.tif", window=(1000, 401))[0, :, 0].tolist() == [0, 192, 255]


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_agrees_with_pillows(orientation, tmp_path):
    image = ImageOps.autocontrast(scene(0).convert("L"))
    image.save(tmp_path / "plain.png", exif=exif_with(orientation))
    upright = np.array(ImageOps.exif_transpose(Image.open(tmp_path / "plain.png")).convert("RGB"))
    deep = np.array(image, "u2") * 16
    Image.fromarray(deep).save(tmp_path / "deep.png", exif=exif_with(orientation))
    for name, values in (("deep.tif", deep), ("plain.tif", np.array(image))):
        tifffile.imwrite(tmp_path / name, values, extratags=[(274, "H", 1, orientation)])
    for path in tmp_path.iterdir():
        assert np.array_equal(read_image(path), upright), path.name
        assert read_picture(path, Views(ViewSettings(image_size=16))).size == upright.shape[1::-1], path.name


def test_a_large_jpeg_is_decoded_small_and_keeps_its_size_and_look(tmp_path, monkeypatch):
    scene(0).resize((1603, 1201)).save(path := tmp_path / "a.jpg", exif=exif_with(6))
    views, load, sizes = Views(ViewSettings(image_size=64)), JpegImagePlugin.JpegImageFile.load, set()
    expected = views.reduce(Image.fromarray(read_image(path)))
    monkeypatch.setattr(JpegImagePlugin.JpegImageFile, "load", lambda self: sizes.add(max(self.size)) or load(self))
    picture = read_picture(path, views)
    assert (sizes, picture.size, picture.reduced.size) == ({201}, (1201, 1603), expected.size)
    assert np.abs(np.array(picture.reduced, int) - np.array(expected)).mean() < 4


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif", "a.bmp", "a.webp", "deep.png", "deep.tif"])
def test_a_truncated_file_is_reported(name, tmp_path):
    image, path = scene(0), tmp_path / name
    (Image.fromarray(np.array(image.convert("L"), "u2") * 9) if "deep" in name else image).save(path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(LookalikeError, match="truncated"):
        read_image(path)


@pytest.mark.parametrize("side", [9_500, 60_000])
@pytest.mark.parametrize("bits", [8, 16])
def test_a_huge_image_is_refused_by_its_header(side, bits, tmp_path):
    header = b"IHDR" + struct.pack(">IIBBBBB", side, side, bits, 0, 0, 0, 0)
    chunks = (struct.pack(">I", len(one) - 4) + one + struct.pack(">I", zlib.crc32(one)) for one in (header, b"IDAT"))
    (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(chunks))
    with pytest.raises(LookalikeError, match="80 megapixels"):
        read_image(tmp_path / "a.png")


def test_a_twelve_bit_jpeg_and_twelve_bits_of_opacity(tmp_path):
    values = np.repeat(RAMP - 100, 8, axis=1).repeat(8, axis=0).astype("u2")
    (tmp_path / "a.jpg").write_bytes(imagecodecs.jpeg8_encode(values, level=100, bitspersample=12))
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(np.dstack([values, np.full_like(values, 4095)])))
    for name in ("a.jpg", "a.png"):
        assert read_image(tmp_path / name)[0, ::8, 0].tolist() == SHOWN


def test_a_tiff_whose_first_page_is_not_the_image_is_refused(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.zeros((2, 8, 8), "u2"), imagej=True, metadata={"axes": "CYX"})
    with tifffile.TiffWriter(tmp_path / "b.tif") as file:
        file.write(np.zeros((2, 2), "u1"), subfiletype=1)
        file.write(np.zeros((8, 8), "u1"))
    for name, cause in (("a.tif", "2 channels"), ("b.tif", "thumbnail")):
        with pytest.raises(LookalikeError, match=cause):
            read_image(tmp_path / name)
