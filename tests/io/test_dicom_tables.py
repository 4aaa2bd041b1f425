import numpy as np
import pydicom
import pytest
from dicom_files import SYNTAXES, elements, in_encoding, needs_dcmtk, shown_by_dcmtk
from helpers import DICOM_FILES, write_dicom
from pydicom import uid
from pydicom.pixels import apply_color_lut

import lookalike
from lookalike import read_image
from lookalike.cache.images import ImageCache
from lookalike.data.dataset import NOT_AN_IMAGE
from lookalike.data.views import Views, ViewSettings, read_pictures
from lookalike.storage.cache import Cache

every_encoding = pytest.mark.parametrize("encoding", SYNTAXES)
either_vr = pytest.mark.parametrize("vr", ["US", "SS"])
COLOURS = ("Red", "Green", "Blue")


def written(vr, *numbers):
    """The same 16 bits, as this VR has them."""
    values = np.array(numbers).astype("u2").view("i2" if vr == "SS" else "u2").tolist()
    return vr, values if len(values) > 1 else values[0]


def table(name, descriptor, entries, vr="OW"):
    return lambda order: {name: [elements(order, LUTDescriptor=descriptor, LUTData=(vr, list(entries)))]}


def palette(descriptor, tables, prefix=""):
    tags = {f"{colour}PaletteColorLookupTableDescriptor": descriptor for colour in COLOURS}
    for colour, words in zip(COLOURS, tables, strict=True):
        tags[f"{prefix}{colour}PaletteColorLookupTableData"] = "OW", words
    return lambda order: elements(order, **tags)


def row(path, **options):
    return read_image(path, **options)[0, :, 0].tolist()


@every_encoding
@pytest.mark.parametrize("entries", ["8 packed", "8 in words", "8 in 16", "16"])
@pytest.mark.parametrize(
    ("dtype", "first", "count", "vr"),
    [
        ("u1", 0, 256, "US"),
        ("u1", 10, 101, "US"),
        ("u2", 0, 4096, "US"),
        ("u2", 0, 65536, "US"),
        ("u2", 40000, 300, "US"),
        ("u2", 40000, 300, "SS"),
        ("i2", -100, 300, "US"),
        ("i2", -100, 300, "SS"),
    ],
)
def test_a_palette(dtype, first, count, vr, entries, encoding, tmp_path):
    colours = np.random.default_rng(0).integers(256, size=(count, 3), dtype="u2")
    packed = [np.resize(one.astype("u1"), count + count % 2).view("<u2") for one in colours.T]
    tables = {"8 packed": packed, "16": colours.T * 257}.get(entries, colours.T)
    limits = np.iinfo(dtype)
    values = np.linspace(first - 5, first + count + 5, 64).clip(limits.min, limits.max).astype(dtype).reshape(8, 8)
    tags = palette(written(vr, count, first, 16 if "16" in entries else 8), tables)
    path = in_encoding(tmp_path / "a", values, encoding, tags, PhotometricInterpretation="PALETTE COLOR")
    assert np.array_equal(read_image(path), colours[(values.astype(int) - first).clip(0, count - 1)])


def test_the_dark_part_of_a_deep_palette_is_dark(tmp_path):
    tags = palette(("US", [2, 0, 16]), [[200, 65535]] * 3)
    assert row(in_encoding(tmp_path / "a", np.zeros((1, 2), "u1"), "explicit", tags, "PALETTE COLOR")) == [1, 1]


@every_encoding
@pytest.mark.parametrize("bits", [8, 16])
def test_a_segmented_palette(bits, encoding, tmp_path):
    # One entry, a line up and one down to 0, and the two lines again by their offset in bytes.
    if bits == 8:
        words = np.array([0, 1, 0, 1, 2, 200, 1, 4, 0, 2, 2, 3, 0, 0, 0, 0], "u1").view("<u2")
    else:
        words = [0, 1, 0, 1, 2, 200 * 257, 1, 4, 0, 2, 2, 6, 0]
    tags = palette(("US", [13, 0, bits]), [words] * 3, "Segmented")
    path = in_encoding(tmp_path / "a", np.arange(14, dtype="u1")[None], encoding, tags, "PALETTE COLOR")
    assert row(path) == [0, *[100, 200, 150, 100, 50, 0] * 2, 0]


