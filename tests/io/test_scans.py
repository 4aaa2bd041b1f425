"""Scans as scanners, archives and anonymisers leave them: how they are assembled, and their grey levels."""

import gzip
import shutil
import subprocess
from itertools import product
from pathlib import Path

import dcm2niix
import nibabel
import numpy as np
import pydicom
import pytest
import SimpleITK
from helpers import write_dicom
from volumes import AXIAL, CORONAL, as_nifti, body, write_series

import lookalike
from lookalike import read_case
from lookalike.data.cases import WITHOUT_ITS_SERIES, CaseFiles, CaseKind, as_case_files, open_case
from lookalike.data.joining import as_case_input
from lookalike.data.reading import read_dataset
from lookalike.data.settings import DataSettings
from lookalike.errors import LookalikeError
from lookalike.io.dicom.units import unit_of, uptake_factor
from lookalike.io.reader import HeldImage, whole_image
from lookalike.storage.migrations import upgraded

MOSAIC = Path(nibabel.__file__).parent / "nicom/tests/data/siemens_dwi_0.dcm.gz"
OLD_MODEL = CaseKind(whole=True, scan_rules="0.2")


def dataset_of(folder, case=None, model=None):
    return read_dataset(DataSettings(source=str(folder), case=case), labelled=False, cases=model)


def counts(dataset):
    return [len(open_case(as_case_files(item)).parts) for item in dataset.inputs()]


def seen_by(kind, item):
    return np.stack([part.read(None) for part in open_case(as_case_input(item, kind)).parts])


def first_image(item):
    return np.asarray(open_case(item).parts[0].read(None) if isinstance(item, CaseFiles) else whole_image(item, None))


