"""The resolution, the colours and the unreadable kinds of slides."""

import struct

import numpy as np
import pytest
import tifffile
from helpers import ROOT, scene
from PIL import ImageCms

import lookalike
from lookalike.cache.images import ImageCache
from lookalike.data.cases import CaseKind, case_input_of, open_case
from lookalike.data.joining import as_case_input
from lookalike.data.views import Views, ViewSettings
from lookalike.io.reader import UnreadableImage
from lookalike.storage.cache import Cache

TISSUE = (np.array(scene(0, (128, 128))) // 2 + [130, 40, 100]).astype(np.uint8)


def write(path, values=TISSUE, **options):
    tifffile.imwrite(path, values, tile=(64, 64), **options)
    return path


def tiles_of(path, **kind):
    return open_case(as_case_input(path, CaseKind(tile_size=32, **kind)))


def swapping_profile():
    """A profile of a scanner whose red and blue are swapped, and which is otherwise sRGB."""
    content = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    table = content[: 132 + 12 * struct.unpack_from(">I", content, 128)[0]]
    red, blue = table.index(b"rXYZ"), table.index(b"bXYZ")
    content[red : red + 4], content[blue : blue + 4] = b"bXYZ", b"rXYZ"
    return bytes(content)


@pytest.mark.parametrize(
    "options",
    [
        {"ome": True, "metadata": {"PhysicalSizeX": 0.25, "PhysicalSizeY": 0.25}},
        {"ome": True, "metadata": {"PhysicalSizeX": 250, "PhysicalSizeXUnit": "nm"}},
        {"ome": True, "metadata": {"PhysicalSizeX": 0.25, "PhysicalSizeXUnit": "µm"}, "resolution": (2540, 2540)},
        {"imagej": True, "metadata": {"unit": "um"}, "resolution": (4, 4)},
        {"resolution": (40_000, 40_000), "resolutionunit": "centimeter"},
    ],
)
def test_the_header_states_the_resolution_and_wins_over_the_user(tmp_path, options):
    case = tiles_of(write(tmp_path / "a.tif", **options), slide_microns=1)
    assert [part.name for part in case.parts] == [f"tile_{x}_{y}_64_32" for y in (0, 64) for x in (0, 64)]
    assert not case.faults


def test_the_user_states_a_missing_resolution(tmp_path, capfd):
    path = write(tmp_path / "a.tif", resolution=(72, 72))
    assert len(tiles_of(path).parts) == 16 and "--slide-microns" in tiles_of(path).faults[0]
    case = tiles_of(path, slide_microns=0.25)
    assert len(case.parts) == 4 and not case.faults and case_input_of(path, case.stack.text) == case.stack
    assert lookalike.inspect(tmp_path, tile_size=32, slide_microns=0.25)["images"] == 4
    assert "states no resolution" not in capfd.readouterr().err


@pytest.mark.parametrize(
    ("values", "options", "cause"),
    [
        (np.moveaxis(TISSUE, 2, 0), {"ome": True, "metadata": {"axes": "CYX"}}, "3 channels lie on separate pages"),
        (np.moveaxis(TISSUE, 2, 0), {"ome": True, "metadata": {"axes": "ZYX"}}, "3 focal planes"),
        (np.dstack([TISSUE, TISSUE]), {"planarconfig": "contig"}, "6 channels"),
        (TISSUE[..., 0].astype(np.uint16) * 16, {}, "uint16"),
        (TISSUE[..., 0].astype(np.float32), {}, "float32"),
        (TISSUE.astype(np.uint16) * 16, {"photometric": "rgb"}, "low range of its 16 bits"),
    ],
)
def test_a_slide_that_would_be_misread_is_refused_with_the_cause(tmp_path, values, options, cause):
    with pytest.raises(UnreadableImage, match=f"unsupported slide: .*{cause}"):
        tiles_of(write(tmp_path / "a.tif", values, **{"photometric": "minisblack"} | options))


def test_colours_of_16_full_bits_are_read(tmp_path):
    tile = tiles_of(write(tmp_path / "a.tif", TISSUE.astype(np.uint16) * 257, photometric="rgb")).parts[0]
    assert np.array_equal(tile.read(None), TISSUE[:32, :32])


def test_the_colour_profile_is_applied(tmp_path):
    path = write(tmp_path / "a.tif", iccprofile=swapping_profile())
    for window in (None, "brain,bone"):
        tile = lookalike.read_image(path / "tile_32_0_32_32", window=window)
        assert np.abs(tile.astype(int) - TISSUE[:32, 32:64, ::-1]).max() <= 1
    path = write(tmp_path / "b.tif", iccprofile=b"no profile")
    assert np.array_equal(lookalike.read_image(path / "tile_0_0_32_32"), TISSUE[:32, :32])


def test_a_stored_model_goes_on_without_the_profile_even_with_a_shared_cache(tmp_path, finished_run):
    path = write(tmp_path / "a.tif", iccprofile=swapping_profile())
    tile, scanned = path / "tile_0_0_32_32", TISSUE[:32, :32]
    old = lookalike.load(ROOT / "tests/stored/0.2/auto/model")
    for model, pixels in ((old, scanned), (lookalike.load(finished_run), lookalike.read_image(tile))):
        np.testing.assert_allclose(model.embed(tile), model.embed(pixels), atol=1e-5)
        assert not np.allclose(model.embed(tile), model.embed(pixels[..., ::-1]), atol=1e-3)
    for item in (tile, tiles_of(path).stack):
        for applies in (True, False):
            views = Views(ViewSettings(image_size=32, slide_profiles=applies))
            assert np.array_equal(ImageCache([item], views, Cache(None)).image(0), scanned) != applies