@pytest.mark.parametrize("name", ["hotiron", "spring", "winter"])
def test_the_standards_palettes_agree_with_pydicoms(name, tmp_path):
    source, values = pydicom.dcmread(DICOM_FILES.parent / f"palettes/{name}.dcm"), np.arange(256, dtype="u1")[None]
    path = in_encoding(tmp_path / "a", values, "explicit", lambda _: source.group_dataset(0x28), "PALETTE COLOR")
    assert np.array_equal(read_image(path), apply_color_lut(values, source))


@pytest.mark.parametrize(
    ("kind", "shown"),
    [
        (uid.XRayAngiographicImageStorage, [0, 100, 255]),
        (uid.XRayRadiofluoroscopicImageStorage, [0, 100, 255]),
        ("1.2.840.10008.5.1.4.1.1.12.3", [0, 100, 255]),
        (uid.ComputedRadiographyImageStorage, [255, 155, 0]),
    ],
)
@pytest.mark.parametrize("window", [{}, {"WindowCenter": 128, "WindowWidth": 256}])
@pytest.mark.parametrize("as_table", [True, False])
def test_an_angiogram_is_shown_as_stored(kind, shown, window, as_table, tmp_path):
    tags = table("ModalityLUTSequence", ("US", [256, 0, 16]), range(255, -1, -1))
    tags = tags if as_table else lambda _: {"RescaleSlope": -1, "RescaleIntercept": 255}
    values = np.array([[0, 100, 255]], "u1")
    assert row(in_encoding(tmp_path / "a", values, "explicit", tags, SOPClassUID=kind, **window)) == shown


@every_encoding
@either_vr
@pytest.mark.parametrize("name", ["ModalityLUTSequence", "VOILUTSequence"])
@pytest.mark.parametrize(("dtype", "first"), [("i2", -100), ("u2", 40000), ("u2", -100)])
def test_where_a_table_starts(name, dtype, first, vr, encoding, tmp_path):
    values = np.array([[first + 110, first + 150, first + 200, first + 400]], dtype)
    tags = table(name, written(vr, 256, first, 16), (np.arange(256) >= 140) * np.arange(256) * 257)
    assert row(in_encoding(tmp_path / "a", values, encoding, tags)) == [0, 150, 200, 255]


@every_encoding
@either_vr
@pytest.mark.parametrize(("dtype", "intercept", "first"), [("u2", -1024, -1000), ("i2", 40000, 40024)])
def test_the_sign_of_a_voi_table_is_that_of_the_rescaled_values(dtype, intercept, first, vr, encoding, tmp_path):
    tags = table("VOILUTSequence", written(vr, 256, first, 16), np.arange(256) * 257)
    values = np.array([[0, 124, 224, 4000]], dtype)
    path = in_encoding(tmp_path / "a", values, encoding, tags, RescaleSlope=1, RescaleIntercept=intercept)
    assert row(path) == [0, 100, 200, 255]


@every_encoding
@pytest.mark.parametrize("name", ["ModalityLUTSequence", "VOILUTSequence"])
def test_long_tables_and_packed_ones(name, encoding, tmp_path):
    values = np.array([[-20000, 0, 20000, 30000]], "i2")
    long = table(name, ("US", [40001, 2**16 - 20000, 16]), np.linspace(0, 65535, 40001).round())
    assert row(in_encoding(tmp_path / "a", values, encoding, long)) == [0, 128, 255, 255]
    packed = table(name, ("US", [4, 0, 8]), np.array([0, 10, 200, 255], "u1").view("<u2"))
    assert row(in_encoding(tmp_path / "a", np.array([[0, 1, 2, 3]], "u2"), encoding, packed)) == [0, 10, 200, 255]


