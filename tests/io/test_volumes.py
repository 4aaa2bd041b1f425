"""Series, volumes and loops: their order, their orientation and their grey levels."""

import shutil
from itertools import permutations, product

import nibabel
import numpy as np
import pydicom
import pytest
from helpers import write_dicom
from volumes import CORONAL, as_nifti, body, write_series

import lookalike
from lookalike.data.cases import CaseKind, open_case
from lookalike.data.joining import as_case_input
from lookalike.data.reading import read_dataset
from lookalike.data.settings import DataSettings
from lookalike.data.views import Views, ViewSettings
from lookalike.errors import LookalikeError
from lookalike.io.reader import HeldImage, UnreadableImage

VIEWS = Views(ViewSettings(image_size=64))
ORIENTATIONS = ["".join(own) for axes in permutations(["LR", "PA", "SI"]) for own in product(*axes)]


def opened(path):
    return open_case(as_case_input(path, CaseKind(by="folder", whole=True)))


def pictures(path, window=None):
    return np.stack([part.read(window) for part in opened(path).parts])


def cases_in(folder, case):
    return read_dataset(DataSettings(source=str(folder), case=case), labelled=False)


def test_slices_go_by_their_position_in_one_window_and_their_true_shape(tmp_path):
    values, order = body(), [3, 0, 5, 1, 4, 2]
    for place, name in enumerate(order):
        write_series(
            tmp_path, values[[place]], [name], [3.0 * place], InstanceNumber=name, WindowCenter=name, WindowWidth=9
        )
    assert [part.path.stem for part in opened(tmp_path).parts] == list(map(str, order))
    found = pictures(tmp_path)
    assert found.shape == (6, 40, 32, 3)
    assert np.corrcoef(found[:, :, :, 0].reshape(6, 20, 2, 32).mean(axis=2).ravel(), values.ravel())[0, 1] > 0.995


def test_every_stored_orientation_gives_the_same_slices(tmp_path):
    write_series(tmp_path / "dicom", body())
    expected = pictures(tmp_path / "dicom")
    for codes in ORIENTATIONS:
        nibabel.save(as_nifti(body(), codes), file := tmp_path / f"{codes}.nii{'.gz' * (codes[0] < 'P')}")
        np.testing.assert_array_equal(pictures(file), expected, codes)