def saved(image, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(image, path)
    return path


def converted(folder, out):
    """Return the NIfTI file that dcm2niix makes of a folder."""
    subprocess.run([dcm2niix.bin, "-g", "i", "-f", "reference", "-o", out, folder], check=True, capture_output=True)
    return out / "reference.nii"


@pytest.mark.filterwarnings("ignore:The DICOM readers")
def test_a_mosaic_gives_the_slices_that_nibabel_finds(tmp_path):
    from nibabel.nicom.dicomwrappers import wrapper_from_data

    with gzip.open(MOSAIC) as stream:
        file = pydicom.dcmread(stream)
    file.PixelData = np.random.default_rng(0).integers(900, size=file.pixel_array.shape, dtype=np.uint16).tobytes()
    (folder := tmp_path / "dicom").mkdir()
    file.save_as(folder / "a.dcm")
    reference = wrapper_from_data(pydicom.dcmread(folder / "a.dcm"))
    image = nibabel.Nifti1Image(reference.get_data(), np.diag([-1, -1, 1, 1]) @ reference.affine)
    np.testing.assert_array_equal(read_case(folder), read_case(saved(image, tmp_path / "a.nii")))
    assert counts(dataset_of(folder)) == [48] and len(seen_by(OLD_MODEL, folder)) == 1


def test_a_mosaic_without_its_private_tags_is_refused_by_name(tmp_path):
    write_series(tmp_path, body()[:1], Modality="MR", ImageType=["ORIGINAL", "PRIMARY", "M", "MOSAIC"])
    with pytest.raises(LookalikeError, match="Siemens mosaic"):
        read_case(tmp_path)


def private_b_value(file, value):
    file.Manufacturer = "SIEMENS"
    file.private_block(0x19, "SIEMENS MR HEADER", create=True).add_new(0x0C, "IS", 1000 * value)


@pytest.mark.parametrize(
    "mark",
    [
        lambda file, value: file.update({"DiffusionBValue": 1000.0 * value}),
        lambda file, value: file.update({"DiffusionBValue": 800.0, "DiffusionGradientOrientation": [value, 1.0, 0.0]}),
        lambda file, value: file.update({"InversionTime": 100 + value}),
        lambda file, value: file.update({"ImageType": ["DERIVED", "PRIMARY", "FW"[value]]}),
        private_b_value,
    ],
)
def test_volumes_in_one_series_are_told_apart_in_any_order(tmp_path, mark):
    numbers = iter(np.random.default_rng(1).permutation(12).tolist())
    for value in (0, 1):
        for path in write_series(tmp_path / "dicom", body(value), [f"{value}{place}" for place in range(6)]):
            file = pydicom.dcmread(path)
            file.Modality, file.InstanceNumber = "MR", next(numbers)
            mark(file, value)
            file.save_as(path)
    expected = [read_case(saved(as_nifti(body(value)), tmp_path / "a.nii"), window=(0, 999)) for value in (0, 1)]
    np.testing.assert_array_equal(read_case(tmp_path / "dicom", window=(0, 999)), np.concatenate(expected))


@pytest.mark.parametrize("step", [3, -3])
def test_spect_is_stacked_in_the_direction_that_it_states(tmp_path, step):
    detector = pydicom.Dataset()
    detector.ImagePositionPatient, detector.ImageOrientationPatient = [0, 0, 0], AXIAL
    values = np.abs(body())
    tags = {"Modality": "NM", "SpacingBetweenSlices": step, "SliceVector": [1, 2, 3, 4, 5, 6], "PixelSpacing": [1, 0.5]}
    file = write_dicom(tmp_path / "a.dcm", values[:: step // 3].copy(), DetectorInformationSequence=[detector], **tags)
    np.testing.assert_array_equal(read_case(file), read_case(saved(as_nifti(values), tmp_path / "a.nii")))


@pytest.mark.parametrize("directions", [[0.6, 0.8, 0, -0.64, 0.48, -0.6], [0, 1, 0, 0, 0, -1], [0, -1, 0, 1, 0, 0]])
def test_a_cine_of_one_slice_matches_dcm2niix(tmp_path, directions):
    for time, frame in enumerate(np.abs(body())):
        tags = {"Modality": "MR", "InstanceNumber": time + 1, "TriggerTime": 40 * time, "SliceThickness": 8}
        write_series(
            tmp_path / "dicom", frame[None], [time], ImageOrientationPatient=directions, SeriesNumber=1, **tags
        )
    np.testing.assert_array_equal(read_case(tmp_path / "dicom"), read_case(converted(tmp_path / "dicom", tmp_path)))


@pytest.mark.parametrize(
    ("shape", "spacing", "plane", "old_plane"),
    [
        ((5, 64, 64), (5, 4.4, 4.4), "sagittal", "axial"),
        ((20, 26, 26), (1.2, 0.94, 0.94), "axial", "sagittal"),
        ((20, 24, 24), (1.2, 1, 1), "axial", "axial"),
        ((24, 20, 24), (0.5, 3, 0.5), "coronal", "coronal"),
    ],
)
def test_a_volume_is_cut_in_its_own_plane(tmp_path, shape, spacing, plane, old_plane):
    file = saved(nibabel.Nifti1Image(np.ones(shape, np.int16), np.diag([*spacing, 1])), tmp_path / "a.nii")
    planes = [open_case(as_case_input(file, kind)).volumes[0][1].plane for kind in (CaseKind(), OLD_MODEL)]
    assert planes == [plane, old_plane]


def test_the_stated_modality_and_padding_decide_the_grey_levels(tmp_path):
    tissue = np.random.default_rng(0).integers(-100, 200, (4, 20, 32)).astype(np.int16)
    with_air, padded = tissue.copy(), tissue.copy()
    with_air[:, :4], padded[:, :4] = -1000, 9000
    square = {"PixelSpacing": [1, 1]}
    write_series(tmp_path / "air", with_air, **square)
    write_series(tmp_path / "ct", tissue, Modality="CT", **square)
    write_series(tmp_path / "mr", with_air, Modality="MR", **square)
    expected = read_case(tmp_path / "air")
    np.testing.assert_array_equal(read_case(tmp_path / "ct")[:, 4:], expected[:, 4:])
    assert read_case(tmp_path / "mr").max() == seen_by(OLD_MODEL, tmp_path / "ct").max() == 255 > expected.max()
    for modality in ("CT", "MR"):
        for path in write_series(tmp_path / modality / "padded", padded, Modality=modality, **square):
            file = pydicom.dcmread(path)
            file.add_new("PixelPaddingValue", "US", 11000)
            file.save_as(path)
    np.testing.assert_array_equal(read_case(tmp_path / "CT"), expected)
    assert not (levels := read_case(tmp_path / "MR"))[:, :4].any() and np.ptp(levels[:, 4:]) == 255


def pet_tags(dose=3.5e8, injected="233000"):
    drug = pydicom.Dataset()
    drug.RadionuclideTotalDose, drug.RadionuclideHalfLife, drug.RadiopharmaceuticalStartTime = dose, 6600, injected
    tags = {"Modality": "PT", "Units": "BQML", "PatientWeight": 70, "DecayCorrection": "START", "SeriesTime": "012000"}
    return tags | {"RadiopharmaceuticalInformationSequence": [drug]}


def test_suv_allows_for_the_decay_across_midnight():
    (file := pydicom.Dataset()).update(pet_tags())
    assert uptake_factor(file) == pytest.approx(70_000 / (3.5e8 / 2))  # One half-life has passed.
    file.update(pet_tags(dose=350))
    assert uptake_factor(file) is None


@pytest.mark.parametrize("tags", [pet_tags(), {"Modality": "PT", "Units": "BQML"}], ids=["SUV", "activity"])
def test_lesions_in_pet_stay_apart(tmp_path, tags):
    levels = []
    for uptake in (4, 15):
        values = np.zeros((6, 20, 32))
        values[:, 4:16, 4:28], values[:, 4:8, 4:12], values[3, 12, 20] = 0.8, 2.5, uptake
        write_series(tmp_path / str(uptake), 1000 * values, PixelSpacing=[1, 1], **tags)
        levels.append(read_case(tmp_path / str(uptake))[3, [0, 14, 5, 12], [0, 14, 5, 20], 0].tolist())
    assert levels[0][:3] == levels[1][:3] and np.diff([*levels[0], levels[1][3]]).min() > 15 and levels[1][3] < 255


def test_the_same_uptake_looks_the_same_after_another_dose(tmp_path):
    for factor in (1, 2):
        write_series(tmp_path / str(factor), factor * np.abs(body()), **pet_tags(dose=factor * 1e8))
    np.testing.assert_array_equal(read_case(tmp_path / "1"), read_case(tmp_path / "2"))


@pytest.mark.parametrize("tags", [{"WindowCenter": 40, "WindowWidth": 80}, {}], ids=["window", "none"])
@pytest.mark.parametrize("modality", ["CT", "MR"])
def test_a_slice_has_the_same_grey_levels_alone_and_in_its_series(tmp_path, modality, tags):
    files = write_series(tmp_path, body(), Modality=modality, PixelSpacing=[1, 1], **tags)
    alone = np.stack(list(map(lookalike.read_image, files)))
    np.testing.assert_array_equal(seen_by(CaseKind(), files), alone)
    np.testing.assert_array_equal(read_case(files[2])[0], read_case(tmp_path)[2])
    (table := tmp_path.with_suffix(".csv")).write_text("\n".join(["path", *map(str, files)]))
    bare = CaseKind(scan_rules="stated window")
    for kind in (CaseKind(), bare, CaseKind(whole=True), CaseKind(whole=True, by="study")):
        singles = [[as_case_input(file, kind) for file in files], dataset_of(tmp_path, "none", kind).inputs()]
        singles += [dataset_of(table, model=kind).inputs()] * bool(kind.by)
        singles += [[as_case_input(HeldImage("a", file.read_bytes()), kind) for file in files]] * (modality == "CT")
        for items in singles:
            np.testing.assert_array_equal(list(map(first_image, items)), seen_by(kind, files))


def test_an_mr_slice_without_its_series_says_so(tmp_path):
    for modality, faults in (("MR", [WITHOUT_ITS_SERIES]), ("CT", [])):
        upload = HeldImage("a", write_series(tmp_path, body(), Modality=modality)[2].read_bytes())
        assert open_case(as_case_input(upload, CaseKind(whole=True))).faults == faults


def test_a_slice_is_explained_against_a_series_as_it_is_embedded(tmp_path, finished_run):
    files = write_series(tmp_path, body(), Modality="CT", WindowCenter=40, WindowWidth=80)
    as_nifti(body()).to_filename(volume := tmp_path / "a.nii")
    first, second = (model := lookalike.load(finished_run)).embed([files[2], volume])
    assert model.explain(files[2], volume).similarity == pytest.approx(first @ second, abs=2e-3)


def test_the_registered_sequences_of_a_dicom_study_are_one_case(tmp_path):
    names = {"a": ("t1_se", "T2 TSE", "FLAIR"), "b": ("t1_se", "t2_tse"), "c": ("t1_se", "t2_tse")}
    for patient, descriptions in names.items():
        for number, description in enumerate(descriptions):
            tags = {"Modality": "MR", "StudyInstanceUID": "1.1", "SeriesDescription": description}
            heights = 3 * np.arange(6) + number * (patient == "c")  # The last patient's series lie on different grids.
            folder = tmp_path / patient / str(number)
            write_series(folder, body() + number, heights=heights, uid=f"1.{ord(patient)}.{number}", **tags)
    for model in (None, CaseKind(whole=True)):
        assert sorted(counts(dataset_of(tmp_path, model=model))) == [6, 6, 12, 18]
        assert counts(dataset_of(tmp_path, "series", model)) == [6] * 7
    for model in (OLD_MODEL, CaseKind(whole=True, by="series")):
        assert counts(dataset_of(tmp_path, model=model)) == [6] * 7
    study = open_case(as_case_input(tmp_path / "a", CaseKind(whole=True)))
    assert [volume.sequence for _, volume in study.volumes] == ["t1", "t2", "flair"]


@pytest.mark.parametrize(
    ("series", "expected"),
    [
        ([("a", "t1", 1), ("b", "t1", 2), ("c", "t2", 3)], [18]),
        ([("a", "t1", 1), ("a", "t1", 2), ("a", "t2", 3)], [18]),
        ([("a", "t1", 1), ("a", "t2", 2), ("b", "t1", 3), ("b", "t2", 4)], [12, 12]),
        ([("a", "t1", 1), ("b", "t2", 2), ("c", "t1", 1), ("d", "t2", 2)], [6, 6, 6, 6]),
        ([("a", "t1", 1), ("b", "t1", 2)], [6, 6]),
    ],
)
def test_a_repeated_sequence_joins_its_study_but_no_other_patient(tmp_path, series, expected):
    for place, (label, (folder, name, number)) in enumerate(product("xy", series)):
        tags = {"Modality": "MR", "StudyInstanceUID": "1.1", "SeriesDescription": name, "SeriesNumber": number}
        write_series(tmp_path / label / folder, body(place), range(6 * place, 6 * place + 6), uid=f"1.{place}", **tags)
    assert counts(dataset_of(tmp_path)) == 2 * expected


@pytest.mark.parametrize(("spacing", "expected"), [(1.0001, [1]), (1.5, [1, 1.5])])
def test_slices_with_another_pixel_size_are_another_volume(tmp_path, spacing, expected):
    write_series(tmp_path, body()[:3], "abc", PixelSpacing=[1, 1])
    write_series(tmp_path, body()[3:], "def", [9, 12, 15], PixelSpacing=[spacing, spacing])
    files = sorted(tmp_path.iterdir())
    for kind, sizes in ((CaseKind(whole=True), expected), (OLD_MODEL, [1])):
        volumes = open_case(as_case_input(files, kind)).volumes
        assert sorted(volume.spacing[0] for _, volume in volumes) == pytest.approx(sizes, abs=1e-3)


@pytest.mark.parametrize(
    ("stated", "intercept", "origin", "unit"),
    [
        ("Hounsfield Unit", -10, "DERIVED", "HU"),
        ("HU_MOD", -10, "DERIVED", "HU"),
        ("US", -1024, "DERIVED", "HU"),
        ("normalized", -10, "ORIGINAL", "HU"),
        ("normalized", -10, "DERIVED", "unknown"),
        ("HU", 0, "ORIGINAL", "unknown"),
        ("Z_EFF", -1024, "ORIGINAL", "arbitrary"),
        ("mg/ml", -1024, "DERIVED", "arbitrary"),
    ],
)
def test_ct_is_in_hounsfield_units_unless_it_names_another_quantity(stated, intercept, origin, unit):
    tags = {"Modality": "CT", "RescaleType": stated, "RescaleIntercept": intercept, "ImageType": [origin, "PRIMARY"]}
    (file := pydicom.Dataset()).update(tags)
    assert unit_of(file, 0) == unit


@pytest.mark.parametrize(("name", "units"), [("sub-1_pet.nii.gz", "BQML"), ("SUV.nii", "GML")])
def test_a_volume_that_is_named_as_pet_looks_as_its_dicom_does(tmp_path, name, units):
    values = np.abs(body()) // 20
    write_series(tmp_path / "dicom", values, Modality="PT", Units=units)
    file, other = (saved(as_nifti(values), tmp_path / name) for name in (name, "puppet.nii"))
    np.testing.assert_array_equal(read_case(file), read_case(tmp_path / "dicom"))
    np.testing.assert_array_equal(seen_by(OLD_MODEL, file), read_case(other))


def without_positions(folder):
    for place, name in enumerate("cadb"):
        tags = {"Modality": "CT", "SeriesInstanceUID": "1.2", "SliceLocation": place, "InstanceNumber": ord(name)}
        write_dicom(folder / f"{name}.dcm", body()[place], **tags)
    return "cadb"


def with_a_retake(folder):
    for number, (name, height) in enumerate(zip("axbcd", [0, 3, 3, 6, 9], strict=True)):
        write_series(folder, body()[[number]], name, [height], Modality="MR", InstanceNumber=number)
    return "abcd"


def with_an_id_for_each_slice(folder):
    for place, name in enumerate("dbca"):
        write_series(folder, body()[[place]], name, [3 * place], uid=f"1.{ord(name)}", Modality="MR")
    return "dbca"


def with_reference_pictures(folder):
    write_series(folder, body()[:4], "abcd", Modality="CT")
    write_series(folder, body()[:1], "x", Modality="CT", ImageOrientationPatient=CORONAL)
    write_series(folder, body()[:1, :9], "y", Modality="CT")
    return "abcd"


def radial(folder):
    for number, name in enumerate("bca"):
        directions = [round(np.cos(number), 6), round(np.sin(number), 6), 0, 0, 0, -1]
        write_series(folder, body()[:1], name, Modality="MR", ImageOrientationPatient=directions, InstanceNumber=number)
    return "bca"


@pytest.mark.parametrize(
    "write", [without_positions, with_a_retake, with_an_id_for_each_slice, with_reference_pictures, radial]
)
def test_an_untidy_series_is_one_case_by_default(tmp_path, write):
    expected = write(tmp_path / "scan")
    (item,) = (dataset := dataset_of(tmp_path)).inputs()
    assert "".join(part.path.stem for part in open_case(item).parts) == expected
    assert dataset.passed_over.total() == len(list(tmp_path.rglob("*.dcm"))) - len(expected)


def test_key_slices_of_different_scans_stay_apart(tmp_path):
    for number, position in enumerate([[0, 0, 0], [-20, 4, 30], [9, -15, 55], [3, 30, 70]]):
        write_series(tmp_path, body()[:1], [number], uid=f"1.{number}", Modality="CT", ImagePositionPatient=position)
    assert not dataset_of(tmp_path).has_cases and counts(dataset_of(tmp_path, "series")) == [1] * 4


@pytest.mark.parametrize(("numbers", "expected"), [((7, 6, 5, 4), [4]), ((30, 12, 41, 5), [1, 1, 1, 1])])
def test_another_patient_id_in_each_slice_parts_only_key_slices(tmp_path, numbers, expected):
    for place, number in enumerate(numbers):
        tags = {"PatientID": f"p{place}", "InstanceNumber": number, "ImagePositionPatient": [0, 0, 3 * place]}
        write_series(tmp_path, body()[place : place + 1], [place], Modality="CT", **tags)
    assert counts(dataset_of(tmp_path, "series")) == expected


def test_slices_are_joined_by_default_only_where_that_fits(tmp_path):
    for patient in "ab":  # An anonymiser gave both the same series id.
        write_series(tmp_path / patient, body(), Modality="CT", PatientID=patient)
    for model in (None, CaseKind(whole=True), CaseKind(scan_rules="stated window")):
        assert counts(dataset_of(tmp_path, model=model)) == [6, 6]
    for case, model in (("none", None), (None, CaseKind()), (None, CaseKind(scan_rules="0.2"))):
        assert len(dataset_of(tmp_path, case, model)) == 12
    shutil.move(tmp_path / "a/0.dcm", tmp_path / "b/other class.dcm")
    assert len(dataset_of(tmp_path)) == 12


def test_an_older_model_and_its_run_keep_their_rules():
    model = upgraded("model", 2, {"backbone": {}, "views": {}, "head": None, "cases": {"whole": True}})
    assert model["cases"] == {"whole": True, "scan_rules": "0.2"} and model["head"] is None
    assert upgraded("config", 3, {"data": {}})["data"] == {"scan_rules": "0.2"}


def mask():
    return (body() > 200).astype(np.uint8)


@pytest.mark.parametrize(
    ("images", "masks", "slices"),
    [
        (["s/s_t1", "s/s_t1ce", "s/s_flair"], ["s/s_seg"], [18]),
        (["s-00-t1c", "s-00-t2f", "s-01-t1c", "s-01-t2f"], ["s-00-seg", "s-01-seg"], [12, 12]),
        (["imagesTr/a_1", "imagesTs/a_2"], ["labelsTr/a_1"], [6, 6]),
        (["imagesTr/a_1_0000", "imagesTr/a_1_0001"], ["labelsTr/a_1"], [12]),
        (["imagesTr/a_0000", "imagesTr/a_0001", "imagesTr/b_0000", "imagesTr/b_0001"], [], [12, 12]),
        (["case_0000", "case_0001"], [], [6, 6]),
        (["imagesTr/ct_0000", "imagesTr/ct_0001"], [], [6, 6]),
        (["imagesTr/site1_0001", "imagesTr/site1_0002"], [], [6, 6]),
        (["imagesTr/site1_0000", "imagesTr/site1_0009", "imagesTr/site1_0010"], [], [6, 6, 6]),
        (["t1", "t2", "t3"], [], [6, 6, 6]),
        (["volume-0", "volume-1"], ["segmentation-0", "segmentation-1"], [6, 6]),
        (["tumour/a", "tumour/b", "labelled/c"], ["tumour/a_tumour"], [6, 6, 6]),
        (["a/ct"], ["a/liver"], [6]),
    ],
)
def test_sequences_form_a_study_and_masks_stay_out(tmp_path, images, masks, slices):
    for name in (*images, *masks):
        saved(as_nifti(mask() if name in masks else body()), tmp_path / f"{name}.nii.gz")
    dataset = dataset_of(tmp_path)
    assert counts(dataset) == slices and dataset.passed_over["mask"] == len(masks)
    assert not {"imagesTr", "imagesTs"} & set(dataset.labels().tolist())


def test_a_mask_is_no_part_of_a_case_that_lists_it(tmp_path):
    files = [
        saved(as_nifti(mask() if name == "x" else body()), tmp_path / f"{name}.nii") for name in ("flair", "t1", "x")
    ]
    case = open_case(as_case_input(files, CaseKind()))
    assert [volume.sequence for _, volume in case.volumes] == ["flair", "t1"]
    assert len(read_case([*write_series(tmp_path, body()), files[2]])) == len(read_case(files[2])) == 6


@pytest.mark.parametrize("name", ["a.nrrd", "a.nhdr", "a.mha", "a.mhd"])
@pytest.mark.parametrize("compress", [False, True])
def test_nrrd_and_metaimage_give_the_slices_of_nifti(tmp_path, name, compress):
    nifti = saved(as_nifti(body(), "SRA"), tmp_path / "a.nii")
    (folder := tmp_path / "data").mkdir()
    SimpleITK.WriteImage(SimpleITK.ReadImage(nifti), folder / name, compress)
    np.testing.assert_array_equal(read_case(folder / name), read_case(nifti))
    (item,) = (dataset := dataset_of(folder)).inputs()
    assert not dataset.passed_over and not open_case(item).faults
    if (voxels := max(folder.iterdir(), key=lambda file: file.stat().st_size)).name == name:
        np.testing.assert_array_equal(read_case(voxels.read_bytes()), read_case(nifti))
    before = item.digest(), item.stamp()
    voxels.write_bytes(voxels.read_bytes()[:-900])
    assert item.digest() != before[0] and item.stamp() != before[1]
    with pytest.raises(LookalikeError, match="damaged or truncated"):
        read_case(folder / name)


def test_a_header_cannot_take_its_voxels_from_another_folder(tmp_path):
    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(body()), tmp_path / "a.mhd")
    header = (tmp_path / "a.mhd").read_bytes().replace(b"a.raw", bytes(tmp_path / "a.raw"))
    (tmp_path / "b.mhd").write_bytes(header)
    for item in (header, tmp_path / "b.mhd"):
        with pytest.raises(LookalikeError, match="not in one file beside its header"):
            read_case(item)


@pytest.mark.parametrize("codes", ["LPS", "SRA"])
def test_a_colour_volume_keeps_its_colours(tmp_path, codes):
    colours = np.random.default_rng(0).integers(256, size=(6, 20, 32, 3), dtype=np.uint8)
    image = as_nifti(colours.view([(name, "u1") for name in "RGB"])[..., 0], codes)
    red = read_case(saved(as_nifti(colours[..., 0]), tmp_path / "red.nii"))[..., 0]
    found = read_case(file := saved(image, tmp_path / "a.nii.gz"))
    np.testing.assert_array_equal(found[..., 0], red)
    assert (found[..., 1] != red).any()
    SimpleITK.WriteImage(SimpleITK.ReadImage(file), tmp_path / "a.mha")
    np.testing.assert_array_equal(read_case(tmp_path / "a.mha"), found)


def test_read_case_names_images_that_differ_in_size(tmp_path):
    write_series(tmp_path, body(), "abcdef")
    write_series(tmp_path, body()[:, :10], "ghijkl", uid="1.9")
    with pytest.raises(LookalikeError, match="differ in size"):
        read_case(tmp_path)
