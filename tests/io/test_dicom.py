import shutil
from collections import Counter

import imagecodecs
import numpy as np
import pydicom
import pytest
from helpers import DICOM_FILES, read, scene, write_dicom
from PIL import Image
from pydicom.encaps import encapsulate
from pydicom.pixels import apply_modality_lut, apply_windowing

import lookalike
from lookalike import LookalikeError, read_image
from lookalike.data.dataset import NOT_AN_IMAGE
from lookalike.io.reader import decode

VALUES = np.array([[0, 1000, 1040, 1100, 4000]], "u2")
HOUNSFIELD = {"RescaleSlope": 1, "RescaleIntercept": -1000}
SOFT_TISSUE = {"WindowCenter": [40, 500], "WindowWidth": [400, 2000]}


def item(**tags):
    one = pydicom.Dataset()
    one.update(tags)
    return [one]


@pytest.mark.parametrize(
    ("tags", "window", "shown"),
    [
        ({}, None, [0, 64, 66, 70, 255]),
        (HOUNSFIELD | SOFT_TISSUE, None, [0, 102, 128, 166, 255]),
        (HOUNSFIELD | SOFT_TISSUE, (50, 101), [0, 1, 103, 255, 255]),
        (HOUNSFIELD | SOFT_TISSUE | {"VOILUTFunction": "SIGMOID"}, None, [0, 102, 128, 165, 255]),
        (HOUNSFIELD | {"WindowCenter": 0, "WindowWidth": 0}, None, [0, 64, 66, 70, 255]),
        ({"RescaleSlope": -1, "RescaleIntercept": 0}, None, [255, 191, 189, 185, 0]),
        ({"PixelPaddingValue": 0}, None, [0, 0, 3, 8, 255]),
        ({"PixelPaddingValue": 1000, "PixelPaddingRangeLimit": 0}, None, [0, 0, 0, 5, 255]),
        ({"colours": "MONOCHROME1"}, None, [255, 191, 189, 185, 0]),
        ({"PresentationLUTShape": "INVERSE"}, None, [255, 191, 189, 185, 0]),
        ({"colours": "MONOCHROME1", "PresentationLUTShape": "INVERSE"}, None, [255, 191, 189, 185, 0]),
        (
            {
                "VOILUTSequence": item(
                    LUTDescriptor=[4096, 0, 8], LUTData=(np.arange(4096, dtype="<u2") // 16).tobytes()
                )
            },
            None,
            [0, 62, 65, 68, 250],
        ),
        (
            {"ModalityLUTSequence": item(LUTDescriptor=[2, 1039, 16], LUTData=np.array([9, 5], "<u2").tobytes())},
            None,
            [255, 255, 0, 0, 0],
        ),
        (
            {
                "SharedFunctionalGroupsSequence": item(PixelValueTransformationSequence=item(**HOUNSFIELD)),
                "PerFrameFunctionalGroupsSequence": item(FrameVOILUTSequence=item(**SOFT_TISSUE)),
            },
            None,
            [0, 102, 128, 166, 255],
        ),
    ],
)
def test_worked_cases_of_grey(tags, window, shown, tmp_path):
    path = write_dicom(tmp_path / "IM1", VALUES, **tags)
    assert read_image(path, window=window)[0, :, 0].tolist() == shown


def test_a_decimal_comma(tmp_path):
    expected = read_image(path := write_dicom(tmp_path / "a", VALUES, WindowCenter="1040.5", WindowWidth=400))
    path.write_bytes(path.read_bytes().replace(b"1040.5", b"1040,5"))
    assert np.array_equal(read_image(path), expected)


def test_eight_bits_stay_and_the_middle_frame_is_shown(tmp_path):
    frames = np.array([[[10, 20]], [[30, 40]], [[50, 60]]], "u1")
    assert read_image(write_dicom(tmp_path / "a", frames))[0, :, 0].tolist() == [30, 40]


def test_a_window_agrees_with_pydicoms():
    file = pydicom.dcmread(DICOM_FILES / "MR_small.dcm")
    expected = (apply_windowing(apply_modality_lut(file.pixel_array, file), file) + 2**15) / (2**16 - 1) * 255
    assert np.abs(read_image(file.filename)[..., 0] - expected).max() <= 0.51


def test_all_of_pydicoms_files():
    outcomes = {}
    for path in DICOM_FILES.glob("*.dcm"):
        try:
            image, file = read_image(path), pydicom.dcmread(path)
            assert (image.shape, image.dtype) == ((file.Rows, file.Columns, 3), np.uint8)
            assert image.min() < image.max()
            outcomes[path.stem] = "read"
        except LookalikeError as error:
            outcomes[path.stem] = next(
                (one for one in ("without pixels", NOT_AN_IMAGE) if one in str(error)), "damaged"
            )
    malformed = {
        "JPEG2000-embedded-sequence-delimiter",
        "MR_truncated",
        "meta_missing_tsyntax",
        "nested_priv_SQ",
    }
    assert {name for name, outcome in outcomes.items() if outcome == "damaged"} == malformed | {
        "rtplan_truncated",
        "no_meta",
    }
    assert Counter(outcomes.values())["read"] == 59
    derived = {
        name
        for name in outcomes
        if outcomes[name] == "read" and decode(*[DICOM_FILES / f"{name}.dcm"] * 2, None).derived
    }
    assert derived == {name for name in outcomes if name.startswith(("rtdose", "liver"))}


@pytest.mark.parametrize(
    ("reference", "pattern", "tolerance"),
    [
        ("MR_small", "MR_small_*", 0),
        ("SC_rgb_rle", "SC_rgb_jpeg_gdcm", 0),
        ("SC_rgb_rle", "SC_rgb_rle_??bit", 0),
        ("SC_rgb_rle", "SC_rgb_dcmtk*", 8),
        ("SC_rgb_rle", "SC_ybr*", 3),
        ("SC_rgb_rle", "SC_rgb_jls*", 3),
        ("JPEG2000", "JPGExtended", 30),
    ],
)
def test_one_image_in_many_encodings(reference, pattern, tolerance):
    expected = read_image(DICOM_FILES / f"{reference}.dcm").astype(int)
    assert max(np.abs(read_image(path) - expected).mean() for path in DICOM_FILES.glob(f"{pattern}.dcm")) <= tolerance


def test_a_palette_by_plain_look_up():
    file = pydicom.dcmread(DICOM_FILES / "examples_palette.dcm")
    tables = [
        np.frombuffer(file[f"{name}PaletteColorLookupTableData"].value, "<u2") for name in ("Red", "Green", "Blue")
    ]
    assert np.abs(read_image(file.filename) - np.stack(tables, 1)[file.pixel_array] / 257).max() <= 0.51


def test_signed_lossless_jpeg_and_a_file_without_a_preamble(tmp_path):
    values = np.tile(VALUES.astype("i2") - 1024, (8, 1))
    file = pydicom.dcmread(write_dicom(tmp_path / "plain", values))
    expected = read_image(tmp_path / "plain")
    pydicom.dcmwrite(tmp_path / "old", pydicom.Dataset(dict(file.items())), implicit_vr=True, little_endian=True)
    file.PixelData = encapsulate([imagecodecs.jpeg8_encode(values.view("u2"), lossless=True, bitspersample=16)])
    file.file_meta.TransferSyntaxUID = pydicom.uid.JPEGLosslessSV1
    file.save_as(tmp_path / "packed")
    assert b"DICM" not in (tmp_path / "old").read_bytes()
    for name in ("old", "packed"):
        assert np.array_equal(read_image(tmp_path / name), expected)


@pytest.mark.parametrize("name", ["CT_small", "MR_small_jp2klossless", "SC_rgb_jpeg_dcmtk"])
@pytest.mark.parametrize("share", [0.05, 0.13, 0.6, 0.9])
def test_a_truncated_file_is_not_taken_for_a_report(name, share, tmp_path):
    content = (DICOM_FILES / f"{name}.dcm").read_bytes()
    (tmp_path / "a.dcm").write_bytes(content[: int(share * len(content))])
    with pytest.raises(LookalikeError, match="truncated"):
        read_image(tmp_path / "a.dcm")


def test_a_huge_file_is_refused_by_its_header(tmp_path):
    with pytest.raises(LookalikeError, match="80 megapixels"):
        read_image(write_dicom(tmp_path / "a", VALUES, Rows=10_000, Columns=10_000))


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    """Two classes of eight patients with two images each, as an archive exports them."""
    root = tmp_path_factory.mktemp("archive")
    for number in range(32):
        pixels = np.array(scene(number).convert("L"), "u2") * 8
        tags = {"PatientID": f"SECRET{number // 2}", "PatientName": "Secret^Name"}
        write_dicom(root / "ab"[number // 16] / f"1.2.840.{number}", pixels, **tags, **HOUNSFIELD, **SOFT_TISSUE)
    shutil.copy(DICOM_FILES / "dicomdirtests/DICOMDIR", root)
    for number in range(6):
        shutil.copy(DICOM_FILES / "reportsi.dcm", root / "a" / f"SR{number}")
    (root / "a" / "README").write_text("not an image")
    return root


def test_an_archive_is_inspected(archive, command):
    facts = command("inspect", archive, "--json").json()
    assert (facts["images"], facts["without_pixels"], facts["unreadable"], facts["groups"]) == (32, 7, [], 16)
    assert lookalike.inspect(archive, group="none")["groups"] == 32


def test_the_hash_of_a_patient_depends_on_a_key_that_stays(archive, tmp_path, monkeypatch):
    def groups():
        return {sample.group for sample in read(archive, group="PatientID").cases}

    with_given_key = groups()
    monkeypatch.delenv("LOOKALIKE_PATIENT_KEY")
    monkeypatch.setattr("lookalike.data.patients.user_config_path", lambda name: tmp_path)
    with_made_key = groups()
    assert groups() == with_made_key
    assert with_made_key & with_given_key <= {""}
    monkeypatch.setenv("LOOKALIKE_PATIENT_KEY", (tmp_path / "patient-key").read_text())
    assert groups() == with_made_key


@pytest.mark.usefixtures("no_plots")
def test_a_run_keeps_its_window_and_no_tag(archive, quick_flags, command, tmp_path, monkeypatch):
    run, query = tmp_path / "run", archive / "a" / "1.2.840.0"
    command("run", archive, "-o", run, "--group", "PatientID", "--window", "-100,1500", *quick_flags, "--json").json()
    assert [file for file in run.rglob("*") if file.is_file() and b"secret" in file.read_bytes().lower()] == []

    Image.fromarray(read_image(query, window=(-100, 1500))).save(tmp_path / "windowed.png")
    Image.fromarray(read_image(query)).save(tmp_path / "own.png")
    direct, windowed, own = lookalike.load(run / "model").embed(
        [query, tmp_path / "windowed.png", tmp_path / "own.png"]
    )
    assert direct == pytest.approx(windowed, abs=1e-5)
    assert direct != pytest.approx(own, abs=1e-3)

    model = lookalike.load(run)
    model.index(archive, include_held_out=True)
    assert model.search(query, 1)[0]["similarity"] == pytest.approx(1, abs=1e-4)
    assert [len(model.search(query, 32, exclude_group=one)) for one in ("SECRET0", "secret0")] == [30, 30]
    model.segment.train(steps=2, encoder="none", settings={"width": 4})
    masks = model.segment.predict(archive / "b", tmp_path / "masks")
    assert len({row["mask"] for row in masks}) == 16
    monkeypatch.setenv("LOOKALIKE_PATIENT_KEY", "another")
    command("index", run, archive).refused("another key")
