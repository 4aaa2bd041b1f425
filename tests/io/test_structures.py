"""Masks of several structures, and masks of volumes."""

import json

import highdicom
import nibabel
import numpy as np
import pydicom
import pytest
import SimpleITK
from PIL import Image, ImageFilter
from pydicom.sr.codedict import codes
from volumes import as_nifti, body, write_series_for_segments

from lookalike.io.mask_folders import Masks, names_of_a_scan
from lookalike.io.masks import Regions, UnusableMask, read_regions, value_from_text
from lookalike.io.placed_masks import PlacedMask, segmentations_by_series
from lookalike.io.series import series_in
from lookalike.io.structures import (
    check_regions,
    masks_of,
    parse_structures,
    structures_found,
    structures_listed_beside,
)
from lookalike.io.volume_files import read_volumes

LABELS = np.zeros((6, 20, 32), np.uint8)
LABELS[1:4, 3:9, 5:20], LABELS[2:5, 12:16, 22:25] = 1, 2
PLANE = LABELS[2]


def touch(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    return path


@pytest.mark.parametrize(
    ("pixels", "keys"),
    [
        (PLANE, ["1", "2"]),
        (PLANE.astype(np.uint16) * 300, ["300", "600"]),
        (np.array([0, 128, 255], np.uint8)[PLANE], ["128", "255"]),
        (np.array([[0, 0, 0], [255, 0, 0], [0, 255, 0]], np.uint8)[PLANE], ["#ff0000", "#00ff00"]),
    ],
)
def test_values_and_colours_are_regions(pixels, keys, tmp_path):
    Image.fromarray(pixels).save(tmp_path / "a.png")
    marked = read_regions(tmp_path / "a.png").marked
    assert len(marked) == 2
    for label, key in enumerate(keys, 1):
        assert (marked[value_from_text(key)] == (label == PLANE)).all()


def test_white_stands_for_a_structure_only_in_a_binary_mask():
    first, second = PLANE == 1, PLANE == 2
    for name, value in (("cup=128", 128), ("cup=1", 1)):
        both = Regions(PLANE.shape, {value: first, 255: second})
        assert (masks_of(both, parse_structures([name])) == first).all()
    white = Regions(PLANE.shape, {255: second})
    assert [masks_of(white, parse_structures([name])).any() for name in ("cup=128", "cup=1")] == [False, True]


def test_a_mask_with_another_slice_spacing_is_refused(tmp_path):
    labels = np.zeros((8, 8, 10), np.uint8)
    labels[2:5, 2:5, 4:6] = 1
    for name, spacing in (("volume", 2.5), ("mask", 1)):
        nibabel.Nifti1Image(labels, np.diag([1, 1, spacing, 1])).to_filename(tmp_path / f"{name}.nii")
    with pytest.raises(UnusableMask, match="does not lie on the voxels"):
        PlacedMask(read_volumes(tmp_path / "volume.nii")[0][0]).add_file(tmp_path / "mask.nii", "")


def test_a_soft_edge_and_differing_values_make_no_structures(tmp_path):
    large = np.kron(PLANE == 1, np.full((8, 8), 255, np.uint8))
    Image.fromarray(large).filter(ImageFilter.BoxBlur(1)).save(tmp_path / "a.png")
    assert list(read_regions(tmp_path / "a.png").marked) == [255]
    assert structures_found([{1}, {255}, set()]) == []
    assert [structure.name for structure in structures_found([{2}, {1, 3}])] == ["1", "2", "3"]


@pytest.mark.parametrize(("keys", "names"), [([1, 2], []), ([1], ["a", "b"]), ([255], ["a=1", "b=2"])])
def test_a_mask_that_does_not_say_what_it_shows_is_refused(keys, names):
    with pytest.raises(UnusableMask):
        check_regions(keys, parse_structures(names))


@pytest.mark.parametrize("labels", [{"0": "background", "1": "liver"}, {"background": 0, "liver": 1}])
def test_a_collection_names_its_values(labels, tmp_path):
    (tmp_path / "dataset.json").write_text(json.dumps({"labels": labels}))
    assert structures_listed_beside(tmp_path / "labelsTr") == parse_structures(["liver=1"])


@pytest.mark.parametrize(
    "layout", ["{image}_{name}", "{image}_mask_{name}", "{name}/{image}", "{image}/{name}", "{name}/deep/{image}_mask"]
)
def test_structures_are_found_in_names_and_folders(layout, tmp_path):
    images = [tmp_path / f"images/{stem}.png" for stem in ("a", "a_2")]
    wanted = [("cup", "a"), ("disc", "a"), ("rim", "a_2")]
    files = [(name, touch(tmp_path / f"masks/{layout.format(image=image, name=name)}.png")) for name, image in wanted]
    masks = Masks(tmp_path / "masks", images)
    names = masks.structures_in_names()
    assert names == ["cup", "disc", "rim"]
    masks.expect(names)
    assert [masks.files_of(image) for image in images] == [files[:2], files[2:]]


def test_folders_of_classes_and_other_pictures_are_no_structures(tmp_path):
    images = [tmp_path / f"images/{name}/1.png" for name in ("cat", "dog")]
    for name in ("cat/1", "dog/1", "dog/1_notes"):
        touch(tmp_path / f"masks/{name}.png")
    assert Masks(tmp_path / "masks", images).structures_in_names() == []


@pytest.mark.parametrize(
    ("scan", "mask"),
    [
        ("imagesTr/x7_0000.nii.gz", "labelsTr/x7.nii.gz"),
        ("x7/x7_flair.nii", "x7/x7_seg.nii"),
        ("x7/imaging.nii.gz", "x7/segmentation.nii.gz"),
        ("volume-7.nii", "segmentation-7.nii"),
        ("img/img7.nii", "label/label7.nrrd"),
        ("x7.nrrd", "x7.seg.nrrd"),
    ],
)
def test_the_usual_names_of_a_volumes_mask(scan, mask, tmp_path):
    scans, files = ([touch(tmp_path / name.replace("7", number)) for number in "78"] for name in (scan, mask))
    names = [names_of_a_scan(path, fills_its_folder="x7/" in scan) for path in scans]
    masks, found = Masks(tmp_path, [*names[0], *names[1]], scans), []
    for name in names[0]:
        try:
            found += masks.files_of(name)
        except UnusableMask:
            continue
    assert set(found) == {("", files[0])}


def placed_on(volume, file):
    (placed := PlacedMask(volume)).add_file(file, "")
    return placed.layers[0][0].T


@pytest.mark.parametrize("codes", ["LPS", "RAS", "SRA"])
def test_a_mask_is_placed_by_its_geometry(codes, tmp_path):
    as_nifti(body()).to_filename(tmp_path / "scan.nii")
    volume = read_volumes(tmp_path / "scan.nii")[0][0]
    (mask := as_nifti(LABELS, codes)).to_filename(tmp_path / "whole.nii")
    mask.slicer[1:, 1:, 1:].to_filename(tmp_path / "cropped.nii")
    SimpleITK.WriteImage(SimpleITK.ReadImage(tmp_path / "whole.nii"), tmp_path / "whole.nrrd")
    for name in ("whole.nii", "cropped.nii", "whole.nrrd"):
        assert (placed_on(volume, tmp_path / name) == LABELS).all()

    shifted = mask.affine.copy()
    shifted[:3, 3] += shifted[:3, 1]
    for name, affine in (("shifted", shifted), ("unscaled", np.eye(4))):
        nibabel.Nifti1Image(np.asarray(mask.dataobj), affine).to_filename(tmp_path / f"{name}.nii")
        with pytest.raises(UnusableMask, match="does not lie on"):
            placed_on(volume, tmp_path / f"{name}.nii")
    with pytest.raises(UnusableMask, match="whole numbers"):
        placed_on(volume, tmp_path / "scan.nii")


def volume_of(files):
    return series_in([(file, file) for file in files], {}, "series")[0].volume()


def test_a_viewers_mask_of_an_uneven_series_goes_slice_for_slice(tmp_path):
    files = write_series_for_segments(tmp_path, body(), heights=[0, 1, 2, 6, 10, 14])
    (mask := SimpleITK.GetImageFromArray(LABELS)).SetSpacing((0.5, 1, 1))
    SimpleITK.WriteImage(mask, tmp_path / "mask.nrrd")
    assert (placed_on(volume_of(files), tmp_path / "mask.nrrd") == LABELS).all()


@pytest.mark.parametrize("kind", ["BINARY", "FRACTIONAL", "LABELMAP"])
def test_a_dicom_segmentation_is_found_and_placed(kind, tmp_path):
    files = write_series_for_segments(tmp_path, body())
    sources, tissue = [pydicom.dcmread(file) for file in files], codes.SCT.Tissue
    for source in sources:
        source.PatientID = source.PatientName = source.PatientBirthDate = source.PatientSex = None
        source.StudyID = source.StudyDate = source.StudyTime = source.AccessionNumber = None
    segments = [highdicom.seg.SegmentDescription(n, name, tissue, tissue, "MANUAL") for n, name in ((1, "a"), (2, "b"))]
    ids = highdicom.UID(), 2, highdicom.UID(), 1, "maker", "model", "1", "1"
    highdicom.seg.Segmentation(sources, LABELS, kind, segments, *ids).save_as(tmp_path / "any name")
    assert segmentations_by_series(tmp_path.iterdir()) == {sources[0].SeriesInstanceUID: [tmp_path / "any name"]}
    (placed := PlacedMask(volume_of(files))).add_segmentation(tmp_path / "any name")
    ((labels, names),) = placed.layers
    assert names == {1: "a", 2: "b"} and (labels.T == LABELS).all()
    with pytest.raises(UnusableMask, match="same structure"):
        placed.add_segmentation(tmp_path / "any name")
    with pytest.raises(UnusableMask, match="does not lie on"):
        PlacedMask(volume_of(files[:3])).add_segmentation(tmp_path / "any name")