@needs_dcmtk
@pytest.mark.parametrize("encoding", ["explicit", "big"])
def test_tables_agree_with_dcmtks(encoding, tmp_path):
    values, entries = np.arange(-128, 384, dtype="i2").reshape(16, 32), (np.linspace(0, 1, 400) ** 2 * 65535).round()
    path = in_encoding(tmp_path / "a", values, encoding, table("VOILUTSequence", ("SS", [400, -100, 16]), entries))
    assert np.abs(read_image(path) - shown_by_dcmtk(path, "+Wl", 1)).max() <= 1
    colours = palette(("US", [400, 20, 16]), [entries, entries[::-1], entries // 2])
    path = in_encoding(tmp_path / "a", (values + 128).astype("u2"), encoding, colours, "PALETTE COLOR")
    assert np.abs(read_image(path) - shown_by_dcmtk(path)).max() <= 1


@every_encoding
@either_vr
@pytest.mark.parametrize(
    ("dtype", "value", "limit"), [("i2", -2000, -2000), ("i2", -2000, -1500), ("u2", 65535, 60000)]
)
def test_padding_has_the_sign_of_the_pixels(dtype, value, limit, vr, encoding, tmp_path):
    tags = {"PixelPaddingValue": written(vr, value)}
    tags |= {"PixelPaddingRangeLimit": written(vr, limit)} if limit != value else {}
    values = np.array([[value, limit, 0, 100, 400]], dtype)
    assert row(in_encoding(tmp_path / "a", values, encoding, lambda _: elements(**tags))) == [0, 0, 0, 64, 255]


@pytest.mark.parametrize("inverse", [{"colours": "MONOCHROME1"}, {"PresentationLUTShape": "INVERSE"}])
@pytest.mark.parametrize("padding", [0, 4095])
@pytest.mark.parametrize("window", ["none", "own", "given"])
def test_padding_stays_black_when_the_image_is_inverted(inverse, padding, window, tmp_path):
    own = {"WindowCenter": 1200.5, "WindowWidth": 401} if window == "own" else {}
    values = np.array([[padding, 1000, 1100, 1400]], "u2")
    path = write_dicom(tmp_path / "a", values, PixelPaddingValue=padding, **inverse, **own)
    assert row(path, window=(1200.5, 401) if window == "given" else None) == [0, 255, 191, 0]


@pytest.mark.parametrize(
    ("tags", "what"),
    [
        ({"SOPClassUID": uid.SegmentationStorage}, "segmentation"),
        ({"SOPClassUID": "1.2.840.10008.5.1.4.1.1.66.7"}, "label map segmentation"),
        ({"SOPClassUID": uid.RTDoseStorage}, "radiotherapy dose"),
        ({"SOPClassUID": uid.ParametricMapStorage, "Modality": "MR"}, "parametric map"),
        ({"SOPClassUID": "1.2.3", "Modality": "SEG"}, "segmentation"),
        ({"SOPClassUID": uid.SecondaryCaptureImageStorage, "Modality": "SEG"}, "segmentation"),
    ],
)
def test_a_derived_object_is_passed_over_in_a_set_and_read_by_its_name(tags, what, tmp_path):
    path = write_dicom(tmp_path / "data/x/a", np.array([[3, 9]], "u1"), **tags)
    undecodable = write_dicom(tmp_path / "data/x/b", np.array([[3, 9]], "u1"), **tags, Rows=900)
    image = write_dicom(tmp_path / "data/x/c", np.array([[3, 9]], "u1"))
    assert row(path) == [3, 9]
    facts = lookalike.inspect(tmp_path / "data")
    assert (facts["images"], facts["passed_over"], facts["unreadable"]) == (1, {f"DICOM {what}": 2}, [])
    views, skipped = Views(ViewSettings(image_size=16)), {}
    assert [one.path for one in next(read_pictures(views, [path, undecodable, image], skipped))] == [image]
    assert set(skipped.values()) == {f"{NOT_AN_IMAGE}a DICOM {what}"}
    assert len(next(read_pictures(views, [path], None))) == 1
    # A stored run may have trained on it.
    assert len(ImageCache([path], views, Cache()).digests) == 1


@pytest.mark.parametrize("kind", [uid.CTImageStorage, uid.SecondaryCaptureImageStorage, uid.RTImageStorage, "1.2.3"])
def test_a_derived_image_is_an_image(kind, tmp_path):
    tags = {"SOPClassUID": kind, "ImageType": ["DERIVED", "SECONDARY", "REFORMATTED"]}
    assert row(write_dicom(tmp_path / "a", np.array([[3, 9]], "u1"), **tags)) == [3, 9]