def test_a_folders_series_orientations_echoes_and_times_are_parted(tmp_path):
    write_series(tmp_path, body(), "abcdef")
    write_series(tmp_path, body(1), "ghijkl", uid="1.2.4", EchoNumbers=1)
    write_series(tmp_path, body(2), "mnopqr", uid="1.2.4", EchoNumbers=2)
    write_series(tmp_path, body(3)[:4], "stuv", [0, 3, 0, 3], uid="1.2.5")
    for name, depth in (("w", 0), ("x", 4)):
        write_series(tmp_path, body()[:1], name, ImageOrientationPatient=CORONAL, ImagePositionPatient=[0, depth, 0])
    write_series(tmp_path, body()[:1], "z", ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    dataset = cases_in(tmp_path, "series")
    names = {"".join(sorted(member.stem for member in item.members)) for item in dataset.inputs()}
    assert names == {"abcdef", "ghijkl", "mnopqr", "st", "uv", "wx"}
    assert dataset.passed_over == {"localiser": 1}
    assert len(cases_in(tmp_path, None)) == 25 and len(opened(tmp_path).parts) == 24


@pytest.mark.parametrize(
    ("heights", "faults"),
    [
        ([0, 3, 6, 9, 12, 15], []),
        ([0, 3, 6, 15, 18, 21], ["2 slices are missing"]),
        ([0, 2, 4, 6, 9, 12], ["the spacing is uneven, from 2 to 3 mm"]),
    ],
)
def test_inspect_reports_gaps_and_uneven_spacing(tmp_path, heights, faults):
    write_series(tmp_path / "a", body(), heights=heights)
    facts = lookalike.inspect(tmp_path, case="series")
    assert (facts["images"], facts["images_in_cases"]) == (1, 6)
    assert facts["case_faults"].get(str(tmp_path / "a"), []) == faults


def test_a_damaged_slice_is_skipped_and_many_refuse_the_case(tmp_path):
    files = write_series(tmp_path / "head", body(slices=10))
    files[4].write_bytes(files[4].read_bytes()[:-99])
    contents = opened(tmp_path / "head")
    assert len(list(contents.reduced(VIEWS))) == 9 and list(contents.skipped) == [str(files[4])]
    for file in files[:2]:
        file.write_bytes(file.read_bytes()[:-99])
    with pytest.raises(UnreadableImage, match="head: 3 of its 10 images are lost"):
        list(opened(tmp_path / "head").reduced(VIEWS))


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz"])
def test_a_cut_nifti_file_is_refused(tmp_path, name):
    nibabel.save(as_nifti(body()), file := tmp_path / name)
    file.write_bytes(file.read_bytes()[:-400])
    with pytest.raises(UnreadableImage, match="damaged or truncated"):
        opened(file)


def test_named_windows_become_channels(tmp_path):
    file = write_series(tmp_path, body())[0]
    each = [lookalike.read_image(file, window=own)[..., 0] for own in ((40, 80), (-600, 1500), (400, 1800))]
    np.testing.assert_array_equal(lookalike.read_image(file, window="Brain,lung,bone"), np.dstack(each))
    np.testing.assert_array_equal(
        pictures(tmp_path, (40, 80, -600, 1500))[..., 2], pictures(tmp_path, (-600, 1500))[..., 0]
    )
    with pytest.raises(LookalikeError, match="soft-tissue"):
        lookalike.read_image(file, window="brian")


def test_a_loop_is_one_case_unless_cases_are_switched_off(tmp_path):
    frames = np.random.default_rng(0).integers(256, size=(5, 20, 30), dtype=np.uint8)
    file = write_dicom(tmp_path / "loop.dcm", frames)
    np.testing.assert_array_equal(pictures(file)[..., 0], frames)
    assert cases_in(tmp_path, "series").has_cases and cases_in(tmp_path, None).has_cases
    assert not cases_in(tmp_path, "none").has_cases


def test_a_medmnist_volume_is_a_case(tmp_path):
    volumes = np.random.default_rng(0).integers(256, size=(2, 7, 8, 9), dtype=np.uint8)
    np.savez(tmp_path / "a.npz", train_images=volumes, train_labels=[[0], [1]])
    dataset = cases_in(tmp_path / "a.npz", None)
    assert dataset.has_cases
    np.testing.assert_array_equal(pictures(dataset.cases[1].path)[..., 0], volumes[1])


def test_a_case_has_one_label_and_one_split(tmp_path):
    write_series(tmp_path, body()[:2])
    (tmp_path / "t.csv").write_text("path,label,study\n0.dcm,a,s\n1.dcm,b,s\n")
    with pytest.raises(LookalikeError, match="more than one label: a, b"):
        cases_in(tmp_path / "t.csv", "study")


def names_of(dataset):
    return {"".join(sorted(member.stem for member in item.members)) for item in dataset.inputs()}


def test_a_time_point_that_lacks_a_slice_takes_none_of_the_next(tmp_path):
    write_series(tmp_path, body()[:3], "abd", [0, 3, 9], AcquisitionNumber=1)
    write_series(tmp_path, body()[:4], "efgh", AcquisitionNumber=2)
    for time, name in enumerate("xyz"):
        write_series(tmp_path, body()[:1], name, uid="1.2.4", TemporalPositionIdentifier=time)
    assert names_of(cases_in(tmp_path, "series")) == {"abd", "efgh", "xyz"}


def test_copies_and_named_localisers_are_passed_over(tmp_path):
    shutil.copy(write_series(tmp_path, body()[:3], "abc")[1], tmp_path / "z.dcm")
    write_series(tmp_path, body()[:2], "lm", uid="1.2.4", Modality="MR", SeriesDescription="AAHead_Scout")
    dataset = cases_in(tmp_path, "series")
    assert names_of(dataset) == {"abc"} and dataset.passed_over == {"localiser": 2, "copy of a slice": 1}


def test_damaged_slices_count_against_their_own_series(tmp_path):
    for number in range(6):
        files = write_series(tmp_path, body(number), [f"{number}-{place}" for place in range(6)], uid=f"1.2.{number}")
        for file in files[: 1 if number else 3]:
            file.write_bytes(file.read_bytes()[:-99])
    facts = lookalike.inspect(tmp_path, case="series")
    assert (facts["images"], facts["images_in_cases"]) == (5, 25)
    assert [reason[:28] for reason in facts["reasons"].values()] == ["3 of its 6 images are lost, "]


def test_one_slice_of_a_ct_looks_as_it_does_in_its_series(tmp_path):
    values = body()
    values[:, :4] = -1000
    files = write_series(
        tmp_path, values, ImageOrientationPatient=[-1, 0, 0, 0, -1, 0], WindowCenter=40, WindowWidth=80
    )
    for alone in (files[2], HeldImage("upload", files[2].read_bytes())):
        np.testing.assert_array_equal(pictures(alone)[0], pictures(tmp_path)[2])


def test_slices_that_cross_the_files_survive_a_damaged_one(tmp_path, monkeypatch):
    monkeypatch.setattr("lookalike.io.volumes._BYTES_OF_A_SLAB", 8000)
    values = body(slices=10)
    for depth in range(10):
        tags = {"ImageOrientationPatient": CORONAL, "ImagePositionPatient": [0, depth, 0]}
        write_series(tmp_path, values[[depth]], [depth], **tags)
    shown = pictures(tmp_path, (0, 2000))[..., 0].reshape(20, 10, 2, 32).mean(axis=2)
    assert np.corrcoef(shown.ravel(), values.transpose(1, 0, 2)[::-1].ravel())[0, 1] > 0.995
    file = pydicom.dcmread(tmp_path / "4.dcm")
    file.PixelData = file.PixelData[:100]
    file.save_as(tmp_path / "4.dcm")
    contents = opened(tmp_path)
    assert all(contents.reduced(VIEWS)) and len(contents.skipped) == 1
    assert {part.path for part in contents.parts} == {tmp_path}


def test_a_loop_in_nifti_keeps_its_brightening(tmp_path):
    frames = np.abs(body()[0].T)[:, :, None, None] * np.array([1, 2, 3], np.float32)
    nibabel.save(nibabel.Nifti1Image(frames, None), file := tmp_path / "a.nii")
    assert (np.diff(pictures(file).mean(axis=(1, 2, 3))) > 10).all()
    assert [part.place for part in opened(file).parts] == [0, 1, 2] and "orientation" in opened(file).faults[0]


def test_masks_beside_volumes_are_no_cases(tmp_path):
    for name in ("a", "a_seg", "b", "b_seg"):
        nibabel.save(as_nifti(body()), tmp_path / f"{name}.nii.gz")
    assert names_of(cases_in(tmp_path, None)) == {"a.nii", "b.nii"}


def test_a_real_series_under_random_names(real_data, tmp_path):
    files = sorted((real_data / "volumes/ct_head_ge").iterdir())
    for file, name in zip(files, np.random.default_rng(0).permutation(len(files)), strict=True):
        shutil.copy(file, tmp_path / f"{name}.dcm")
    heights = [float(pydicom.dcmread(part.path).ImagePositionPatient[2]) for part in opened(tmp_path).parts]
    assert len(heights) == 28 and heights == sorted(heights) and "uneven" in opened(tmp_path).faults[0]
